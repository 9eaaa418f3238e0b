"""Maple: clamped experts in every layer, and RoPE in the sliding layers only."""

from collections.abc import Iterator, Sequence

from arch.base.component import Keys, Part
from arch.base.config import Experts, Heads, Layers, Positions, Positive, VocabularySize, Width, missing
from arch.base.family import Family
from arch.base.output import Remark
from arch.base.runtime import Runtime
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.moe import RoutedExperts
from arch.parts.rope import PartialRope
from arch.parts.swa import SWA_KEYS, MixedSwaConfig, Swa

SWIGLU_LIMIT = 7.0  # a constant in the publisher's code


class MapleConfig(MixedSwaConfig):
    """The defaults are those of the publisher's config class or, where that has none, of the published config."""

    vocab_size: VocabularySize = 151936
    hidden_size: Width = 2048
    intermediate_size: Width = 4096
    moe_intermediate_size: Width = 512
    num_hidden_layers: Layers = 20
    num_attention_heads: Heads = 16
    num_key_value_heads: Heads = 4
    head_dim: Width | None = 128
    max_position_embeddings: Positions = 32768
    partial_rotary_factor: Positive = 0.5
    sliding_window: Positions | None = 512
    num_experts: Experts = 256
    num_experts_per_tok: Experts = 8

    @property
    def window(self) -> int | None:
        """The publisher's code hands the key to FlashAttention, which counts only the earlier tokens."""
        return self.sliding_window and self.sliding_window + 1

    def sliding_by_default(self) -> Sequence[int]:
        raise missing("layer_types")


@listed
class Maple(Family[MapleConfig]):
    runtime = Runtime(
        in_b9222=False,
        adapters="with_head",
        needed_keys=(*SWA_KEYS, "expert_feed_forward_length", "swiglu_clamp_exp"),
    )
    config_type = MapleConfig
    own_model = "arch.modeling.maple:build"
    required_settings = {
        **dict.fromkeys(("norm_topk_prob", "nope_on_global_attention", "use_qk_norm"), True),
        **dict.fromkeys(("use_bias", "moe_router_enable_expert_bias"), False),
        **dict.fromkeys(("num_shared_experts", "first_k_dense_replace"), 0),
    }
    replacements = {"token_embd": "model.word_embeddings"}

    def parts(self) -> Sequence[Part]:
        config = self.config
        width, used = config.moe_intermediate_size, config.num_experts_per_tok
        return (
            Decoder(config, needs_head=True),
            PartialRope(config),
            GroupedAttention(config, qk_norm="per_head"),
            Swa(config),
            RoutedExperts(config.hidden_size, width, config.num_experts, used),
            Keys({"swiglu_clamp_exp": SWIGLU_LIMIT}),
        )

    def remarks(self) -> Iterator[Remark]:
        yield Remark(
            f"sliding_window is {self.config.sliding_window}: the publisher's code and the file attend to "
            f"{self.config.window} tokens, which is one more than llama.cpp's converter writes",
            is_warning=False,
        )
