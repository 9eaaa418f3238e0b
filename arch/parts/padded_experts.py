"""Shared experts of a width of their own, where the runtime knows only multiples of the routed experts' width."""

import math
from dataclasses import dataclass

from arch.base.output import Metadata, Output, Role
from arch.base.scope import Scope
from arch.parts.mlp import SharedExperts
from arch.repack import Concat, Repacker, zeros


@dataclass(frozen=True, kw_only=True)
class PaddedSharedExperts(SharedExperts):
    """Units of zeros, which add nothing, fill up the last expert."""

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
