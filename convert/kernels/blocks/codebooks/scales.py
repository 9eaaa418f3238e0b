"""The scale that suits one group: first any, and then one that its block can store."""

from typing import Any

import numpy as np

from convert.arrays import Array
from convert.kernels.bits import inline
from convert.kernels.blocks.codebooks.codebook import Codebook
from convert.kernels.blocks.codebooks.points import Workspace, choose_points, relative_error
from convert.kernels.blocks.tile import LANES, nearest, row
from convert.kernels.simd import full, less, magnitude, maximum, minimum, multiply_add, square_root, where

_CANDIDATES = 8  # for each point. More gain less than trying further scales does


@inline
def free_scale(work: Workspace, book: Codebook, first: int, trials: Array) -> Any:
    """Each trial starts from a share of the group's root mean square plus a share of its peak, and is then fitted."""
    weight = energy = peak = full(LANES, 0)
    for number in range(first, first + book.group):
        value = row(work.values, number)
        weight = weight + row(work.weights, number)
        energy = multiply_add(row(work.weights, number) * value, value, energy)
        peak = maximum(peak, magnitude(value))
    typical = square_root(energy / weight)
    best = least = full(LANES, 0)
    for number in range(len(trials)):
        start = typical * trials[number, 0] + peak * trials[number, 1]
        sums = choose_points(work, book, first, start, _CANDIDATES, work.tried)
        scale = maximum(sums.products / sums.squares, 0)
        error = relative_error(sums, scale)
        best = where(less(error, least), scale, best)
        least = minimum(error, least)
    return best


@inline
def best_multiple(work: Workspace, book: Codebook, first: int, scale: Any, unit: Any, count: int) -> Any:
    """Among the `count` odd multiples of `unit` that lie around `scale`."""
    start = nearest((scale / unit - count) * 0.5, full(LANES, 0), full(LANES, book.multiples - count))
    best, least = full(LANES, 1), full(LANES, np.inf)
    for step in range(count):
        multiple = (start + step) * 2 + 1
        sums = choose_points(work, book, first, multiple * unit, _CANDIDATES, work.tried)
        error = relative_error(sums, multiple * unit)
        best = where(less(error, least), multiple, best)
        least = minimum(error, least)
    return best
