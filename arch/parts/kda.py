"""Kimi delta attention (KDA): GDN with a forget gate for each channel. In llama.cpp, see `build_kda_layer`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field

from arch.base.component import Part
from arch.base.config import FLOAT32_MAX, Heads, Section, Width, unsupported
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Scope
from arch.parts.gdn import HybridConfig, l2_norm_remarks
from arch.repack import Repacker

_QKV = "qkv"
LowerBound = Annotated[float, Field(gt=-FLOAT32_MAX, lt=FLOAT32_MAX)]


class DeltaAttentionSection(Section):
    """The publishers' form of the `linear_*` keys."""

    head_dim: Width | None = None
    num_heads: Heads | None = None
    short_conv_kernel_size: Width | None = None


class KdaConfig(HybridConfig):
    linear_head_dim: Width = 128
    linear_num_heads: Heads = 32
    linear_attn_config: DeltaAttentionSection = Field(default_factory=DeltaAttentionSection)


def forget_gate_names(name: str) -> tuple[str, str]:
    """The publisher's name and transformers'."""
    return f"self_attn.{name}", f"self_attn.forget_gate.{name}"


@dataclass(frozen=True)
class Kda(Part):
    config: KdaConfig

    # The GGUF name of the forget gate `f` or the output gate `g`, where it is one matrix and not two.
    full_rank_gates: ClassVar[Mapping[str, str]] = {}
    decay_sign: ClassVar[int] = -1

    replacements = {
        **{f"attn_{name}": f"self_attn.{name}_proj" for name in _QKV},
        **{f"ssm_conv1d_{name}": f"self_attn.{name}_conv1d" for name in _QKV},
        "ssm_conv1d": "self_attn.conv1d",
        "ssm_f_a": forget_gate_names("f_a_proj"),
        "ssm_f_b": forget_gate_names("f_b_proj"),
        "ssm_a": forget_gate_names("A_log"),
        "ssm_dt.bias": forget_gate_names("dt_bias"),
        "ssm_beta": "self_attn.b_proj",
        "ssm_g_a": "self_attn.g_a_proj",
        "ssm_g_b": "self_attn.g_b_proj",
        "ssm_norm": "self_attn.o_norm",
        "attn_output": "self_attn.o_proj",
    }

    def __post_init__(self) -> None:
        config, section = self.config, self.config.linear_attn_config
        if (heads := section.num_heads or config.linear_num_heads) != config.num_attention_heads:
            key = "linear_attn_config.num_heads" if section.num_heads else "linear_num_heads"
            raise unsupported(key, heads, "llama.cpp needs it to equal num_attention_heads")

    @property
    def _size(self) -> int:
        return self.config.linear_attn_config.head_dim or self.config.linear_head_dim

    @property
    def _kernel(self) -> int:
        return self.config.linear_attn_config.short_conv_kernel_size or self.config.linear_conv_kernel_dim

    def _kv_heads(self, layers: int) -> Metadata:
        """The runtime tells the linear layers by their lack of KV heads, so this part follows the other attention."""
        return {"attention.head_count_kv": [int(index not in self.config.linear_layers) for index in range(layers)]}

    def metadata(self) -> Metadata:
        sizes = {"ssm.conv_kernel": self._kernel, "kda.head_dim": self._size}
        return self._kv_heads(self.config.num_hidden_layers) | sizes

    def mtp_settings(self) -> Mapping[str, object]:
        return {"layer_types": self.config.layer_types_with_mtp()}

    def mtp_metadata(self) -> Metadata:
        return self._kv_heads(self.config.num_hidden_layers + 1)

    def remarks(self) -> Iterable[Remark]:
        return l2_norm_remarks(self.config)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index not in self.config.linear_layers:
            return
        hidden, heads = self.config.hidden_size, self.config.num_attention_heads
        width = heads * self._size
        for name in _QKV:
            role = Role.ATTENTION_VALUE if name == "v" else Role.ATTENTION
            yield layer.copy(f"attn_{name}.weight", role, width, hidden)
            yield layer.output(f"ssm_conv1d_{name}.weight", Role.CONSTANT, self._convolution(layer, name))
        for gate in ("f", "g"):
            if module := self.full_rank_gates.get(gate):
                yield layer.copy(f"{module}.weight", Role.ATTENTION, width, hidden)
            else:
                yield layer.copy(f"ssm_{gate}_a.weight", Role.ATTENTION, self._size, hidden)
                yield layer.copy(f"ssm_{gate}_b.weight", Role.ATTENTION, width, self._size)
        yield layer.output("ssm_a", Role.CONSTANT, self._log_decay(layer, heads).exp().scale(self.decay_sign))
        yield layer.copy("ssm_dt.bias", Role.BIAS, width)
        yield layer.copy("ssm_beta.weight", Role.ATTENTION, heads, hidden)
        yield layer.copy("ssm_norm.weight", Role.NORM, self._size)
        yield layer.copy("attn_output.weight", Role.ATTENTION_OUTPUT, hidden, width)

    def _log_decay(self, layer: Scope, heads: int) -> Repacker:
        return layer.source("ssm_a", 1, 1, heads, 1).reshape(heads, 1)

    def _convolution(self, layer: Scope, name: str) -> Repacker:
        width = self.config.num_attention_heads * self._size
        if not layer.has("ssm_conv1d.weight"):
            return layer.source(f"ssm_conv1d_{name}.weight", width, 1, self._kernel)
        start = _QKV.index(name) * width
        return layer.source("ssm_conv1d.weight", len(_QKV) * width, 1, self._kernel).slice(0, start, start + width)


@dataclass(frozen=True)
class BoundedKda(Kda):
    """KDA whose forget gate may be a sigmoid between a lower bound and zero."""

    lower_bound: float | None

    def metadata(self) -> Metadata:
        return super().metadata() | ({} if self.lower_bound is None else {"kda.gate_lower_bound": self.lower_bound})

    def _log_decay(self, layer: Scope, heads: int) -> Repacker:
        return layer.source("ssm_a", heads)
