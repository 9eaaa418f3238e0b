"""Limits on the outputs of gate and up: one for the whole model, or one for each layer."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator

from arch.base.component import Keys, Part
from arch.base.config import NonNegative, unsupported
from arch.base.output import Metadata

NO_CLAMP = 1e-6  # up to this limit, the runtime does not clamp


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
