"""Mistral Large 4: MLA and DSA with learnt frequencies, whose layers share latents and indexers."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gguf import ExpertGatingFuncType as Gating
from pydantic import Field

from arch.base.component import Keys, Part
from arch.base.config import (
    Count,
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
    unsupported,
)
from arch.base.family import Family
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.families import listed
from arch.parts.decoder import Decoder
from arch.parts.dsa import DsaIndexer, IndexedLayer, SharedDsaConfig, SharedDsaIndexer, unused_indexers
from arch.parts.layers import EVERY_LAYER, layers_except
from arch.parts.mla import Mla, MlaRope
from arch.parts.moe import DeepseekMoeConfig, deepseek_moe


def _published_yarn() -> RopeSection:
    return RopeSection(
        rope_type="yarn", rope_theta=1e4, factor=2048, original_max_position_embeddings=512, attention_factor=1
    )


class MistralLarge4Config(SharedDsaConfig, DeepseekMoeConfig):
    no_rope_layers: list[bool] | None = None  # despite its name, true where a layer has RoPE
    no_rope_layer_interval: Width = 4
    kv_source_layers: list[Count] | None = None

    vocab_size: VocabularySize = 204800
    hidden_size: Width = 6144
    intermediate_size: Width = 24576
    moe_intermediate_size: Width = 6144
    num_hidden_layers: Layers = 72
    num_attention_heads: Heads = 64
    max_position_embeddings: Positions = 1048576
    rms_norm_eps: NonNegative = 1e-5
    rope_parameters: RopeSection = Field(default_factory=_published_yarn)
    q_lora_rank: Count | None = None
    qk_nope_head_dim: Width = 64
    index_n_heads: Heads = 32
    n_routed_experts: Experts = aliased(128, "num_local_experts", "num_experts", "n_routed_experts")
    num_experts_per_tok: Experts = 4
    final_logit_softcapping: Positive = 30.0
    layer_types: list[IndexedLayer] | None = None

    latent_norms_follow_config = True
    prefers_layer_types = True

    @cached_property
    def has_rope(self) -> Sequence[bool]:
        if self.no_rope_layers is not None:
            flags = self.per_layer("no_rope_layers", self.no_rope_layers)
        else:
            flags = [(index + 1) % self.no_rope_layer_interval > 0 for index in range(self.num_hidden_layers)]
        if not any(flags):
            raise unsupported("no_rope_layers / no_rope_layer_interval", flags, "llama.cpp needs a layer with RoPE")
        return flags

    @cached_property
    def named_sources(self) -> Sequence[int]:
        """For each layer, the one whose latents kv_source_layers gives it."""
        if self.kv_source_layers is None:
            return range(self.num_hidden_layers)
        sources = self.per_layer("kv_source_layers", self.kv_source_layers)
        if any(source > index or sources[source] != source for index, source in enumerate(sources)):
            raise unsupported("kv_source_layers", sources, "a layer can share only an earlier layer's own latents")
        return sources

    @cached_property
    def sources(self) -> Sequence[int]:
        """In transformers, a layer takes the latest shared latents that agree with it in having RoPE."""
        sources = []
        latest: dict[bool, int] = {}  # by whether it has RoPE, the last layer that shares its latents
        for index, named in enumerate(self.named_sources):
            has_rope = self.has_rope[index]
            if index in self.named_sources[index + 1 :]:
                latest[has_rope] = index
            if named != index and has_rope not in latest:
                reason = f"layer {index} and its source differ in no_rope_layers / no_rope_layer_interval"
                raise unsupported("kv_source_layers", self.named_sources, reason)
            sources.append(index if named == index else latest[has_rope])
        return sources

    @property
    def normalises(self) -> bool:
        return True


class _WithoutLatents(Mla):
    def _compression(self, layer: Scope) -> Iterator[Output]:
        return iter(())


class SharedLatentMla(Mla):
    """Some layers have no RoPE, and some attend to an earlier layer's latents."""

    config: MistralLarge4Config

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
        kind = Mla if config.sources[index] == index else _WithoutLatents
        attention = kind(config, query_scale=self.query_scale)
        if not config.has_rope[index]:  # the head stays as wide
            sizes = {"qk_nope_head_dim": config.qk_nope_head_dim + config.qk_rope_head_dim, "qk_rope_head_dim": 0}
            attention = replace(attention, config=config.model_copy(update=sizes))
        return attention.layer_tensors(layer, index)


@dataclass(frozen=True)
class ScalableSoftmax(Part):
    """Scalable softmax (SSMax): each head's queries are multiplied by weight * log(position + 1) + bias."""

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


class LearntRope(MlaRope):
    """Each frequency is multiplied by the exponential of a learnt value. The runtime takes divisors."""

    replacements = {"rope_freqs.weight": ("model.rotary_emb.alpha", "model.lerope.alpha")}

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        exponents = model.source("rope_freqs.weight", self.dimensions // 2)
        yield model.output("rope_freqs.weight", Role.CONSTANT, exponents.scale(-1).exp())


class NormedIndexer(SharedDsaIndexer):
    """Mistral's indexer, whose queries come from the hidden state, through a norm of their own."""

    replacements = {**DsaIndexer.replacements, "indexer.q_norm": "self_attn.indexer.q_input_norm"}

    @property
    def _query_inputs(self) -> int:
        return self.config.hidden_size

    def metadata(self) -> Metadata:
        return super().metadata() | {"attention.layer_norm_epsilon": 1e-6}  # of both norms, which no config sets

    def _tensors(self, layer: Scope) -> Iterator[Output]:
        yield layer.copy("indexer.q_norm.weight", Role.NORM, self.config.hidden_size)
        yield layer.copy("indexer.q_norm.bias", Role.BIAS, self.config.hidden_size)
        yield from super()._tensors(layer)


@listed
class MistralLarge4(Family[MistralLarge4Config]):
    runtime = Runtime(in_b9222=False, adapters="without_head", varying_tensors=("indexer",))
    config_type = MistralLarge4Config
    required_settings = {"q_lora_rank": None, "sliding_window": None}
    unread_settings = {"scoring_func": "softmax", "norm_topk_prob": True, "rope_interleave": True}

    def parts(self) -> Sequence[Part]:
        config = self.config
        rope = LearntRope(config)
        return (
            Decoder(config, needs_head=True),
            rope,
            SharedLatentMla(config, query_scale=rope.query_scale),
            ScalableSoftmax("attn_ssmax", config.num_attention_heads),
            NormedIndexer(config),
            ScalableSoftmax("indexer.ssmax", config.index_n_heads, layers_except(config.layers_without_indexer)),
            *deepseek_moe(config, Gating.SOFTMAX),
            Keys({"final_logit_softcapping": config.final_logit_softcapping}),
        )

    def ignored(self) -> Mapping[str, str]:
        return unused_indexers(self.config, self.layer_prefix)
