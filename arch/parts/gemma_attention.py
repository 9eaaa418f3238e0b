"""Gemma 4's attention: sliding and full layers differ in head size and RoPE, and late layers may reuse earlier keys."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from pydantic import ConfigDict, Field

from arch.base.component import Part
from arch.base.config import Count, Heads, Positions, RopeSection, Section, Width, unsupported
from arch.base.output import Metadata, Output
from arch.base.scope import Scope
from arch.parts.attention import GroupedAttention
from arch.parts.layers import all_but_every
from arch.parts.window import MixedWindowConfig


class _LayerOverrides(Section):
    model_config = ConfigDict(extra="forbid")

    head_dim: Width | None = None
    num_key_value_heads: Heads | None = None


def _published_ropes() -> RopeSection:
    full = RopeSection(rope_type="proportional", partial_rotary_factor=0.25, rope_theta=1e6)
    return RopeSection(sliding_attention=RopeSection(rope_theta=1e4), full_attention=full)


class GemmaAttentionConfig(MixedWindowConfig):
    num_attention_heads: Heads = 8
    num_key_value_heads: Heads | None = 4
    head_dim: Width = 256
    sliding_window: Positions = 512
    attention_k_eq_v: bool = False  # in full attention, values then come from the keys' projection
    num_kv_shared_layers: Count = 0
    rope_parameters: RopeSection = Field(default_factory=_published_ropes)

    per_layer_config: dict[int, _LayerOverrides] | None = None
    # The publisher's form of per_layer_config, for the layers with full attention.
    global_head_dim: Width = 512
    num_global_key_value_heads: Heads | None = None

    @cached_property
    def sliding_layers(self) -> Sequence[int]:
        """transformers gives the last layer full attention, whatever the config says."""
        return [index for index in super().sliding_layers if index < self.num_hidden_layers - 1]

    def sliding_by_default(self) -> Sequence[int]:
        return all_but_every(6, self.num_hidden_layers)

    @property
    def layers_with_keys(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def of_layer(self, index: int) -> "GemmaAttentionConfig":
        """The config with that layer's head size and KV heads."""
        overrides = _LayerOverrides()
        if "per_layer_config" in self.model_fields_set:
            overrides = (self.per_layer_config or {}).get(index, overrides)
        elif index not in self.sliding_layers:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            overrides = _LayerOverrides(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        return self.model_copy(update=overrides.model_dump(exclude_none=True))

    def head_size_of(self, *, sliding: bool) -> int:
        layers = (index for index in range(self.num_hidden_layers) if (index in self.sliding_layers) == sliding)
        size, *others = sorted({self.of_layer(index).head_dim for index in layers}) or [self.head_dim]
        if others or size % 2:
            reason = "llama.cpp needs one even head size for each kind of layer"
            raise unsupported("head_dim / global_head_dim / per_layer_config", [size, *others], reason)
        return size


@dataclass(frozen=True)
class GemmaAttention(Part):
    config: GemmaAttentionConfig

    adapted = scaled = GroupedAttention.adapted
    replacements = GroupedAttention.replacements

    def __post_init__(self) -> None:
        config, own = self.config, self.config.layers_with_keys
        if own < 2:
            reason = f"llama.cpp needs two of the num_hidden_layers ({config.num_hidden_layers}) to have their own keys"
            raise unsupported("num_kv_shared_layers", config.num_kv_shared_layers, reason)
        if not config.sliding_layers:
            raise unsupported("layer_types", config.layer_types, "llama.cpp crashes without a sliding layer")
        # transformers shares the keys of the last layer of the same kind, wherever that is.
        slides = config.window_pattern
        ends_with_full = not slides[own - 1]
        lacks_sliding_keys = any(slides[own:]) and not slides[own - 2]
        if config.num_kv_shared_layers and (not ends_with_full or lacks_sliding_keys):
            reason = "llama.cpp needs a sliding and then a full layer right before those that share their keys"
            raise unsupported("num_kv_shared_layers", config.num_kv_shared_layers, reason)

    def _attention(self, index: int) -> GroupedAttention:
        return GroupedAttention(self.config.of_layer(index), qk_norm="per_head")

    def metadata(self) -> Metadata:
        config = self.config
        layers = range(config.num_hidden_layers)
        metadata: Metadata = {
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": [self._attention(index).config.kv_heads for index in layers],
            "attention.sliding_window": config.sliding_window,
            "attention.sliding_window_pattern": config.window_pattern,
            "attention.shared_kv_layers": config.num_kv_shared_layers,
        }
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            metadata |= {key: config.head_size_of(sliding=False), f"{key}_swa": config.head_size_of(sliding=True)}
        return metadata

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        absent: tuple[str, ...] = ()
        if index >= self.config.layers_with_keys:
            absent = ("attn_k.weight", "attn_k_norm.weight", "attn_v.weight")
        elif self.config.attention_k_eq_v and index not in self.config.sliding_layers:
            absent = ("attn_v.weight",)
        return (each for each in self._attention(index).layer_tensors(layer, index) if not each.name.endswith(absent))
