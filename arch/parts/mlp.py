"""Gated MLPs that every token passes through: dense layers and shared experts."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import ClassVar

from arch.config import MAX_LAYERS
from arch.family import Part
from arch.output import Output, Role
from arch.repack import zeros
from arch.scope import Scope

EVERY_LAYER = range(MAX_LAYERS)


@dataclass(frozen=True)
class DenseMlp(Part):
    hidden: int
    width: int
    layers: Container[int] = EVERY_LAYER
    bias: bool = False

    suffix: ClassVar[str] = ""
    replacements = {
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    }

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
    replacements = {
        "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
        "ffn_up_shexp": "mlp.shared_experts.up_proj",
        "ffn_down_shexp": "mlp.shared_experts.down_proj",
    }


class SilentSharedExpert(SharedExperts):
    """A shared expert of zeros, for a model that has none where the runtime insists on one."""

    def _projection(self, layer: Scope, module: str, role: Role, rows: int, columns: int) -> list[Output]:
        return [layer.output(f"{module}.weight", role, zeros(rows, columns))]
