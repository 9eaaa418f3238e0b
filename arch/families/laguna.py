"""Laguna: gated attention, with more heads in the sliding layers and YaRN in the full ones."""

from collections.abc import Sequence
from typing import Literal

from arch.base.component import Part, UnreadKeys
from arch.base.config import Count, Heads, Layers, Positions, Positive, VocabularySize, Width
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.families import listed
from arch.parts.attention import GroupedAttention, LayerwiseAttention
from arch.parts.decoder import Decoder
from arch.parts.mlp import mlp_names
from arch.parts.moe import MoeConfig, moe_block
from arch.parts.rope import PartialRope
from arch.parts.rope_by_kind import FULL, SLIDING, SwaRope, SwaRopeConfig
from arch.parts.swa import Swa


class LagunaConfig(SwaRopeConfig, MoeConfig):
    vocab_size: VocabularySize = 100352
    hidden_size: Width = 2048
    intermediate_size: Width = 8192
    num_hidden_layers: Layers = 40
    num_attention_heads: Heads = 48
    num_attention_heads_per_layer: list[Heads] | None = None
    num_key_value_heads: Heads = 8
    head_dim: Width = 128
    max_position_embeddings: Positions = 131072
    sliding_window: Positions | Literal[0] | None = 512
    gating: bool | str = True
    shared_expert_intermediate_size: Count = 512
    moe_routed_scaling_factor: Positive = 1.0

    default_ropes = {FULL: {"rope_theta": 5e5, "partial_rotary_factor": 0.5}, SLIDING: {"rope_theta": 1e4}}

    def sliding_by_default(self) -> Sequence[int]:
        return ()


class _RopeWithBetas(PartialRope):
    reads_betas = True


class LagunaRope(SwaRope):
    rope_type = _RopeWithBetas


@listed
class Laguna(Family[LagunaConfig]):
    runtime = Runtime(in_b9222=False, adapters="with_head", needed_keys=("leading_dense_block_count",))
    config_type = LagunaConfig
    required_settings = {
        "attention_bias": False,
        "moe_apply_router_weight_on_input": False,
        "moe_router_logit_softcapping": 0,
    }
    unread_settings = {
        "norm_topk_prob": True,
        "qkv_bias": False,
        "decoder_sparse_step": 1,
        "swa_attention_sink_enabled": False,
    }
    replacements = {
        "exp_probs_b.bias": "mlp.experts.e_score_correction_bias",
        **mlp_names("mlp.shared_expert", "_shexp"),
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        key = "num_attention_heads_per_layer"
        count = config.num_hidden_layers
        heads = config.per_layer(key, config.num_attention_heads_per_layer or [config.num_attention_heads] * count)
        gates = 1 if config.gating in (True, "per-head") else config.head_dim
        unread = {
            "mlp_only_layers": (config.dense_layers, "mlp_layer_types"),
            "gating_types": (["per_head" if gates == 1 else "per_element"] * count, "gating"),
        }
        attention = GroupedAttention(config, qk_norm="per_head")
        return (
            Decoder(config),
            LagunaRope(config),
            LayerwiseAttention(attention, heads, [config.kv_heads] * count, key, gates_per_head=gates),
            Swa(config, is_optional=True),
            *moe_block(
                config, scale=config.moe_routed_scaling_factor, shared_width=config.shared_expert_intermediate_size
            ),
            UnreadKeys(config, unread),
        )
