"""Mistral Large 4's latent attention: some layers have no RoPE, and some attend to an earlier layer's latents."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from arch.base.component import Part
from arch.base.config import Count, Width, unsupported
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Scope
from arch.parts.layers import EVERY_LAYER
from arch.parts.mla import LatentAttention, LatentConfig


class SharedLatentsConfig(LatentConfig):
    no_rope_layers: list[bool] | None = None  # despite its name, true where a layer has RoPE
    no_rope_layer_interval: Width = 4
    kv_source_layers: list[Count] | None = None

    latent_norms_follow_config = True

    @cached_property
    def has_rope(self) -> Sequence[bool]:
        flags: Sequence[bool] = [
            bool((index + 1) % self.no_rope_layer_interval) for index in range(self.num_hidden_layers)
        ]
        if self.no_rope_layers is not None:
            flags = self.per_layer("no_rope_layers", self.no_rope_layers)
        if not any(flags):
            raise unsupported("no_rope_layers / no_rope_layer_interval", flags, "llama.cpp needs a layer with RoPE")
        return flags

    @cached_property
    def named_sources(self) -> Sequence[int]:
        if self.kv_source_layers is None:
            return range(self.num_hidden_layers)
        sources = self.per_layer("kv_source_layers", self.kv_source_layers)
        if any(source > index or sources[source] != source for index, source in enumerate(sources)):
            raise unsupported("kv_source_layers", sources, "a layer can share only an earlier layer's own latents")
        return sources

    @cached_property
    def sources(self) -> Sequence[int]:
        """In transformers, a layer takes the latest shared latents that agree with it in having RoPE."""
        sources, latest = [], {}
        for index, named in enumerate(self.named_sources):
            has_rope = self.has_rope[index]
            if index in self.named_sources[index + 1 :]:
                latest[has_rope] = index
            if named != index and has_rope not in latest:
                reason = f"layer {index} and its source differ in no_rope_layers / no_rope_layer_interval"
                raise unsupported("kv_source_layers", self.named_sources, reason)
            sources.append(index if named == index else latest[has_rope])
        return sources


class _WithoutLatents(LatentAttention):
    def _compression(self, layer: Scope) -> Iterator[Output]:
        return iter(())


class SharedLatents(LatentAttention):
    config: SharedLatentsConfig

    def metadata(self) -> Metadata:
        return super().metadata() | {
            "attention.rope_pattern": list(self.config.has_rope),
            "attention.kv_source_map": list(self.config.sources),
        }

    def remarks(self) -> Iterator[Remark]:
        for index, (named, taken) in enumerate(zip(self.config.named_sources, self.config.sources, strict=True)):
            if named != taken:
                yield Remark(
                    f"kv_source_layers gives layer {index} the latents of layer {named}, but transformers takes those "
                    f"of layer {taken}, and so does the file"
                )

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        config = self.config
        kind = LatentAttention if config.sources[index] == index else _WithoutLatents
        attention = kind(config, query_scale=self.query_scale)
        if not config.has_rope[index]:  # the head stays as wide
            sizes = {"qk_nope_head_dim": config.qk_nope_head_dim + config.qk_rope_head_dim, "qk_rope_head_dim": 0}
            attention = replace(attention, config=config.model_copy(update=sizes))
        return attention.layer_tensors(layer, index)


@dataclass(frozen=True)
class ScalableSoftmax(Part):
    """Each head's queries are multiplied by weight * log(position + 1) + bias."""

    module: str  # attn_ssmax or indexer.ssmax
    heads: int
    layers: Container[int] = EVERY_LAYER

    replacements = {
        f"{module}.{parameter}": (f"{owner}.softmax_scaling.{name}", f"{owner}.ssmax_scaling.{name[0]}")
        for module, owner in (("attn_ssmax", "self_attn"), ("indexer.ssmax", "self_attn.indexer"))
        for parameter, name in (("weight", "scale"), ("bias", "bias"))
    }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index in self.layers:
            yield layer.copy(f"{self.module}.weight", Role.CONSTANT, self.heads)
            yield layer.copy(f"{self.module}.bias", Role.BIAS, self.heads)
