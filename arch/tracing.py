"""Where the elements of a repacker come from."""

from collections.abc import Iterator
from math import prod

import numpy as np
from numpy.typing import NDArray

from arch.repack import Combine, Concat, Map, Repacker, Reshape, Source, Take, Transpose

Indices = NDArray[np.int64]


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
