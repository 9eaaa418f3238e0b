"""Gated MLPs (SwiGLU FFNs) that every token passes through: dense layers and shared experts, and their clamps.

In llama.cpp, see `build_ffn` and `swiglu_clamp_exp`.
"""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, ClassVar

from pydantic import AfterValidator

from arch.base.component import Keys, Part
from arch.base.config import NonNegative, unsupported
from arch.base.output import Metadata, Output, Role
from arch.base.scope import Scope
from arch.parts.layers import EVERY_LAYER
from arch.repack import Concat, Repacker, zeros

PROJECTIONS = ("gate", "up", "down")
NO_CLAMP = 1e-6  # up to this limit, the runtime does not clamp


def mlp_names(module: str, suffix: str = "") -> dict[str, str]:
    return {f"ffn_{projection}{suffix}": f"{module}.{projection}_proj" for projection in PROJECTIONS}


@dataclass(frozen=True)
class DenseMlp(Part):
    hidden: int
    width: int
    layers: Container[int] = EVERY_LAYER
    _: KW_ONLY
    bias: bool = False

    suffix: ClassVar[str] = ""
    adapted = scaled = ("ffn_gate", "ffn_up", "ffn_down")
    replacements = mlp_names("mlp")

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index in self.layers:
            yield from self._projection(layer, f"ffn_gate{self.suffix}", Role.MLP, self.width, self.hidden)
            yield from self._projection(layer, f"ffn_up{self.suffix}", Role.MLP, self.width, self.hidden)
            yield from self._projection(layer, f"ffn_down{self.suffix}", Role.MLP_DOWN, self.hidden, self.width)

    def _projection(self, layer: Scope, module: str, role: Role, rows: int, columns: int) -> list[Output]:
        return layer.linear(module, role, rows, columns, bias=self.bias)


class SharedExperts(DenseMlp):
    """All shared experts as one MLP; `width` is their total."""

    suffix = "_shexp"
    adapted = scaled = ("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp")
    replacements = mlp_names("mlp.shared_experts", suffix)


class SilentSharedExpert(SharedExperts):
    """A shared expert of zeros, for a model that has none where the runtime insists on one."""

    def _projection(self, layer: Scope, module: str, role: Role, rows: int, columns: int) -> list[Output]:
        return [layer.output(f"{module}.weight", role, zeros(rows, columns))]


@dataclass(frozen=True, kw_only=True)
class PaddedSharedExperts(SharedExperts):
    """For a runtime that knows only multiples of the routed experts' width. Zeros fill up the last expert."""

    routed_width: int

    @property
    def _count(self) -> int:
        return math.ceil(self.width / self.routed_width)

    def metadata(self) -> Metadata:
        return {"expert_shared_count": self._count}

    def _projection(self, layer: Scope, module: str, role: Role, rows: int, columns: int) -> list[Output]:
        weight: Repacker = layer.source(f"{module}.weight", rows, columns)
        missing = self._count * self.routed_width - self.width
        if missing and role is Role.MLP_DOWN:
            weight = Concat((weight, zeros(rows, missing)), axis=1)
        elif missing:
            weight = Concat((weight, zeros(missing, columns)))
        return [layer.output(f"{module}.weight", role, weight)]


def swiglu_clamp(limit: float) -> Part:
    """The same limit in every MLP and expert."""
    if not limit > NO_CLAMP:
        raise unsupported("swiglu_limit", limit, "llama.cpp takes that for no limit")
    return Keys({"swiglu_clamp_exp": limit, "swiglu_clamp_shexp": limit})


def _is_applied(limit: float) -> float:
    if 0 < limit <= NO_CLAMP:
        raise ValueError("llama.cpp takes that for no limit")
    return limit


# One for each layer. Zero or null is no limit, and so is a missing entry.
Limits = list[Annotated[NonNegative, AfterValidator(_is_applied)] | None]


@dataclass(frozen=True)
class LayerClamps(Part):
    """The runtime applies the limits of shared experts to dense MLPs too."""

    layer_count: int
    routed: Sequence[float | None] | None
    shared: Sequence[float | None] | None
    layers: Container[int]  # the others are not clamped

    def metadata(self) -> Metadata:
        keys = {"swiglu_clamp_exp": self._padded(self.routed), "swiglu_clamp_shexp": self._padded(self.shared)}
        return {key: limits for key, limits in keys.items() if any(limits)}

    def _padded(self, limits: Sequence[float | None] | None) -> list[float]:
        applied = {index: limit for index, limit in enumerate(limits or ()) if limit and index in self.layers}
        return [applied.get(index, 0.0) for index in range(self.layer_count)]


class UngatedMlp(DenseMlp):
    def _projection(self, layer: Scope, module: str, role: Role, rows: int, columns: int) -> list[Output]:
        return [] if module.startswith("ffn_gate") else super()._projection(layer, module, role, rows, columns)
