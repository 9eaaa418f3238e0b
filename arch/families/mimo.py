"""MiMo-V2-Flash: short windows with sinks, and values that are narrower than keys."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from arch.base.component import Keys, Part, UnreadKeys
from arch.base.config import (
    Count,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    VocabularySize,
    Width,
    aliased,
)
from arch.base.family import Family
from arch.base.output import Output, Remark, Role
from arch.base.runtime import Runtime
from arch.families import listed
from arch.parts.attention import AttentionSinks, GroupedAttention, LayerwiseAttention
from arch.parts.decoder import Decoder
from arch.parts.layers import all_but_every
from arch.parts.moe import MoeConfig, moe_block
from arch.parts.rope_by_kind import FULL, SLIDING, SwaRope, SwaRopeConfig
from arch.parts.swa import SWA_KEYS, Swa


class MimoConfig(SwaRopeConfig, MoeConfig):
    vocab_size: VocabularySize = 152576
    intermediate_size: Width = 16384
    num_hidden_layers: Layers = 48
    num_attention_heads: Heads = 64
    num_key_value_heads: Heads = 4
    head_dim: Width = 192
    v_head_dim: Width = 128
    max_position_embeddings: Positions = 131072
    rms_norm_eps: NonNegative = 1e-5
    sliding_window: Positions = 129
    sliding_window_size: Count | None = None
    attention_value_scale: Positive | None = 0.707
    moe_intermediate_size: Width = 2048
    num_experts: Experts = aliased(256, "num_local_experts", "n_routed_experts")
    routed_scaling_factor: Positive = 1.0
    n_group: Experts = 1
    topk_group: Experts = 1
    norm_topk_prob: bool = True

    default_ropes = {FULL: {"rope_theta": 5e6}, SLIDING: {"rope_theta": 1e4}}
    unscaled_fraction = 0.334

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.sliding_window_size is None else self.sliding_window_size + 1

    def sliding_by_default(self) -> Sequence[int]:
        return all_but_every(6, self.num_hidden_layers)[1:]


class MimoRope(SwaRope):
    shares_magnitude = True


@listed
class Mimo(Family[MimoConfig]):
    runtime = Runtime(
        in_b9222=True,
        in_ollama="absent",
        adapters="with_head",
        needed_keys=SWA_KEYS,
        varying_tensors=("attn_sinks",),
    )
    config_type = MimoConfig
    required_settings = {"attention_bias": False, "norm_topk_prob": True}
    unread_settings = {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "n_shared_experts": 0,
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
    }
    replacements = {"attn_sinks.weight": "self_attn.attention_sink_bias"}

    def parts(self) -> Sequence[Part]:
        config = self.config
        window = Swa(config)
        rope = MimoRope(config)
        heads = [config.num_attention_heads] * config.num_hidden_layers
        kv_heads = [config.kv_heads * (2 if slides else 1) for slides in config.window_pattern]
        attention = GroupedAttention(config, value_size=config.v_head_dim)
        return (
            Decoder(config, needs_head=True),
            rope,
            LayerwiseAttention(attention, heads, kv_heads, "num_attention_heads / num_key_value_heads"),
            window,
            AttentionSinks(config.num_attention_heads, config.sliding_layers),
            *moe_block(config, groups=(config.n_group, config.topk_group), dense_first=False),
            Keys({"attention.value_scale": config.attention_value_scale or 1.0}),
            _publishers_keys(config, rope),
        )

    def repack(self, output: Output) -> Output:
        if output.role is Role.ATTENTION_OUTPUT:  # The runtime scales the values only after this matrix.
            return replace(output, feed_scale=1 / (self.config.attention_value_scale or 1.0))
        # The runtime reads no expert_weights_scale here.
        return output.scaled(self.config.routed_scaling_factor) if output.role is Role.EXPERT_DOWN else output

    def remarks(self) -> Iterator[Remark]:
        if (size := self.config.sliding_window_size) is not None:
            yield Remark(
                f"sliding_window_size is {size}: transformers and the file attend to {size + 1} tokens, llama.cpp's "
                f"converter to {size}, and which matches training is not known. To choose, remove it and set "
                "sliding_window."
            )


def _publishers_keys(config: MimoConfig, rope: SwaRope) -> Part:
    is_sparse = [index not in config.dense_layers for index in range(config.num_hidden_layers)]
    keys = {
        "layernorm_epsilon": (config.rms_norm_eps, "rms_norm_eps"),
        "hybrid_layer_pattern": (list(map(int, config.window_pattern)), "layer_types"),
        "moe_layer_freq": (list(map(int, is_sparse)), "mlp_layer_types"),
        "swa_rope_theta": (rope.ropes[SLIDING].theta, "rope_parameters"),
        "swa_num_attention_heads": (config.num_attention_heads, "num_attention_heads"),
        "swa_num_key_value_heads": (2 * config.kv_heads, "twice num_key_value_heads"),
        "swa_head_dim": (config.head_dim, "head_dim"),
        "swa_v_head_dim": (config.v_head_dim, "v_head_dim"),
    }
    return UnreadKeys(config, keys)
