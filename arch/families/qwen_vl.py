"""The text models of Qwen3-VL and Qwen3-Omni: Qwen3, with M-RoPE and inputs from within the tower (DeepStack)."""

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
from arch.errors import ArchError
from arch.families import listed
from arch.families.qwen import ALL_SPARSE, QwenMoeConfig, qwen_experts
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.mlp import DenseMlp
from arch.parts.moe import RoutedExperts
from arch.parts.mrope import InterleavedMrope
from arch.repack import Repacker, Source


def _untransposed_experts(experts: RoutedExperts, inventory: Inventory) -> dict[str, Repacker]:
    """For a publisher who stores fused experts as [in, out]. As in transformers, only their shapes can tell."""
    shapes = {"gate_up_proj": (2 * experts.width, experts.hidden), "down_proj": (experts.hidden, experts.width)}
    restored: dict[str, Repacker] = {}
    for name, stored in inventory.items():
        block, _, projection = name.rpartition(".")
        wanted = shapes.get(projection) if block.endswith(".experts") else None
        if wanted and stored[1:] != wanted and stored[1:] == wanted[::-1]:
            restored[name] = Source(name, stored).transpose()
    square = [projection for projection, (rows, columns) in shapes.items() if rows == columns]
    if restored and square:
        raise ArchError(
            f"{min(restored)} is stored as [in, out], but the experts' {square[0]} is square, and transformers takes "
            "that for [out, in]. Save both as [out, in]."
        )
    return restored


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
        InterleavedMrope(config),
        GroupedAttention(config, qk_norm="per_head"),
        Keys({"n_deepstack_layers": len(config.vision_config.deepstack_visual_indexes)}),
    )


class Qwen3VlConfig(_VlConfig):
    intermediate_size: Width = 22016
    num_key_value_heads: Heads | None = 32
    head_dim: Width = 128


@listed
class Qwen3Vl(Family[Qwen3VlConfig]):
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


@listed
class Qwen3VlMoe(Family[Qwen3VlMoeConfig]):
    runtime = Runtime(in_b9222=True, in_ollama="absent", adapters="with_head")
    config_type = Qwen3VlMoeConfig
    required_settings = {**ALL_SPARSE, "attention_bias": False}
    unread_settings = {"norm_topk_prob": True}

    def parts(self) -> Sequence[Part]:
        return *_decoder(self.config), qwen_experts(self.config)

    def restore(self, inventory: Inventory) -> Mapping[str, Repacker]:
        return _untransposed_experts(qwen_experts(self.config), inventory)


class Qwen3OmniConfig(QwenMoeConfig):
    vocab_size: VocabularySize = 3584
    intermediate_size: Width = 18944
    num_hidden_layers: Layers = 28
    num_attention_heads: Heads = 28
    num_key_value_heads: Heads | None = 4
    rope_theta: Positive = 1e6
    moe_intermediate_size: Width = 768
    num_experts: Experts = 128
    num_experts_per_tok: Experts = 8
    norm_topk_prob: bool = True


class OmniMrope(InterleavedMrope):
    own_keys = ("interleaved",)


@listed
class Qwen3Omni(Family[Qwen3OmniConfig]):
    """The text model of its thinker. llama.cpp runs it without DeepStack."""

    config_type = Qwen3OmniConfig
    required_settings = {**ALL_SPARSE, "attention_bias": False, "norm_topk_prob": True}

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config),
            OmniMrope(config),
            GroupedAttention(config, qk_norm="per_head"),
            Keys({"n_deepstack_layers": 0}),
            qwen_experts(config),
        )
