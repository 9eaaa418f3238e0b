"""dots3's latent attention, whose sliding layers have sizes of their own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

from pydantic import ConfigDict

from arch.base.component import Part
from arch.base.config import Heads, Positions, Positive, Section, Width, unsupported
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Scope, merge
from arch.parts.attention_extras import AttentionGate
from arch.parts.indexer import IndexedLayer
from arch.parts.layers import layers_of
from arch.parts.mla import LatentAttention, LatentConfig

SLIDING = "sliding_attention"
INDEXED = "indexed_attention"
_KEYS_BY_KIND = ("kv_lora_rank", "key_length", "value_length", "key_length_mla", "value_length_mla")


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


class LatentWindowConfig(LatentConfig):
    layer_types: list[Literal["full_attention", "sliding_attention", IndexedLayer]] | None = None
    use_dsa: bool | None = None
    use_sliding_window: bool = True
    sliding_window: Positions | None = None
    sliding_window_size: Positions = 512
    swa_rope_theta: Positive = 50000.0

    latent_norms_follow_config = True

    per_layer_config: dict[int, _LayerSizes] | None = None
    # The publisher's form of per_layer_config, for the sliding layers.
    swa_num_attention_heads: Heads = 64
    swa_q_lora_rank: Width = 1024
    swa_kv_lora_rank: Width = 1024
    swa_head_dim: Width = 256
    swa_qk_nope_head_dim: Width = 192
    swa_qk_rope_head_dim: Width | None = None
    swa_v_head_dim: Width = 128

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
        first, *others = [self._of_layer(index) for index in layers] or [self]
        keys = _LayerSizes.model_fields
        if any(getattr(other, key) != getattr(first, key) for other in others for key in keys):
            raise unsupported("per_layer_config", list(layers), "llama.cpp needs the same sizes in all these layers")
        return first

    def _of_layer(self, index: int) -> Self:
        sizes = {}
        if "per_layer_config" in self.model_fields_set:
            sizes = (self.per_layer_config or {}).get(index, _LayerSizes()).model_dump(exclude_none=True)
        elif index in self.sliding_layers:
            keys = ("num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
            sizes = {key: getattr(self, f"swa_{key}") for key in keys}
            sizes["qk_rope_head_dim"] = self.swa_qk_rope_head_dim or self.swa_head_dim - self.swa_qk_nope_head_dim
        return self.model_copy(update=sizes)


class _RescaledAttention(LatentAttention):
    """Both latents are scaled up to the length of the hidden state, and the rotary key has a norm too."""

    replacements = {**LatentAttention.replacements, "attn_k_norm": "self_attn.k_rope_only_layernorm"}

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
class WindowedLatentAttention(Part):
    """Latent attention of either kind, with a gate on each head."""

    config: LatentWindowConfig

    adapted = ("attn_output", "attn_gate")
    scaled = LatentAttention.scaled
    replacements = merge(_RescaledAttention.replacements, AttentionGate.replacements)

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
    def _indexed(self) -> _RescaledAttention:
        return _RescaledAttention(self.config.of_layers(self.config.indexed_layers))

    @cached_property
    def _sliding(self) -> _RescaledAttention:
        return _RescaledAttention(self.config.of_layers(self.config.sliding_layers or self.config.indexed_layers))

    def _of_layer(self, index: int) -> _RescaledAttention:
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
