"""dots1, which has Qwen3's attention before DeepSeek V3's experts, and dots3-note.

dots3-note has gated MLA, with SWA in most layers and DSA in the others. Each kind of layer has its own sizes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

from gguf import ExpertGatingFuncType as Gating
from pydantic import ConfigDict

from arch.base.component import Part
from arch.base.config import (
    Count,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    RopeSection,
    Section,
    VocabularySize,
    Width,
    aliased,
    missing,
    unsupported,
)
from arch.base.family import Family
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope, merge
from arch.families import listed
from arch.parts.attention import AttentionGate, GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.dsa import DsaConfig, DsaIndexer, IndexedLayer
from arch.parts.layers import layers_of, leading_count
from arch.parts.mla import Mla
from arch.parts.moe import EXPERT_COUNT_KEYS, DeepseekMoeConfig, deepseek_moe
from arch.parts.rope import Rope
from arch.parts.rope_by_kind import SLIDING, RopeByKind
from arch.parts.rope_keys import outer_remarks
from arch.parts.swa import LostSwa, MixedSwaConfig
from arch.repack import evens_then_odds, reorder_heads

_INDEXED = "indexed_attention"
_KEYS_BY_KIND = ("kv_lora_rank", "key_length", "value_length", "key_length_mla", "value_length_mla")


class Dots1Config(DeepseekMoeConfig, MixedSwaConfig):
    vocab_size: VocabularySize = 152064
    hidden_size: Width = 4608
    intermediate_size: Width = 10944
    num_hidden_layers: Layers = 62
    num_key_value_heads: Heads | None = 32
    n_routed_experts: Experts = aliased(..., *EXPERT_COUNT_KEYS)
    n_shared_experts: Count | None = None
    num_experts_per_tok: Experts
    norm_topk_prob: bool | None = False
    first_k_dense_replace: Count = 0
    max_window_layers: Count = 62


@listed
class Dots1(Family[Dots1Config]):
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head", reads_gating=True)
    config_type = Dots1Config
    required_settings = {"attention_bias": False}
    unread_settings = {"moe_layer_freq": 1}

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config, needs_head=True),
            Rope(config),
            GroupedAttention(config, qk_norm="per_head", ungrouped=True),
            LostSwa(config),
            *deepseek_moe(config, Gating.SIGMOID),
        )


class _LayerSizes(Section):
    model_config = ConfigDict(extra="forbid")

    num_attention_heads: Heads | None = None
    num_key_value_heads: Heads | None = None
    q_lora_rank: Width | None = None
    kv_lora_rank: Width | None = None
    head_dim: Width | None = None
    qk_nope_head_dim: Width | None = None
    qk_rope_head_dim: Width | None = None
    v_head_dim: Width | None = None


class Dots3NoteConfig(DsaConfig, DeepseekMoeConfig):
    layer_types: list[Literal["full_attention", "sliding_attention", IndexedLayer]] | None = None
    use_dsa: bool | None = None
    use_sliding_window: bool = True
    sliding_window: Positions | None = None
    sliding_window_size: Positions = 512
    swa_rope_theta: Positive = 50000.0

    per_layer_config: dict[int, _LayerSizes] | None = None
    # The publisher's form of per_layer_config, for the sliding layers.
    swa_num_attention_heads: Heads = 64
    swa_q_lora_rank: Width = 1024
    swa_kv_lora_rank: Width = 1024
    swa_head_dim: Width = 256
    swa_qk_nope_head_dim: Width = 192
    swa_qk_rope_head_dim: Width | None = None
    swa_v_head_dim: Width = 128

    vocab_size: VocabularySize = 152064
    hidden_size: Width = 5120
    intermediate_size: Width = 13824
    moe_intermediate_size: Width = 1536
    shared_experts_intermediate_size: Width = aliased(
        1536, "moe_shared_expert_intermediate_size", "shared_experts_intermediate_size"
    )
    num_hidden_layers: Layers = 46
    num_attention_heads: Heads = 128
    max_position_embeddings: Positions = 524288
    rms_norm_eps: NonNegative = 1e-5
    rope_theta: Positive = 8e7
    q_lora_rank: Count | None = 1024
    n_routed_experts: Experts = aliased(256, "num_local_experts", "n_routed_experts")
    n_shared_experts: Width = 1
    moe_layer_freq: Width | list[bool] = 1

    latent_norms_follow_config = True
    prefers_layer_types = True

    @cached_property
    def sliding_layers(self) -> Sequence[int]:
        if self.layer_types is not None:
            return layers_of(SLIDING, self.per_layer("layer_types", self.layer_types))
        return [index for index in range(2, self.num_hidden_layers) if self.use_sliding_window and index % 4 != 1]

    @property
    def indexed_layers(self) -> Sequence[int]:
        """The layers that do not slide.

        To transformers, `full_attention` means an indexer only in the publisher's form of config.
        """
        if self.use_dsa is False:
            raise unsupported("use_dsa", False, "llama.cpp runs an indexer in every layer that does not slide")
        is_saved = "per_layer_config" in self.model_fields_set
        if is_saved and not self.use_dsa and "full_attention" in (self.layer_types or ()):
            reason = "beside per_layer_config, full_attention means no indexer, which llama.cpp needs"
            raise unsupported("layer_types", self.layer_types, reason)
        return [index for index in range(self.num_hidden_layers) if index not in self.sliding_layers]

    def of_layers(self, layers: Sequence[int]) -> Self:
        """The config with the sizes of these layers."""
        configs = [self._of_layer(index) for index in layers]
        for key in _LayerSizes.model_fields:
            if len({getattr(config, key) for config in configs}) > 1:
                reason = "llama.cpp needs the same sizes in all these layers"
                raise unsupported("per_layer_config", list(layers), reason)
        return configs[0] if configs else self

    def _of_layer(self, index: int) -> Self:
        sizes = {}
        if "per_layer_config" in self.model_fields_set:
            sizes = (self.per_layer_config or {}).get(index, _LayerSizes()).model_dump(exclude_none=True)
        elif index in self.sliding_layers:
            keys = ("num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
            sizes = {key: getattr(self, f"swa_{key}") for key in keys}
            sizes["qk_rope_head_dim"] = self.swa_qk_rope_head_dim or self.swa_head_dim - self.swa_qk_nope_head_dim
        return self.model_copy(update=sizes)

    @property
    def dense_count(self) -> int:
        if self.mlp_layer_types is not None:
            return super().dense_count
        frequency = self.moe_layer_freq
        layers = range(self.num_hidden_layers)
        if isinstance(frequency, list):
            has_experts = self.per_layer("moe_layer_freq", frequency)
        else:
            has_experts = [index % frequency == 0 for index in layers]
        is_dense = [index < self.first_k_dense_replace or not has_experts[index] for index in layers]
        return leading_count(is_dense, "moe_layer_freq", frequency)

    @property
    def shared_width(self) -> int:
        return self.shared_experts_intermediate_size * self.n_shared_experts


class _RescaledMla(Mla):
    """Both latents are scaled up to the length of the hidden state, and the rotary key has a norm too."""

    replacements = {**Mla.replacements, "attn_k_norm": "self_attn.k_rope_only_layernorm"}

    def _queries(self, layer: Scope) -> Iterator[Output]:
        return map(self._rescaled, super()._queries(layer))

    def _compression(self, layer: Scope) -> Iterator[Output]:
        yield from map(self._rescaled, super()._compression(layer))
        yield layer.copy("attn_k_norm.weight", Role.NORM, self.config.qk_rope_head_dim)

    def _rescaled(self, output: Output) -> Output:
        if output.role is not Role.NORM:
            return output
        (rank,) = output.repacker.shape
        return output.scaled(math.sqrt(self.config.hidden_size / rank))


@dataclass(frozen=True)
class SwaMla(Part):
    """MLA with a gate on each head, and with other sizes in the sliding layers than in those with an indexer."""

    config: Dots3NoteConfig

    adapted = ("attn_output", "attn_gate")
    scaled = Mla.scaled
    replacements = merge(_RescaledMla.replacements, AttentionGate.replacements)

    def __post_init__(self) -> None:
        if not (self.config.indexed_layers and self.config.sliding_layers):
            reason = "llama.cpp needs a layer that slides, and one that does not"
            raise unsupported("layer_types / use_sliding_window", self.config.layer_types, reason)
        for key in ("q_lora_rank", "qk_rope_head_dim"):
            sizes = [getattr(kind.config, key) for kind in (self._indexed, self._sliding)]
            if sizes[0] != sizes[1]:
                reason = "llama.cpp needs the same in both kinds of layer"
                raise unsupported(f"{key} / swa_{key} / per_layer_config", sizes, reason)

    @cached_property
    def _indexed(self) -> _RescaledMla:
        return _RescaledMla(self.config.of_layers(self.config.indexed_layers))

    @cached_property
    def _sliding(self) -> _RescaledMla:
        return _RescaledMla(self.config.of_layers(self.config.sliding_layers))

    def _of_layer(self, index: int) -> _RescaledMla:
        return self._sliding if index in self.config.sliding_layers else self._indexed

    def metadata(self) -> Metadata:
        config = self.config
        layers = range(config.num_hidden_layers)
        sliding = self._sliding.metadata()
        return {
            **self._indexed.metadata(),
            **{f"attention.{key}_swa": sliding[f"attention.{key}"] for key in _KEYS_BY_KIND},
            "attention.head_count": [self._of_layer(index).config.num_attention_heads for index in layers],
            "attention.sliding_window": config.sliding_window or config.sliding_window_size,
            "attention.sliding_window_pattern": [index in config.sliding_layers for index in layers],
            "attention.indexer.types": [index not in config.sliding_layers for index in layers],
        }

    def remarks(self) -> Iterator[Remark]:
        window, published = self.config.sliding_window, self.config.sliding_window_size
        if "sliding_window_size" in self.config.model_fields_set and window not in (None, published):
            yield Remark(f"sliding_window_size is {published}, but transformers and the file take sliding_window")

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        attention = self._of_layer(index)
        yield from attention.layer_tensors(layer, index)
        gate = AttentionGate(self.config.hidden_size, attention.config.num_attention_heads)
        yield from gate.layer_tensors(layer, index)


class _WholeRope(Rope):
    @property
    def rotary_fraction(self) -> float:
        """transformers overwrites it with what the sizes imply."""
        return 1.0


class Dots3Rope(RopeByKind):
    """The runtime has a base for each kind of layer, and one scaling for both."""

    config: Dots3NoteConfig
    section_names = (_INDEXED, SLIDING)

    def __init__(self, config: Dots3NoteConfig, dimensions: int) -> None:
        self._dimensions = dimensions
        super().__init__(config, self.section_names if config.sliding_layers else [_INDEXED])
        if (sliding := self.ropes.get(SLIDING)) and _scaling(sliding) != _scaling(self.primary):
            raise unsupported(self.key, _scaling(sliding), "llama.cpp scales both kinds of layer alike")

    @property
    def _is_nested(self) -> bool:
        return not self.sections.model_fields_set.isdisjoint(self.section_names)

    def _rope(self, kind: str) -> Rope:
        config, key, section = self.config, self.key, self.sections
        if self._is_nested:
            if (values := getattr(section, kind, None)) is None:
                raise missing(f"{key}.{kind}")
            key, section = f"{key}.{kind}", RopeSection.parse(values)
        elif not section.model_fields_set and kind == SLIDING:
            section = RopeSection(rope_theta=config.swa_rope_theta)
        if kind == SLIDING and section.rope_theta:  # beside it, rope_theta is meant for the other layers
            config = config.model_copy(update={"rope_theta": section.rope_theta})
        return _WholeRope(config, self._dimensions, section=(key, section))

    def remarks(self) -> Iterator[Remark]:
        config, sliding = self.config, self.ropes[SLIDING]
        yield from dict.fromkeys((*self.primary.remarks(), *sliding.remarks()))
        if self._is_nested:
            yield from outer_remarks(self.key, self.sections, self.section_names)
        if "swa_rope_theta" in config.model_fields_set and config.swa_rope_theta != sliding.theta:
            yield Remark(
                f"swa_rope_theta is {config.swa_rope_theta:g}, but beside {self.key}, transformers and the file take "
                f"{sliding.theta:g}. Set it in rope_parameters.{SLIDING}."
            )


def _scaling(rope: Rope) -> Metadata:
    return {key: value for key, value in rope.metadata().items() if key.startswith("rope.scaling.")}


class PairedIndexer(DsaIndexer):
    """For a checkpoint whose indexer rotates adjacent pairs, where the runtime's rotates halves."""

    def _tensors(self, layer: Scope) -> Iterator[Output]:
        rotary, size = self.config.qk_rope_head_dim, self.config.index_head_dim
        order = [*evens_then_odds(rotary), *range(rotary, size)]
        for output in super()._tensors(layer):
            if output.module == "indexer.proj":
                yield output
            else:
                yield replace(output, repacker=reorder_heads(output.repacker, order))


@listed
class Dots3Note(Family[Dots3NoteConfig]):
    runtime = Runtime(in_b9222=False, adapters="without_head", reads_gating=True, varying_tensors=("indexer",))
    config_type = Dots3NoteConfig
    unread_settings = {
        **dict.fromkeys(("attention_gate_type", "swa_attention_gate_type"), "headwise"),
        **dict.fromkeys(("normalization", "final_norm"), "RMSNorm"),
        **dict.fromkeys(("rope_interleave", "k_rope_only_layernorm"), True),
        **dict.fromkeys(("use_dynamic_rsf", "mlp_bias"), False),
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        indexed = config.of_layers(config.indexed_layers)
        return (
            Decoder(config),
            Dots3Rope(config, indexed.qk_rope_head_dim),
            SwaMla(config),
            PairedIndexer(indexed, config.indexed_layers),
            *deepseek_moe(config, Gating.SIGMOID),
        )

    def remarks(self) -> Iterator[Remark]:
        # The publisher's runtimes read these, and no tensor shows what they were in training.
        for key in ("apply_mla_qkv_lora_rescale", "indexer_rope_interleave"):
            if not getattr(self.config, key, True):
                yield Remark(f"{key} is off, but transformers behaves as if it were on, and so does the file")
