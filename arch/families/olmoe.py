"""OLMoE: queries and keys are normalised across all heads, and expert weights not at all."""

from collections.abc import Sequence

from arch.base.component import Part
from arch.base.config import (
    DecoderConfig,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    VocabularySize,
    Width,
    aliased,
)
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.moe import ALL_EXPERTS_USED, RoutedExperts
from arch.parts.rope import Rope

_FLOAT16_MAX = 65504


class OlmoeConfig(DecoderConfig):
    vocab_size: VocabularySize = 50304
    hidden_size: Width = 2048
    intermediate_size: Width = 2048
    num_hidden_layers: Layers = 16
    num_attention_heads: Heads = 16
    max_position_embeddings: Positions = 4096
    rms_norm_eps: NonNegative = 1e-5
    num_experts: Experts = aliased(64, "num_local_experts", "num_experts")
    num_experts_per_tok: Experts = 8

    ignores_rotary_fraction = True

    def why_no_effect(self, key: str) -> str | None:
        if key == "norm_topk_prob" and self.num_experts_per_tok == self.num_experts:
            return ALL_EXPERTS_USED
        if key == "clip_qkv" and isinstance(limit := getattr(self, key), int | float) and limit >= _FLOAT16_MAX:
            return "no value in llama.cpp's 16-bit cache is that large"
        return None


@listed
class Olmoe(Family[OlmoeConfig]):
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head")
    config_type = OlmoeConfig
    required_settings = {"attention_bias": False, "clip_qkv": None, "norm_topk_prob": False}

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config, needs_head=True),
            Rope(config),
            GroupedAttention(config, qk_norm="whole", square=True, ungrouped=True),
            RoutedExperts(config.hidden_size, config.intermediate_size, config.num_experts, config.num_experts_per_tok),
        )
