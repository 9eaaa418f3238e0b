"""State-space models (SSM): Mamba and Mamba-2, which keep a recurrent state in place of attention.

In llama.cpp, see `llm_build_mamba_base` and `ggml_ssm_scan`.
"""

import math
from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from arch.base.component import Part
from arch.base.config import DecoderConfig, Heads, Width, unsupported
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Replacements, Scope
from arch.repack import zeros

_NO_LIMIT = 1e30  # tools that cannot write Infinity put a huge number in its place


def _untagged(value: object) -> object:
    """transformers saves infinity as {"__float__": "Infinity"}."""
    return value.get("__float__", value) if isinstance(value, dict) else value


_Limit = Annotated[float, BeforeValidator(_untagged)]
StepLimits = tuple[_Limit, _Limit]
KernelSize = Annotated[Width, Field(ge=2)]  # llama.cpp cannot keep a state of no tokens


@dataclass(frozen=True)
class AttendingLayers(Part):
    """llama.cpp takes a layer without KV heads for one without attention. `key` is what has chosen the layers."""

    config: DecoderConfig
    attending: Collection[int]
    recurrent: Collection[int]
    key: str

    def __post_init__(self) -> None:
        if not (self.attending and self.recurrent):
            lacking = "a recurrent" if self.attending else "an attention"
            reason = f"llama.cpp needs {lacking} layer within num_hidden_layers ({self.config.num_hidden_layers})"
            raise unsupported(self.config.spellings(self.key), getattr(self.config, self.key), reason)

    def metadata(self) -> Metadata:
        heads, layers = self.config.kv_heads, range(self.config.num_hidden_layers)
        return {"attention.head_count_kv": [heads if index in self.attending else 0 for index in layers]}


def mamba_names(module: str) -> Replacements:
    names = {
        "ssm_in": "in_proj",
        "ssm_conv1d": "conv1d",
        "ssm_x": "x_proj",
        "ssm_dt": "dt_proj",
        "ssm_dt_norm": "dt_layernorm",
        "ssm_b_norm": "b_layernorm",
        "ssm_c_norm": "c_layernorm",
        "ssm_a": "A_log",
        "ssm_d": "D",
        "ssm_norm": "norm",
        "ssm_out": "out_proj",
    }
    steps_bias = (f"{module}.dt_bias", f"{module}.dt_proj.bias")
    return {name: f"{module}.{own}" for name, own in names.items()} | {"ssm_dt.bias": steps_bias}


class MambaConfig(DecoderConfig):
    mamba_d_state: Width = 16
    mamba_d_conv: KernelSize = 4
    mamba_expand: Width = 2
    mamba_conv_bias: bool = True

    @property
    def inner_size(self) -> int:
        return self.mamba_expand * self.hidden_size


class Mamba1Config(MambaConfig):
    mamba_dt_rank: Width | Literal["auto"] = "auto"


class Mamba2Config(MambaConfig):
    mamba_d_state: Width = 256
    mamba_n_heads: Heads = 128
    mamba_n_groups: Heads = 1
    time_step_limit: StepLimits = (0.0, math.inf)


@dataclass(frozen=True)
class _Mamba(Part):
    config: MambaConfig
    layers: Container[int]

    adapted = ("ssm_in", "ssm_x", "ssm_dt", "ssm_out")
    scaled = ("ssm_in", "ssm_out")
    replacements = mamba_names("mamba")

    def metadata(self) -> Metadata:
        return {
            "ssm.conv_kernel": self.config.mamba_d_conv,
            "ssm.inner_size": self.config.inner_size,
            "ssm.state_size": self.config.mamba_d_state,
        }

    def _around_the_scan(self, layer: Scope, projected: int, channels: int) -> Iterator[Output]:
        config = self.config
        yield layer.copy("ssm_in.weight", Role.ATTENTION, projected, config.hidden_size)
        yield layer.convolution("ssm_conv1d.weight", channels, config.mamba_d_conv)
        bias = layer.source("ssm_conv1d.bias", channels) if config.mamba_conv_bias else zeros(channels)
        yield layer.output("ssm_conv1d.bias", Role.BIAS, bias)  # llama.cpp adds one in any case
        yield layer.copy("ssm_out.weight", Role.ATTENTION_OUTPUT, config.hidden_size, config.inner_size)


class Mamba1(_Mamba):
    """As Jamba has it, with norms on the time step, B and C."""

    config: Mamba1Config

    @property
    def _rank(self) -> int:
        rank = self.config.mamba_dt_rank
        return math.ceil(self.config.hidden_size / 16) if rank == "auto" else rank

    def metadata(self) -> Metadata:
        return super().metadata() | {"ssm.time_step_rank": self._rank}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index not in self.layers:
            return
        inner, state = self.config.inner_size, self.config.mamba_d_state
        yield from self._around_the_scan(layer, 2 * inner, inner)
        yield layer.copy("ssm_x.weight", Role.ATTENTION, self._rank + 2 * state, inner)
        yield layer.copy("ssm_dt_norm.weight", Role.NORM, self._rank)
        yield layer.copy("ssm_b_norm.weight", Role.NORM, state)
        yield layer.copy("ssm_c_norm.weight", Role.NORM, state)
        yield from layer.linear("ssm_dt", Role.ATTENTION, inner, self._rank, bias=True)
        yield layer.output("ssm_a", Role.CONSTANT, layer.source("ssm_a", inner, state).exp().scale(-1))
        yield layer.copy("ssm_d", Role.CONSTANT, inner)


@dataclass(frozen=True)
class Mamba2(_Mamba):
    config: Mamba2Config

    def __post_init__(self) -> None:
        config = self.config
        heads, groups = config.mamba_n_heads, config.mamba_n_groups
        if config.inner_size % heads:
            raise unsupported(config.spellings("mamba_n_heads"), heads, f"it must divide {config.inner_size}")
        if heads % groups:
            raise unsupported(config.spellings("mamba_n_groups"), groups, f"it must divide Mamba's {heads} heads")

    def metadata(self) -> Metadata:
        heads, groups = self.config.mamba_n_heads, self.config.mamba_n_groups
        return super().metadata() | {"ssm.time_step_rank": heads, "ssm.group_count": groups}

    def remarks(self) -> Iterator[Remark]:
        low, high = self.config.time_step_limit
        if not (low <= 0 and high >= _NO_LIMIT):
            key = self.config.spellings("time_step_limit")
            yield Remark(f"{key} is {low:g} to {high:g}, but llama.cpp does not clamp Mamba's time steps")

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index not in self.layers:
            return
        inner, heads, groups = self.config.inner_size, self.config.mamba_n_heads, self.config.mamba_n_groups
        channels = inner + 2 * groups * self.config.mamba_d_state
        yield from self._around_the_scan(layer, inner + channels + heads, channels)
        yield layer.copy("ssm_dt.bias", Role.BIAS, heads)
        yield layer.output("ssm_a", Role.CONSTANT, layer.source("ssm_a", heads).exp().scale(-1).reshape(heads, 1))
        yield layer.output("ssm_d", Role.CONSTANT, layer.source("ssm_d", heads).reshape(heads, 1))
        norm = layer.source("ssm_norm.weight", inner)
        yield layer.output("ssm_norm.weight", Role.NORM, norm.reshape(groups, inner // groups))
