"""Mellum 2: Qwen3 MoE with sliding layers, and YaRN in the others."""

from collections.abc import Collection, Sequence

from gguf import ExpertGatingFuncType as Gating

from arch.base.component import Part
from arch.base.config import Experts, Heads, Layers, Positions, VocabularySize, Width, aliased, unsupported
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.moe import MoeConfig, moe_block
from arch.parts.rope import Rope
from arch.parts.rope_by_kind import FULL, SLIDING, SwaRope, SwaRopeConfig
from arch.parts.swa import Swa


class MellumConfig(SwaRopeConfig, MoeConfig):
    vocab_size: VocabularySize = 98304
    hidden_size: Width = 2304
    intermediate_size: Width = 7168
    num_hidden_layers: Layers = 28
    num_key_value_heads: Heads = 4
    head_dim: Width = 128
    max_position_embeddings: Positions = 131072
    sliding_window: Positions | None = 1024
    moe_intermediate_size: Width = 896
    num_experts: Experts = aliased(64, "num_local_experts", "num_experts")
    norm_topk_prob: bool = True

    default_ropes = {FULL: {"rope_theta": 5e5}, SLIDING: {"rope_theta": 1e4}}

    def sliding_by_default(self) -> Sequence[int]:
        return ()

    def dense_by_default(self) -> Collection[int]:
        return ()


class MellumRope(SwaRope):
    rope_type = Rope


@listed
class Mellum(Family[MellumConfig]):
    runtime = Runtime(in_b9222=False, adapters="with_head")
    config_type = MellumConfig
    required_settings = {"attention_bias": False}
    unread_settings = {"use_sliding_window": True}

    def parts(self) -> Sequence[Part]:
        config = self.config
        if config.dense_layers:
            raise unsupported("mlp_layer_types", config.mlp_layer_types, "llama.cpp has no dense layer in this model")
        return (
            Decoder(config, needs_head=True),
            MellumRope(config),
            GroupedAttention(config, qk_norm="per_head"),
            Swa(config, is_optional=True),
            *moe_block(config, Gating.SOFTMAX, normalise=config.norm_topk_prob, has_bias=False, dense_first=False),
        )
