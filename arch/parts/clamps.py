"""Limits on the outputs of gate and up, which differ from layer to layer."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator

from arch.component import Part
from arch.config import NonNegative
from arch.output import Metadata


def _is_applied(limit: float) -> float:
    if 0 < limit <= 1e-6:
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
