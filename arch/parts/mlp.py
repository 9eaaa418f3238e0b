"""Gated MLPs that every token passes through: dense layers and shared experts."""

from collections.abc import Container, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from arch.base.component import Part
from arch.base.output import Output, Role
from arch.base.scope import Scope
from arch.parts.layers import EVERY_LAYER
from arch.repack import zeros

PROJECTIONS = ("gate", "up", "down")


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


@dataclass(frozen=True)
class SharedExpertGate(Part):
    """The sigmoid gate that Qwen puts on its shared expert."""

    hidden: int

    adapted = ("ffn_gate_inp_shexp",)
    replacements = {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        name = "ffn_gate_inp_shexp.weight"
        yield layer.output(name, Role.ROUTER, layer.source(name, 1, self.hidden).reshape(self.hidden))
