"""Repackers: how an output tensor is made from source tensors.

They are frozen data that know their shape without touching a weight. `convert` interprets them.
Shapes are in numpy order. `origins` traces elements back to their sources.

RoPE rotates either adjacent pairs of a head or its two halves, and the orders of rows here lead between the two.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Indices = NDArray[np.int64]
Floats = NDArray[np.float64]


class Repacker:
    """A tensor-valued expression."""

    if TYPE_CHECKING:

        @property
        def shape(self) -> Shape: ...

    @property
    def inputs(self) -> tuple[Repacker, ...]:
        return ()

    def walk(self) -> Iterator[Repacker]:
        """Yield this step and every step beneath it."""
        yield self
        for step in self.inputs:
            yield from step.walk()

    def sources(self) -> list[Source]:
        return [source for step in self.inputs for source in step.sources()]

    def reshape(self, *shape: int) -> Repacker:
        if prod(shape) != prod(self.shape):
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        return self if shape == self.shape else Reshape(self, shape)

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> Repacker:
        return Take(self, axis % len(self.shape), range(start, stop, step))

    def take(self, axis: int, indices: Sequence[int]) -> Repacker:
        return Take(self, axis % len(self.shape), tuple(indices))

    def transpose(self) -> Repacker:
        return Transpose(self)

    def scale(self, factor: float) -> Repacker:
        return self if factor == 1 else Map(self, "multiply", factor)

    def add(self, term: float) -> Repacker:
        return Map(self, "add", term)

    def exp(self) -> Repacker:
        return Map(self, "exp")

    def times(self, other: Repacker) -> Repacker:
        return Combine(self, other, "multiply")

    def plus(self, other: Repacker) -> Repacker:
        return Combine(self, other, "add")

    def take_blocks(self, axis: int, size: int, order: Sequence[int]) -> Repacker:
        """Take runs of `size` positions, such as the rows of whole heads."""
        return self.take(axis, [block * size + offset for block in order for offset in range(size)])


@dataclass(frozen=True)
class Source(Repacker):
    """A checkpoint tensor, with the shape that the config implies for it."""

    name: str
    expected_shape: Shape

    @property
    def shape(self) -> Shape:
        return self.expected_shape

    def sources(self) -> list[Source]:
        return [self]


@dataclass(frozen=True)
class Constant(Repacker):
    """A tensor in which every row is `row`."""

    row: tuple[float, ...]
    leading_shape: Shape = ()

    @property
    def shape(self) -> Shape:
        return (*self.leading_shape, len(self.row))


@dataclass(frozen=True)
class _Unary(Repacker):
    of: Repacker

    @property
    def inputs(self) -> tuple[Repacker, ...]:
        return (self.of,)


@dataclass(frozen=True)
class Reshape(_Unary):
    to: Shape

    @property
    def shape(self) -> Shape:
        return self.to


@dataclass(frozen=True)
class Take(_Unary):
    """The given positions along one axis; a slice is a `range` of them."""

    axis: int
    indices: range | tuple[int, ...]

    @property
    def shape(self) -> Shape:
        shape = self.of.shape
        return (*shape[: self.axis], len(self.indices), *shape[self.axis + 1 :])


@dataclass(frozen=True)
class Transpose(_Unary):
    """The last two axes swapped."""

    @property
    def shape(self) -> Shape:
        *leading, rows, columns = self.of.shape
        return (*leading, columns, rows)


@dataclass(frozen=True)
class Map(_Unary):
    """An elementwise function, computed in F32."""

    function: Literal["multiply", "add", "exp", "reciprocal", "sqrt", "minimum", "maximum", "logaddexp"]
    operand: float | None = None

    @property
    def shape(self) -> Shape:
        return self.of.shape


@dataclass(frozen=True)
class Combine(Repacker):
    """An elementwise function of two tensors of one shape, computed in F32."""

    left: Repacker
    right: Repacker
    function: Literal["multiply", "add"]

    @property
    def inputs(self) -> tuple[Repacker, ...]:
        return self.left, self.right

    @property
    def shape(self) -> Shape:
        return self.left.shape


@dataclass(frozen=True)
class Formula(Repacker):
    """A tiny tensor that a subclass computes from its whole operands, in F64. No element has a single origin."""

    operands: tuple[Repacker, ...]
    result_shape: Shape

    @property
    def inputs(self) -> tuple[Repacker, ...]:
        return self.operands

    @property
    def shape(self) -> Shape:
        return self.result_shape

    def compute(self, *values: Floats) -> Floats:
        raise NotImplementedError


@dataclass(frozen=True)
class Concat(Repacker):
    parts: tuple[Repacker, ...]
    axis: int = 0

    @property
    def inputs(self) -> tuple[Repacker, ...]:
        return self.parts

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """Where each part begins along the axis, followed by the total length."""
        starts = [0]
        for part in self.parts:
            starts.append(starts[-1] + part.shape[self.axis])
        return tuple(starts)

    @property
    def shape(self) -> Shape:
        shape = self.parts[0].shape
        return (*shape[: self.axis], self.starts[-1], *shape[self.axis + 1 :])


def stack(parts: Sequence[Repacker]) -> Repacker:
    """Join tensors of one shape along a new first axis."""
    return Concat(tuple(parts)).reshape(len(parts), *parts[0].shape)


def zeros(*shape: int) -> Repacker:
    return Constant((0.0,) * shape[-1], shape[:-1])


def moves_whole_rows(step: Repacker) -> bool:
    """Whether this one step leaves the contents of each row as they are."""
    if isinstance(step, Reshape):
        return step.shape[-1] == step.of.shape[-1]
    if isinstance(step, Take | Concat):
        return step.axis < len(step.shape) - 1
    return isinstance(step, Source)


def interleaved_order(size: int) -> list[int]:
    """The order that turns rotated halves (i, i + size/2) into adjacent pairs."""
    return [index for pair in range(size // 2) for index in (pair, pair + size // 2)]


def evens_then_odds(size: int) -> list[int]:
    """The order that turns adjacent pairs into two halves."""
    return [*range(0, size, 2), *range(1, size, 2)]


def reorder_heads(tensor: Repacker, order: Sequence[int]) -> Repacker:
    """A weight or bias with the rows of each head in this order."""
    rows, *columns = tensor.shape
    head_size = len(order)
    heads = tensor.reshape(rows // head_size, head_size, *columns)
    return heads.take(1, order).reshape(*tensor.shape)


def origins(step: Repacker, elements: Indices, places: Indices | None = None) -> Iterator[tuple[str, Indices, Indices]]:
    """For each source: its name, which of `elements` come from it, and their flat indices there.

    `elements` are flat indices of `step`. Constants come from nowhere.
    """
    places = np.arange(len(elements)) if places is None else places
    match step:
        case Source():
            yield step.name, places, elements
        case Reshape() | Map() | Combine():
            yield from origins(step.inputs[0], elements, places)
        case Transpose():
            *leading, row, column = np.unravel_index(elements, step.shape)
            yield from origins(step.of, np.ravel_multi_index((*leading, column, row), step.of.shape), places)
        case Take():
            outer, position, inner = _split(step, step.axis, elements)
            taken = np.asarray(step.indices)[position]
            yield from origins(step.of, _joined(step.of, step.axis, outer, taken, inner), places)
        case Concat():
            outer, position, inner = _split(step, step.axis, elements)
            owners = np.searchsorted(step.starts, position, side="right") - 1
            for owner in np.unique(owners).tolist():
                part, own = step.parts[owner], owners == owner
                within = position[own] - step.starts[owner]
                yield from origins(part, _joined(part, step.axis, outer[own], within, inner[own]), places[own])


def _split(step: Repacker, axis: int, elements: Indices) -> tuple[Indices, Indices, Indices]:
    """Flat indices as what lies before `axis`, on it, and after it."""
    rest, inner = np.divmod(elements, prod(step.shape[axis + 1 :]))
    outer, position = np.divmod(rest, step.shape[axis])
    return outer, position, inner


def _joined(step: Repacker, axis: int, outer: Indices, position: Indices, inner: Indices) -> Indices:
    return (outer * step.shape[axis] + position) * prod(step.shape[axis + 1 :]) + inner
