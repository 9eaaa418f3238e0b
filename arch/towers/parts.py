"""The parts that towers are composed from. Each works in a layer, or outside the layers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from math import prod

import numpy as np

from arch.base.component import Part
from arch.base.config import FLOAT32_MAX
from arch.base.output import Output, Role
from arch.base.scope import Scope
from arch.repack import Concat, Map, Repacker, Shape, reorder_heads


class Module(Part, ABC):
    @abstractmethod
    def tensors(self, scope: Scope) -> Iterable[Output]: ...

    def model_tensors(self, model: Scope) -> Iterable[Output]:
        return self.tensors(model)

    def layer_tensors(self, layer: Scope, index: int) -> Iterable[Output]:
        return self.tensors(layer)


def reordered(tensor: Repacker, shape: Shape, axes: Sequence[int]) -> Repacker:
    """A matrix whose rows were arrays of `shape`, with the axes of those put in another order."""
    columns = np.arange(prod(shape)).reshape(shape).transpose(axes).ravel().tolist()
    return tensor.reshape(prod(tensor.shape) // len(columns), len(columns)).take(1, columns)


def kernel(scope: Scope, name: str, *shape: int) -> Repacker:
    """A convolution's weight as torch has it. MLX stores the input's channels last."""
    outputs, inputs, *window = shape
    channels_last = (outputs, *window, inputs)
    if scope.stored_shape(name) != channels_last or channels_last == shape:
        return scope.source(name, *shape)
    axes = (len(window), *range(len(window)))
    return reordered(scope.source(name, *channels_last), channels_last[1:], axes).reshape(*shape)


@dataclass(frozen=True)
class Norm(Module):
    name: str
    width: int
    _: KW_ONLY
    bias: bool = False

    def tensors(self, scope: Scope) -> Iterator[Output]:
        yield scope.copy(f"{self.name}.weight", Role.NORM, self.width)
        if self.bias:
            yield scope.copy(f"{self.name}.bias", Role.BIAS, self.width)


@dataclass(frozen=True)
class Linear(Module):
    name: str
    inputs: int
    outputs: int
    _: KW_ONLY
    bias: bool = False
    head_order: Sequence[int] = ()  # of the rows within each head, where libmtmd's RoPE pairs them otherwise
    clamped: bool = False  # whether its input and its output have bounds

    def tensors(self, scope: Scope) -> Iterator[Output]:
        for output in scope.linear(self.name, Role.MLP, self.outputs, self.inputs, bias=self.bias):
            repacker = reorder_heads(output.repacker, self.head_order) if self.head_order else output.repacker
            yield Output(output.name, output.role, repacker)
        if not self.clamped:
            return
        for bound in ("input_min", "input_max", "output_min", "output_max"):
            # An open bound is infinite, which no file may hold.
            stored = scope.source(f"{self.name}.{bound}", 1)
            finite = Map(Map(stored, "minimum", FLOAT32_MAX), "maximum", -FLOAT32_MAX)
            yield scope.output(f"{self.name}.{bound}", Role.CONSTANT, finite)


@dataclass(frozen=True)
class Table(Module):
    """A tensor that libmtmd needs in F32, such as positions that it interpolates."""

    name: str
    shape: Shape

    def tensors(self, scope: Scope) -> Iterator[Output]:
        yield scope.copy(self.name, Role.CONSTANT, *self.shape)


@dataclass(frozen=True)
class Convolution(Module):
    """A square convolution. It stays F32, since ggml convolves in no quantised type."""

    name: str
    inputs: int
    outputs: int
    size: int
    _: KW_ONLY
    bias: bool = True

    def tensors(self, scope: Scope) -> Iterator[Output]:
        name = f"{self.name}.weight"
        weight = kernel(scope, name, self.outputs, self.inputs, self.size, self.size)
        yield scope.output(name, Role.CONSTANT, weight)
        if self.bias:
            yield scope.copy(f"{self.name}.bias", Role.BIAS, self.outputs)


@dataclass(frozen=True)
class TwoFramePatches(Module):
    """A convolution over two frames, which libmtmd takes as one for each."""

    width: int
    size: int

    def tensors(self, scope: Scope) -> Iterator[Output]:
        both = kernel(scope, "v.patch_embd.weight", self.width, 3, 2, self.size, self.size)
        for frame, name in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1")):
            one = both.slice(2, frame, frame + 1).reshape(self.width, 3, self.size, self.size)
            yield scope.output(name, Role.CONSTANT, one)
        yield scope.copy("v.patch_embd.bias", Role.BIAS, self.width)


@dataclass(frozen=True)
class Joined(Module):
    """Linear modules with biases, stacked into one."""

    name: str
    modules: Sequence[Linear]

    def tensors(self, scope: Scope) -> Iterator[Output]:
        weights, biases = zip(*(module.tensors(scope) for module in self.modules), strict=True)
        yield scope.output(f"{self.name}.weight", Role.MLP, Concat(tuple(each.repacker for each in weights)))
        yield scope.output(f"{self.name}.bias", Role.BIAS, Concat(tuple(each.repacker for each in biases)))


def gated_mlp(width: int, inner: int, *, prefix: str = "ffn_", bias: bool = False, clamped: bool = False) -> list[Part]:
    return [
        Linear(f"{prefix}gate", width, inner, bias=bias, clamped=clamped),
        Linear(f"{prefix}up", width, inner, bias=bias, clamped=clamped),
        Linear(f"{prefix}down", inner, width, bias=bias, clamped=clamped),
    ]


def plain_mlp(width: int, inner: int) -> list[Part]:
    return [Linear("ffn_up", width, inner, bias=True), Linear("ffn_down", inner, width, bias=True)]
