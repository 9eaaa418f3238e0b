"""Mistral, Mixtral, Ministral 3 and Mistral 4."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from gguf import ExpertGatingFuncType as Gating
from pydantic import Field

from arch.base.component import Part
from arch.base.config import (
    Count,
    DecoderConfig,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    RopeSection,
    VocabularySize,
    Width,
    aliased,
)
from arch.base.family import Family
from arch.base.output import Metadata, Remark
from arch.base.runtime import Description, Runtime
from arch.families import listed
from arch.families.deepseek import DeepseekConfig, MlaFamily
from arch.families.llama import LLAMA_KINDS, llama_attention
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.mla import Deepseek32Rope, MlaConfig
from arch.parts.mlp import DenseMlp
from arch.parts.moe import MIXTRAL_NAMES, RoutedExperts, deepseek_moe
from arch.parts.rope import Rope
from arch.parts.swa import LostSwa, SwaConfig

_TEMPERATURE_KEYS = ("llama_4_scaling_beta", "original_max_position_embeddings")
_NO_BIASES = {"attention_bias": False, "mlp_bias": False}


class MistralConfig(SwaConfig):
    intermediate_size: Width = 14336
    num_key_value_heads: Heads | None = 8
    max_position_embeddings: Positions = 131072


@listed
class Mistral(Family[MistralConfig]):
    config_type = MistralConfig
    unread_settings = _NO_BIASES

    def parts(self) -> Sequence[Part]:
        config = self.config
        return *llama_attention(config), LostSwa(config), DenseMlp(config.hidden_size, config.intermediate_size)


class MixtralConfig(MistralConfig):
    rms_norm_eps: NonNegative = 1e-5
    rope_theta: Positive = 1e6
    sliding_window: Positions | Literal[0] | None = None
    num_local_experts: Experts = aliased(8, "num_experts", "num_local_experts")
    num_experts_per_tok: Experts = 2


@listed
class Mixtral(Family[MixtralConfig]):
    config_type = MixtralConfig
    unread_settings = _NO_BIASES
    replacements = MIXTRAL_NAMES

    def parts(self) -> Sequence[Part]:
        config = self.config
        count, used = config.num_local_experts, config.num_experts_per_tok
        experts = RoutedExperts(config.hidden_size, config.intermediate_size, count, used)
        return *llama_attention(config), LostSwa(config), experts


def _mistral3_for_ollama(family: Family[DecoderConfig], description: Description) -> tuple[Description, list[Remark]]:
    """Ollama's own engine reads the queries' temperature and YaRN's magnitude from keys of its own."""
    rope = next(part for part in family.parts() if isinstance(part, Rope))
    temperature = description.keys.get("mistral3.attention.temperature_scale", 0.0)
    keys = description.keys | {"mistral3.rope.scaling_beta": temperature}
    lost = None
    if rope.kind == "yarn" and math.isclose(rope.magnitude, 1):
        keys |= {"mistral3.rope.scaling.mscale": 1.0, "mistral3.rope.scaling.mscale_all_dim": 1.0}
    elif rope.kind == "yarn" and not math.isclose(rope.magnitude, rope.gain()):
        lost = f"this attention_factor or mscale of {rope.key}"
    elif rope.kind in ("llama3", "longrope"):
        lost = f"{rope.key}.rope_type {rope.kind} to this model"
    if rope.corrects_ramp:
        lost = f"these values of beta_fast, beta_slow and truncate in {rope.key}"
    advice = "Leave out --target, and use llama.cpp."
    remarks = [Remark(f"--target ollama cannot apply {lost}, so logits differ. {advice}")] if lost else []
    return replace(description, keys=keys), remarks


def _published_yarn(theta: float, factor: float, original_length: int) -> RopeSection:
    return RopeSection(
        type="yarn",
        rope_theta=theta,
        factor=factor,
        original_max_position_embeddings=original_length,
        mscale=1,
        mscale_all_dim=1,
        llama_4_scaling_beta=0.1,
    )


def _temperature(rope: Rope, length_key: str) -> Metadata:
    """Queries grow with the logarithm of their position, in steps of the original context length."""
    if not (beta := rope.section.llama_4_scaling_beta):
        return {}
    # Only the kinds that scale by this length take it from outside the section.
    length = rope.original_length
    if rope.kind not in ("yarn", "llama3", "longrope"):
        length = rope.section.original_max_position_embeddings or length
    return {"attention.temperature_scale": beta, length_key: length}


class Ministral3Config(MistralConfig):
    vocab_size: VocabularySize = 131072
    num_hidden_layers: Layers = 34
    head_dim: Width | None = 128
    max_position_embeddings: Positions = 262144
    rms_norm_eps: NonNegative = 1e-5
    sliding_window: Positions | Literal[0] | None = None
    rope_parameters: RopeSection = Field(default_factory=lambda: _published_yarn(1e6, factor=16, original_length=16384))


class Ministral3Rope(Rope):
    own_keys = _TEMPERATURE_KEYS

    def metadata(self) -> Metadata:
        return super().metadata() | _temperature(self, "rope.scaling.original_context_length")


@listed
class Ministral3(Family[Ministral3Config]):
    """Ministral 3 and Devstral 2: Mistral, except for the queries' temperature."""

    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head", for_ollama=_mistral3_for_ollama)
    config_type = Ministral3Config
    unread_settings = _NO_BIASES

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config),
            Ministral3Rope(config, kinds=LLAMA_KINDS),
            GroupedAttention(config, interleave=True),
            LostSwa(config),
            DenseMlp(config.hidden_size, config.intermediate_size),
        )


class Mistral4Config(DeepseekConfig):
    vocab_size: VocabularySize = 131072
    intermediate_size: Width = 12288
    moe_intermediate_size: Width = 2048
    num_hidden_layers: Layers = 36
    max_position_embeddings: Positions = 1048576
    rope_parameters: RopeSection = Field(default_factory=lambda: _published_yarn(1e4, factor=128, original_length=8192))
    q_lora_rank: Count | None = 1024
    kv_lora_rank: Width = 256
    qk_nope_head_dim: Width = 64
    num_experts_per_tok: Experts = 4
    first_k_dense_replace: Count = 0


class Mistral4Rope(Deepseek32Rope):
    config: MlaConfig
    own_keys = (*Deepseek32Rope.own_keys, *_TEMPERATURE_KEYS)

    def _dimensions(self, available: int) -> int:
        # transformers saves the rotary share of the whole head.
        is_share = int(self.rotary_fraction * (self.config.qk_nope_head_dim + available)) == available
        return available if is_share else super()._dimensions(available)

    def metadata(self) -> Metadata:
        return super().metadata() | _temperature(self, "attention.temperature_length")


@listed
class Mistral4(MlaFamily[Mistral4Config]):
    """DeepSeek V3, except for softmax routing and the queries' temperature."""

    runtime = Runtime(in_b9222=True, in_ollama="absent", adapters="without_head")
    config_type = Mistral4Config
    rope_type = Mistral4Rope
    unread_settings = {"scoring_func": "softmax", "sliding_window": None}

    def parts(self) -> Sequence[Part]:
        return *super().parts(), *deepseek_moe(self.config, Gating.SOFTMAX)
