"""Kolibri 1: four norms in a layer, and RoPE in the sliding ones only."""

from collections.abc import Collection, Sequence

from arch.base.component import Keys, Part
from arch.base.config import Count, Experts, Heads, Layers, Positions, VocabularySize, Width, aliased
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import SandwichDecoder
from arch.parts.layers import all_but_every
from arch.parts.moe import MoeConfig, moe_block
from arch.parts.rope import Rope
from arch.parts.swa import SWA_KEYS, MixedSwaConfig, Swa


class KolibriConfig(MixedSwaConfig, MoeConfig):
    vocab_size: VocabularySize = 128000
    hidden_size: Width = 2560
    num_hidden_layers: Layers = 50
    num_attention_heads: Heads = 48
    num_key_value_heads: Heads = 4
    head_dim: Width = 128
    max_position_embeddings: Positions = 262144
    sliding_window: Positions | None = 513
    num_experts: Experts = aliased(384, "num_local_experts", "num_experts")
    num_experts_per_tok: Experts = 6
    shared_expert_intermediate_size: Count = 512
    norm_topk_prob: bool = False

    def sliding_by_default(self) -> Sequence[int]:
        return all_but_every(5, self.num_hidden_layers)

    @property
    def dense_layers(self) -> Collection[int]:
        return ()


@listed
class Kolibri(Family[KolibriConfig]):
    runtime = Runtime(in_b9222=False, adapters="with_head", needed_keys=SWA_KEYS, reads_gating=True)
    config_type = KolibriConfig
    unread_settings = {"attention_bias": False, "use_sliding_window": True}
    replacements = {
        "post_attention_norm": ("post_attn_norm", "post_self_attn_layernorm"),
        "ffn_norm": "post_attention_layernorm",
        "post_ffw_norm": ("post_ffn_norm", "post_mlp_layernorm"),
        "exp_probs_b.bias": "moe.router.expert_bias",
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            SandwichDecoder(config, needs_head=True),
            Rope(config),
            GroupedAttention(config, qk_norm="per_head"),
            Swa(config),
            *moe_block(config, normalise=config.norm_topk_prob, shared_width=config.shared_expert_intermediate_size),
            Keys({"feed_forward_length": config.moe_intermediate_size, "expert_shared_count": 1}),
        )
