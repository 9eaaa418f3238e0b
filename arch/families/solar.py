"""Solar Open: GLM-4.5 with RoPE over whole heads, and experts in every layer."""

from collections.abc import Sequence

from gguf import ExpertGatingFuncType as Gating

from arch.base.component import Part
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
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.mixture import SIGMOID_ROUTING, MixtureConfig, mixture
from arch.parts.rope import Rope


class SolarOpenConfig(MixtureConfig):
    vocab_size: VocabularySize = 196608
    num_hidden_layers: Layers = 48
    num_attention_heads: Heads = 64
    num_key_value_heads: Heads | None = 8
    head_dim: Width = 128
    max_position_embeddings: Positions = 131072
    rms_norm_eps: NonNegative = 1e-5
    rope_theta: Positive = 1e6
    moe_intermediate_size: Width = 1280
    n_routed_experts: Experts = aliased(128, "num_local_experts", "n_routed_experts")
    first_k_dense_replace: Count = 0

    @property
    def dense_layers(self) -> int:
        return 0


class SolarOpen(Family[SolarOpenConfig]):
    architectures = ["SolarOpenForCausalLM"]
    model_types = ["solar_open"]
    gguf_architecture = "glm4moe"
    config_type = SolarOpenConfig
    unread_settings = {**SIGMOID_ROUTING, "first_k_dense_replace": 0, "use_qk_norm": False}

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config, ffn_norm="post_attention_norm"),
            Rope(config),
            GroupedAttention(config, qkv_bias=config.attention_bias),
            *mixture(config, Gating.SIGMOID),
        )


FAMILIES = (SolarOpen,)
