"""Gemma 4: sliding and full layers differ in head size and RoPE, and late layers may reuse earlier keys.

Its MoE runs routed experts beside the dense MLP of each layer.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pydantic import ConfigDict, Field

from arch.base.component import Part
from arch.base.config import (
    Count,
    Experts,
    Heads,
    Layers,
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
from arch.base.scope import Scope
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder, Norms
from arch.parts.layers import all_but_every, layers_from
from arch.parts.mlp import DenseMlp
from arch.parts.moe import FusedExperts, expert_names
from arch.parts.rope import Rope
from arch.parts.rope_by_kind import FULL, SLIDING, RopeByKind
from arch.parts.swa import MixedSwaConfig

_NO_ROTATION = 1e30  # in rope_freqs, a divisor that makes a frequency zero


class _LayerOverrides(Section):
    model_config = ConfigDict(extra="forbid")

    head_dim: Width | None = None
    num_key_value_heads: Heads | None = None


def _published_ropes() -> RopeSection:
    full = RopeSection(rope_type="proportional", partial_rotary_factor=0.25, rope_theta=1e6)
    return RopeSection(sliding_attention=RopeSection(rope_theta=1e4), full_attention=full)


class Gemma4Config(MixedSwaConfig):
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

    vocab_size: VocabularySize = 262144
    hidden_size: Width = 2304
    intermediate_size: Width = 9216
    num_hidden_layers: Layers = 30
    hidden_act: str = aliased("gelu_pytorch_tanh", "hidden_activation")
    max_position_embeddings: Positions = 131072
    tie_word_embeddings: bool = True
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Literal["all", "vision"] | None = None
    use_double_wide_mlp: bool = False  # in the layers that share keys
    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: Count = 262144
    enable_moe_block: bool = False
    num_experts: Experts | None = None
    top_k_experts: Experts | None = None
    moe_intermediate_size: Width | None = None

    @cached_property
    def sliding_layers(self) -> Sequence[int]:
        """transformers gives the last layer full attention, whatever the config says."""
        return [index for index in super().sliding_layers if index < self.num_hidden_layers - 1]

    def sliding_by_default(self) -> Sequence[int]:
        return all_but_every(6, self.num_hidden_layers)

    @property
    def layers_with_keys(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def of_layer(self, index: int) -> "Gemma4Config":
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
        sizes = sorted({self.of_layer(index).head_dim for index in layers}) or [self.head_dim]
        if len(sizes) > 1 or sizes[0] % 2:
            reason = "llama.cpp needs one even head size for each kind of layer"
            raise unsupported("head_dim / global_head_dim / per_layer_config", sizes, reason)
        return sizes[0]


@dataclass(frozen=True)
class GemmaAttention(Part):
    config: Gemma4Config

    adapted = scaled = GroupedAttention.adapted
    replacements = GroupedAttention.replacements

    def __post_init__(self) -> None:
        config = self.config
        own = config.layers_with_keys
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


class ProportionalRope(Rope):
    """p-RoPE: only the fastest frequencies turn. The tensor rope_freqs stops the others, and does any scaling."""

    factor = 1.0

    def _dimensions(self, available: int) -> int:
        return available

    def frequency_divisors(self) -> tuple[float, ...]:
        fraction, pairs = self.rotary_fraction, self.dimensions // 2
        if self.kind == "default":
            return (1.0,) * pairs
        if fraction > 1 or (fraction < 1 and self.kind == "linear"):
            key = "rope_parameters.full_attention.partial_rotary_factor"
            raise unsupported(key, fraction, "only proportional RoPE rotates a part of each head")
        rotated = int(fraction * pairs)
        return (self.section.factor or 1.0,) * rotated + (_NO_ROTATION,) * (pairs - rotated)

    def scaling_remarks(self) -> Iterator[Remark]:
        if self.section.scales_nothing:
            yield Remark(f"{self.key}.factor is 1, so its scaling changes nothing", is_warning=False)
        if self.section.kind == "default" and self.section.partial_rotary_factor not in (None, 1):
            yield Remark(f"{self.key}.partial_rotary_factor has no effect on the default type", is_warning=False)


class GemmaRope(RopeByKind):
    """The runtime divides the frequencies of the full layers by a tensor, and leaves those of the others alone."""

    config: Gemma4Config
    section_names = (SLIDING, FULL)
    outer_keys = ("rope_theta",)

    def _rope(self, kind: str) -> Rope:
        key, section = f"{self.key}.{kind}", getattr(self.sections, kind)
        if section is None or section.rope_theta is None:
            raise missing(f"{key}.rope_theta")
        scalings = ("default",) if kind == SLIDING else ("default", "linear", "proportional")
        is_whole = (section.partial_rotary_factor or self.config.rotary_fraction) == 1
        if section.kind not in scalings and not (section.scales_nothing and is_whole):
            raise unsupported(f"{key}.rope_type", section.kind, f"llama.cpp runs {', '.join(scalings)} here")
        size = self.config.head_size_of(sliding=kind == SLIDING)
        return ProportionalRope(self.config, size, scalings, (key, section))

    def metadata(self) -> Metadata:
        self.primary.frequency_divisors()  # refuses before any weight is fetched
        return {"rope.freq_base": self.primary.theta, "rope.freq_base_swa": self.ropes[SLIDING].theta}


class ScaledExperts(FusedExperts):
    """The router scales its input by channel, and each expert's output."""

    scaled = ()  # those names hold the scales below
    replacements = {
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        **expert_names(""),
    }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield from super().layer_tensors(layer, index)
        yield layer.copy("ffn_gate_inp.scale", Role.CONSTANT, self.hidden)
        yield layer.copy("ffn_down_exps.scale", Role.CONSTANT, self.count)


