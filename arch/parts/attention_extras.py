"""Tensors that some models add to their attention, of whatever kind that is."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from arch.base.component import Part
from arch.base.output import Output, Role
from arch.base.scope import Scope
from arch.parts.layers import EVERY_LAYER
from arch.repack import Constant


@dataclass(frozen=True)
class Sinks(Part):
    """A logit for each head, which takes part in the softmax and brings no value."""

    heads: int
    layers: Container[int] = EVERY_LAYER

    replacements = {"attn_sinks.weight": "self_attn.sinks"}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index in self.layers:
            yield layer.copy("attn_sinks.weight", Role.BIAS, self.heads)


@dataclass(frozen=True)
class AttentionGate(Part):
    """A gate on the heads' outputs. `width` is the number of heads, or of all their elements."""

    hidden: int
    width: int
    layers: Container[int] = EVERY_LAYER
    _: KW_ONLY
    biases: int = 0  # how many it has

    adapted: ClassVar[Sequence[str]] = ("attn_gate",)
    replacements = {"attn_gate": ("self_attn.gate_proj", "self_attn.g_proj")}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index not in self.layers:
            return
        yield layer.copy("attn_gate.weight", Role.ATTENTION, self.width, self.hidden)
        if self.biases:
            yield layer.copy("attn_gate.bias", Role.BIAS, self.biases)


@dataclass(frozen=True)
class WeightlessQkNorms(Part):
    """Norms on each head's queries and keys, for a runtime that wants weights where the checkpoint has none."""

    head_size: int
    query_scale: float

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield layer.output("attn_q_norm.weight", Role.CONSTANT, Constant((self.query_scale,) * self.head_size))
        yield layer.output("attn_k_norm.weight", Role.CONSTANT, Constant((1.0,) * self.head_size))
