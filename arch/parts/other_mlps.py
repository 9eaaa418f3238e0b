"""MLPs that have no gate, or that hold gate and up in one matrix."""

from arch.base.output import Output, Role
from arch.base.scope import Scope
from arch.parts.mlp import DenseMlp, SharedExperts


class UngatedMlp(DenseMlp):
    def _projection(self, layer: Scope, module: str, role: Role, rows: int, columns: int) -> list[Output]:
        return [] if module.startswith("ffn_gate") else super()._projection(layer, module, role, rows, columns)


class UngatedSharedExperts(UngatedMlp, SharedExperts):
    pass


class FusedMlp(DenseMlp):
    """The replacement table names one matrix for both gate and up. The gate is its first half."""

    def _projection(self, layer: Scope, module: str, role: Role, rows: int, columns: int) -> list[Output]:
        if role is Role.MLP_DOWN:
            return super()._projection(layer, module, role, rows, columns)
        name = f"{module}.weight"
        start = 0 if module.startswith("ffn_gate") else rows
        fused = layer.source(name, 2 * rows, columns)
        return [layer.output(name, role, fused.slice(0, start, start + rows))]


class FusedSharedExperts(FusedMlp, SharedExperts):
    pass