@dataclass(frozen=True)
class PerLayerEmbedding(Part):
    """Per-layer embeddings (PLE): a small embedding of the token for each layer (`build_inp_per_layer`)."""

    config: Gemma4Config

    adapted = ("inp_gate", "proj")
    replacements = {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    }

    def __post_init__(self) -> None:
        if (rows := self.config.vocab_size_per_layer_input) < self.config.vocab_size:
            raise unsupported("vocab_size_per_layer_input", rows, "llama.cpp needs a row for every token")

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        config = self.config
        name = "per_layer_token_embd.weight"
        width = config.num_hidden_layers * config.hidden_size_per_layer_input
        table = model.source(name, config.vocab_size_per_layer_input, width)
        yield model.output(name, Role.EMBEDDING, table.slice(0, 0, config.vocab_size))
        yield model.copy("per_layer_model_proj.weight", Role.MLP, width, config.hidden_size)
        yield model.copy("per_layer_proj_norm.weight", Role.NORM, config.hidden_size_per_layer_input)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        hidden, width = self.config.hidden_size, self.config.hidden_size_per_layer_input
        yield layer.copy("inp_gate.weight", Role.MLP, width, hidden)
        yield layer.copy("proj.weight", Role.MLP, hidden, width)
        yield layer.copy("post_norm.weight", Role.NORM, hidden)


class LayerScale(Part):
    replacements = {"layer_output_scale.weight": "layer_scalar"}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield layer.copy("layer_output_scale.weight", Role.CONSTANT, 1)


@listed
class Gemma4(Family[Gemma4Config]):
    runtime = Runtime(
        in_b9222=True,
        adapters="with_head",
        values_from_keys=True,
        own_scales=("ffn_gate_inp.scale", "ffn_down_exps.scale"),
        has_f16_activation=True,
    )
    config_type = Gemma4Config
    required_settings = {"attention_bias": False}

    replacements = {
        # By its whole name, or the decoder's entry would stand in for a missing tensor.
        "ffn_norm.weight": "pre_feedforward_layernorm.weight",
        "post_ffw_norm": "post_feedforward_layernorm",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        hidden = config.hidden_size
        if config.use_bidirectional_attention == "all":
            raise unsupported("use_bidirectional_attention", "all", "llama.cpp's gemma4 is causal over text")
        return (
            Decoder(config, activations=("gelu_pytorch_tanh", "gelu_new")),
            Norms(hidden, ("post_attention_norm", "post_ffw_norm")),
            LayerScale(),
            GemmaRope(config, (SLIDING, FULL)),
            GemmaAttention(config),
            DenseMlp(hidden, config.intermediate_size, range(config.layers_with_keys)),
            DenseMlp(hidden, self._kv_shared_width, layers_from(config.layers_with_keys)),
            *self.optional_parts(),
        )

    def optional_parts(self) -> Sequence[Part]:
        parts: list[Part] = []
        if self.config.enable_moe_block:
            parts += self._moe()
        if self.config.hidden_size_per_layer_input:
            parts.append(PerLayerEmbedding(self.config))
        return parts

    @property
    def _kv_shared_width(self) -> int:
        """The MLP's width in the layers that reuse earlier keys and values."""
        return self.config.intermediate_size * (2 if self.config.use_double_wide_mlp else 1)

    def _moe(self) -> Sequence[Part]:
        config = self.config
        width, count, used = config.moe_intermediate_size, config.num_experts, config.top_k_experts
        if not (width and count and used and used <= count):
            reason = "it needs moe_intermediate_size, num_experts, and a top_k_experts no larger than that"
            raise unsupported("enable_moe_block", True, reason)
        return (
            ScaledExperts(config.hidden_size, width, count, used),
            Norms(config.hidden_size, ("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2")),
        )

    def metadata(self) -> Metadata:
        config = self.config
        widths = [config.intermediate_size] * config.layers_with_keys
        widths += [self._kv_shared_width] * config.num_kv_shared_layers
        return {
            "feed_forward_length": widths if len(set(widths)) > 1 else widths[0],
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
            "final_logit_softcapping": config.final_logit_softcapping or 0.0,  # left out, the runtime would take 30
        }

    def ignored(self) -> Mapping[str, str]:
        sharing = "|".join(map(str, range(self.config.layers_with_keys, self.config.num_hidden_layers)))
        return {rf"model\.layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\..*": "keys of layers that share another's"}


class Gemma4UnifiedConfig(Gemma4Config):
    max_position_embeddings: Positions = 262144
    sliding_window: Positions = 1024
    use_bidirectional_attention: Literal["all", "vision"] | None = "vision"
    hidden_size_per_layer_input: Count = 0


@listed
class Gemma4Unified(Gemma4):
    """Gemma 4 12B, whose class has neither experts nor an embedding for each layer."""

    config_type = Gemma4UnifiedConfig
    unread_settings = {"enable_moe_block": False, "hidden_size_per_layer_input": 0}

    def optional_parts(self) -> Sequence[Part]:
        return ()

    def metadata(self) -> Metadata:
        return super().metadata() | {"embedding_length_per_layer_input": 0}
