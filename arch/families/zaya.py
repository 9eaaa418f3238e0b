"""ZAYA1: compressed convolutional attention (CCA), and one expert for each token, chosen by a small MLP."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, model_validator

from arch.base.component import Part
from arch.base.config import (
    DecoderConfig,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    RopeSection,
    VocabularySize,
    Width,
    missing,
    unsupported,
)
from arch.base.family import Family
from arch.base.memory import F32, Memory
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.families import listed
from arch.parts.decoder import Decoder
from arch.parts.layers import layers_of
from arch.parts.moe import FusedExperts, expert_names
from arch.parts.rope import PartialRope
from arch.parts.rope_keys import outer_remarks
from arch.parts.swa import LostSwa, SwaConfig
from arch.repack import Concat, Constant, Repacker, zeros

_FULL = "hybrid"
_SLIDING = "hybrid_sliding"
_KERNEL = 2  # the tokens that each of CCA's convolutions spans
_KV_HEADS = 2
_SKIP_BIAS = -1.0  # of the router's last choice, which is to skip the experts


class _Sections(RopeSection):
    hybrid: RopeSection | None = None
    hybrid_sliding: RopeSection | None = None


def _default_sections() -> _Sections:
    full, sliding = (RopeSection(rope_theta=theta, partial_rotary_factor=0.5) for theta in (5e6, 1e4))
    return _Sections(hybrid=full, hybrid_sliding=sliding)


class CcaConfig(DecoderConfig):
    cca_time0: Width = 2
    cca_time1: Width = 2


class ZayaConfig(SwaConfig, CcaConfig):
    sliding_window: Positions | None = None
    layer_types: list[Literal["hybrid", "hybrid_sliding"]] | None = None
    rope_parameters: _Sections = Field(default_factory=_default_sections)

    vocab_size: VocabularySize = 262272
    hidden_size: Width = 2048
    num_hidden_layers: Layers = 40
    num_attention_heads: Heads = 8
    num_key_value_heads: Heads = 2
    head_dim: Width = 128
    max_position_embeddings: Positions = 131072
    rms_norm_eps: NonNegative = 1e-5
    tie_word_embeddings: bool = True
    lm_head_bias: bool = False
    moe_intermediate_size: Width = 2048
    num_experts: Experts = 16
    num_experts_per_tok: Experts = 1
    router_hidden_size: Width = 256

    @property
    def kinds(self) -> Sequence[str]:
        """The kind of each layer."""
        return self.per_layer("layer_types", self.layer_types or [_FULL] * self.num_hidden_layers)

    @property
    def sliding_layers(self) -> Sequence[int]:
        return layers_of(_SLIDING, self.kinds)

    @model_validator(mode="before")
    @classmethod
    def _refuse_legacy(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        if "zaya_mlp_expansion" in values and "router_hidden_size" not in values:
            reason = "it belongs to ZAYA's legacy layout; use a checkpoint that transformers loads"
            raise unsupported("zaya_mlp_expansion", values["zaya_mlp_expansion"], reason)
        return values


class SingleRope(PartialRope):
    """The config has a section for each kind of layer, but llama.cpp has one RoPE for all."""

    config: ZayaConfig

    def __init__(self, config: ZayaConfig) -> None:
        if config.rope_scaling and config.rope_scaling.model_fields_set:
            raise unsupported("rope_scaling", config.rope_scaling.kind, "it belongs in rope_parameters.hybrid")
        kind, *others = dict.fromkeys(config.kinds)
        key, section = f"rope_parameters.{kind}", getattr(config.rope_parameters, kind)
        if not (section and section.rope_theta):
            raise missing(f"{key}.rope_theta")
        if not section.partial_rotary_factor and config.rotary_fraction != 1:
            raise unsupported("partial_rotary_factor", config.rotary_fraction, f"it belongs in {key}")
        if any(getattr(config.rope_parameters, other) != section for other in others):
            reason = "llama.cpp has no sliding layers here, and these have rope_parameters of their own"
            raise unsupported("layer_types", config.layer_types, reason)
        super().__init__(config, section=(key, section))
        # transformers reads this from the section alone.
        self.original_length = section.original_max_position_embeddings or config.max_position_embeddings

    def key_remarks(self) -> Iterator[Remark]:
        yield from super().key_remarks()
        yield from outer_remarks("rope_parameters", self.config.rope_parameters, (_FULL, _SLIDING))


@dataclass(frozen=True)
class Cca(Part):
    """Compressed convolutional attention (CCA), which llama.cpp runs with `build_cca_block`.

    Queries and keys pass through two convolutions, and one value head lags a token behind.
    """

    config: CcaConfig

    adapted = ("attn_q", "attn_k", "attn_output")  # attn_v joins two modules, which cannot have factors of their own
    replacements = {
        "attn_q": "self_attn.qkv_proj.q_proj",
        "attn_k": "self_attn.qkv_proj.k_proj",
        "attn_v": "self_attn.qkv_proj.v_proj_current",
        "attn_v_delayed": "self_attn.qkv_proj.v_proj_delayed",
        "attn_output": "self_attn.o_proj",
        "ssm_conv1d": "self_attn.qkv_proj.conv_qk_depthwise",
        "cca_conv_grp": "self_attn.qkv_proj.conv_qk_grouped",
        "cca_temp.weight": "self_attn.qk_norm.temp",
    }

    def __post_init__(self) -> None:
        config = self.config
        if config.kv_heads != _KV_HEADS:
            raise unsupported("num_key_value_heads", config.kv_heads, f"llama.cpp runs only with {_KV_HEADS}")
        if config.num_attention_heads % _KV_HEADS:
            raise unsupported("num_attention_heads", config.num_attention_heads, "num_key_value_heads must divide it")
        for key in ("cca_time0", "cca_time1"):
            if getattr(config, key) > _KERNEL:
                raise unsupported(key, getattr(config, key), f"llama.cpp's kernels span {_KERNEL} tokens")

    def metadata(self) -> Metadata:
        return {
            "attention.head_count": self.config.num_attention_heads,
            "attention.head_count_kv": _KV_HEADS,
            "attention.key_length": self.config.head_size,
            "attention.value_length": self.config.head_size,
            "ssm.conv_kernel": _KERNEL,
        }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        hidden, heads, size = self.config.hidden_size, self.config.num_attention_heads, self.config.head_size
        yield layer.copy("attn_q.weight", Role.ATTENTION, heads * size, hidden)
        yield layer.copy("attn_k.weight", Role.ATTENTION, _KV_HEADS * size, hidden)
        values = tuple(layer.source(f"{module}.weight", size, hidden) for module in ("attn_v", "attn_v_delayed"))
        yield layer.output("attn_v.weight", Role.ATTENTION_VALUE, Concat(values))
        yield layer.copy("attn_output.weight", Role.ATTENTION_OUTPUT, hidden, heads * size)
        yield layer.copy("cca_temp.weight", Role.CONSTANT, _KV_HEADS)
        yield from self._convolutions(layer, heads + _KV_HEADS, size)

    def _convolutions(self, layer: Scope, groups: int, size: int) -> Iterator[Output]:
        config = self.config
        channels = groups * size
        depthwise = _taps(layer.source("ssm_conv1d.weight", channels, 1, config.cca_time0))
        yield layer.output("ssm_conv1d.weight", Role.CONSTANT, depthwise)
        yield layer.copy("ssm_conv1d.bias", Role.BIAS, channels)
        grouped = _taps(layer.source("cca_conv_grp.weight", channels, size, config.cca_time1)).transpose()
        yield layer.output("cca_conv_grp.weight", Role.CONSTANT, grouped.reshape(_KERNEL, groups, size, size))
        yield layer.copy("cca_conv_grp.bias", Role.BIAS, channels)


def _taps(kernel: Repacker) -> Repacker:
    """A row of taps for each pair of channels. A kernel that is too short gives no weight to earlier tokens."""
    outputs, inputs, length = kernel.shape
    rows = kernel.reshape(outputs * inputs, length)
    return rows if length == _KERNEL else Concat((zeros(outputs * inputs, _KERNEL - length), rows), axis=1)


@dataclass(frozen=True, kw_only=True)
class MlpRoutedExperts(FusedExperts):
    """The router is a small MLP, which also sees the state of the router in the layer before.

    It has one choice more than there are experts, which is to skip them.
    """

    router_width: int

    adapted = (*FusedExperts.adapted, "ffn_router_fc1", "ffn_router_fc2", "ffn_router_out")
    scaled = ()
    replacements = {
        **expert_names("mlp"),
        "ffn_gate_inp": "mlp.gate.down_proj",
        "ffn_router_eda.weight": "mlp.gate.router_states_scale",
        "ffn_router_norm": "mlp.gate.router_mlp.norm",
        "ffn_router_fc1": "mlp.gate.router_mlp.fc1",
        "ffn_router_fc2": "mlp.gate.router_mlp.fc2",
        "ffn_router_out": "mlp.gate.router_mlp.out_proj",
        "exp_probs_b.bias": "mlp.gate.balancing_biases",
    }

    def metadata(self) -> Metadata:
        return super().metadata() | {"router_hidden_size": self.router_width}

    def remarks(self) -> Iterator[Remark]:
        yield Remark(
            f"the last of each layer's balancing_biases is written as {_SKIP_BIAS:g}, since transformers sets it to "
            "that as it loads",
            is_warning=False,
        )

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield from self._router(layer, index)
        yield from self._gate_and_up(layer)
        yield layer.output("ffn_down_exps.weight", Role.EXPERT_DOWN, self._projection(layer, "down"))

    def _router(self, layer: Scope, index: int) -> Iterator[Output]:
        width = self.router_width
        yield from layer.linear("ffn_gate_inp", Role.ROUTER, width, self.hidden, bias=True)
        if index > 0:
            yield layer.copy("ffn_router_eda.weight", Role.CONSTANT, width)
        yield layer.copy("ffn_router_norm.weight", Role.NORM, width)
        yield from layer.linear("ffn_router_fc1", Role.ROUTER, width, width, bias=True)
        yield from layer.linear("ffn_router_fc2", Role.ROUTER, width, width, bias=True)
        yield layer.copy("ffn_router_out.weight", Role.ROUTER, self.count + 1, width)
        of_experts = layer.source("exp_probs_b.bias", self.count + 1).slice(0, 0, self.count)
        yield layer.output("exp_probs_b.bias", Role.BIAS, Concat((of_experts, Constant((_SKIP_BIAS,)))))


@dataclass(frozen=True)
class AffineResiduals(Part):
    """The embedding, the stream and each output get a bias and then a scale. llama.cpp adds one bias, at the end."""

    hidden: int

    replacements = {
        "res_scale_in.weight": "model.input_hidden_states_scale",
        "res_scale_in.bias": "model.input_hidden_states_bias",
        **{
            f"{sublayer}_{name}.{parameter}": f"post_{module}_residual_scale.{term}_{suffix}"
            for sublayer, module in (("attn", "attention"), ("ffn", "mlp"))
            for name, term in (("res_scale_hs", "hidden_states"), ("resid_scale", "residual"))
            for parameter, suffix in (("weight", "scale"), ("bias", "bias"))
        },
    }

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        yield model.copy("res_scale_in.weight", Role.CONSTANT, self.hidden)
        yield model.copy("res_scale_in.bias", Role.BIAS, self.hidden)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        for sublayer in ("attn", "ffn"):
            output, stream = f"{sublayer}_res_scale_hs", f"{sublayer}_resid_scale"
            yield layer.copy(f"{output}.weight", Role.CONSTANT, self.hidden)
            yield layer.copy(f"{stream}.weight", Role.CONSTANT, self.hidden)
            bias = self._scaled_bias(layer, output).plus(self._scaled_bias(layer, stream))
            yield layer.output(f"{stream}.bias", Role.BIAS, bias)

    def _scaled_bias(self, layer: Scope, module: str) -> Repacker:
        return layer.source(f"{module}.bias", self.hidden).times(layer.source(f"{module}.weight", self.hidden))


class ZayaMemory(Memory):
    def state(self, layer: int) -> int:
        """Each layer keeps the history of CCA's two convolutions, and half of the last token's values."""
        channels = (self.heads(layer) + self.kv_heads(layer)) * self.head_length("key", layer)
        values = self.kv_heads(layer) * self.head_length("value", layer)
        return F32 * (2 * max(0, self.number("ssm.conv_kernel") - 1) * channels + values // 2)


@listed
class Zaya(Family[ZayaConfig]):
    runtime = Runtime(
        memory=ZayaMemory,
        in_b9222=False,
        in_ollama="absent",
        adapters="with_head",
        needed_keys=("ssm.conv_kernel", "router_hidden_size", "expert_feed_forward_length"),
        unread_keys=("feed_forward_length",),
        varying_tensors=("ffn_router_eda",),
    )
    config_type = ZayaConfig
    required_settings = {"attention_bias": False, "lm_head_bias": False, "num_experts_per_tok": 1}
    unread_settings = dict.fromkeys(("zaya_use_eda", "zaya_use_mod", "scale_residual_merge"), True)

    def parts(self) -> Sequence[Part]:
        config = self.config
        hidden = config.hidden_size
        width = config.moe_intermediate_size
        return (
            Decoder(config.model_copy(update={"intermediate_size": width})),
            AffineResiduals(hidden),
            SingleRope(config),
            LostSwa(config),
            Cca(config),
            MlpRoutedExperts(hidden, width, config.num_experts, used=1, router_width=config.router_hidden_size),
        )

    def ignored(self) -> Mapping[str, str]:
        return {r"diffusion_(output_layer|markov_head)\..*": "the draft head for diffusion"}
