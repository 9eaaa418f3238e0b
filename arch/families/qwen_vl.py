"""The text models of Qwen3-VL: Qwen3, with positions for images and inputs from within the tower."""

from collections.abc import Mapping, Sequence

from pydantic import Field

from arch.base.component import Keys, Part
from arch.base.config import (
    Count,
    DecoderConfig,
    Experts,
    Heads,
    Layers,
    Positions,
    Positive,
    Section,
    VocabularySize,
    Width,
    aliased,
)
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.base.scope import Inventory
from arch.families.qwen import ALL_SPARSE, QwenMoeConfig, qwen_experts
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.experts import untransposed_experts
from arch.parts.image_rope import InterleavedRope
from arch.parts.mlp import DenseMlp
from arch.repack import Repacker


class _Deepstack(Section):
    deepstack_visual_indexes: list[Count] = [8, 16, 24]


class _VlConfig(DecoderConfig):
    vocab_size: VocabularySize = 151936
    max_position_embeddings: Positions = 128000
    rope_theta: Positive = 500000.0
    vision_config: _Deepstack = Field(default_factory=_Deepstack)


def _decoder(config: _VlConfig) -> Sequence[Part]:
    return (
        Decoder(config),
        InterleavedRope(config),
        GroupedAttention(config, qk_norm="per_head"),
        Keys({"n_deepstack_layers": len(config.vision_config.deepstack_visual_indexes)}),
    )


class Qwen3VlConfig(_VlConfig):
    intermediate_size: Width = 22016
    num_key_value_heads: Heads | None = 32
    head_dim: Width = 128


class Qwen3Vl(Family[Qwen3VlConfig]):
    architectures = ["Qwen3VLForConditionalGeneration"]
    model_types = ["qwen3_vl", "qwen3_vl_text"]
    gguf_architecture = "qwen3vl"
    runtime = Runtime(in_b9222=True, in_ollama="absent", adapters="with_head")
    config_type = Qwen3VlConfig
    required_settings = {"attention_bias": False}

    def parts(self) -> Sequence[Part]:
        return *_decoder(self.config), DenseMlp(self.config.hidden_size, self.config.intermediate_size)


class Qwen3VlMoeConfig(_VlConfig, QwenMoeConfig):
    hidden_size: Width = 2048
    intermediate_size: Width = 5632
    num_hidden_layers: Layers = 24
    num_attention_heads: Heads = 16
    num_key_value_heads: Heads | None = 16
    tie_word_embeddings: bool = True
    num_experts: Experts = aliased(60, "num_local_experts", "num_experts")
    norm_topk_prob: bool = True


class Qwen3VlMoe(Family[Qwen3VlMoeConfig]):
    architectures = ["Qwen3VLMoeForConditionalGeneration"]
    model_types = ["qwen3_vl_moe", "qwen3_vl_moe_text"]
    gguf_architecture = "qwen3vlmoe"
    runtime = Runtime(in_b9222=True, in_ollama="absent", adapters="with_head")
    config_type = Qwen3VlMoeConfig
    required_settings = {**ALL_SPARSE, "attention_bias": False}
    unread_settings = {"norm_topk_prob": True}

    def parts(self) -> Sequence[Part]:
        return *_decoder(self.config), qwen_experts(self.config)

    def restore(self, inventory: Inventory) -> Mapping[str, Repacker]:
        return untransposed_experts(qwen_experts(self.config), inventory)


FAMILIES = (Qwen3Vl, Qwen3VlMoe)
