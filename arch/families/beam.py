"""Beam: gated attention, four norms in a layer, and a temperature in place of RoPE in the full layers."""

from collections.abc import Collection, Sequence

from arch.base.component import Keys, Part
from arch.base.config import Experts, Heads, Layers, Positions, Positive, VocabularySize, Width
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.families import listed
from arch.parts.attention import AttentionGate, GroupedAttention
from arch.parts.decoder import SandwichDecoder
from arch.parts.layers import all_but_every
from arch.parts.moe import MoeConfig, moe_block
from arch.parts.rope import COMMON_KINDS, Rope
from arch.parts.rope_by_kind import SLIDING, SwaRope, SwaRopeConfig
from arch.parts.swa import SWA_KEYS, Swa


class BeamConfig(SwaRopeConfig, MoeConfig):
    vocab_size: VocabularySize = 151936
    hidden_size: Width = 5120
    intermediate_size: Width = 20480
    num_hidden_layers: Layers = 52
    num_attention_heads: Heads = 48
    num_key_value_heads: Heads = 8
    head_dim: Width = 128
    max_position_embeddings: Positions = 8192
    sliding_window: Positions | None = 512
    moe_intermediate_size: Width = 2560
    norm_topk_prob: bool = True
    n_group: Experts = 8
    topk_group: Experts = 4
    routed_scaling_factor: Positive = 2.5
    final_logit_softcapping: Positive | None = 30.0

    default_ropes = {SLIDING: {"rope_theta": 1e4}}
    ignores_rotary_fraction = True

    def sliding_by_default(self) -> Sequence[int]:
        return all_but_every(6, self.num_hidden_layers - 1)

    def dense_by_default(self) -> Collection[int]:
        return range(3)


class BeamRope(SwaRope):
    rope_type = Rope
    scalings = {SLIDING: COMMON_KINDS}


@listed
class Beam(Family[BeamConfig]):
    runtime = Runtime(in_b9222=False, adapters="with_head", needed_keys=SWA_KEYS)
    config_type = BeamConfig
    required_settings = {"attention_bias": False}
    replacements = {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
        "attn_gate.bias": "self_attn.gate_bias",
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        heads = config.num_attention_heads
        groups = (config.n_group, config.topk_group)
        return (
            SandwichDecoder(config),
            Swa(config),
            BeamRope(config),
            GroupedAttention(config, qk_norm="per_head"),
            AttentionGate(config.hidden_size, heads * config.head_dim, biases=heads),
            *moe_block(config, normalise=config.norm_topk_prob, scale=config.routed_scaling_factor, groups=groups),
            Keys({"attention.temperature_scale": 0.1, "attention.temperature_length": 2048}),
            Keys({"final_logit_softcapping": config.final_logit_softcapping or 0.0}),
        )
