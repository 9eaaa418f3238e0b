"""A codebook's shape, and the table that names the few points worth trying for any weights.

A point gives each of its weights a code, and a code stands for a level. Rounding the weights one by one gives a cell,
which is seldom a point. The table lists the points nearest to each cell.
"""

from typing import NamedTuple

import numpy as np

from convert.arrays import Array
from convert.kernels.blocks.record import NUMBER_BIT

NO_SIGNS = 0  # the levels have their own
FREE_SIGNS = 1  # the levels are magnitudes, and each weight has a sign
EVEN_SIGNS = 2  # likewise, but an even number of each eight weights is negative


class Codebook(NamedTuple):
    """A weight is its level times its group's scale, which is an odd multiple of its block's F16 unit."""

    dimensions: int  # weights in a point
    group: int  # weights that share a scale
    multiples: int  # how many odd ones there are
    signs: int
    highest_code: int
    lowest_level: float
    step: float  # from one level to the next
    longer_last_step: float = 0.0  # by this much
    shift: float = 0.0  # all levels move up or down by this
    shift_span: int = 0  # weights that move the same way


def nearest_points(codes: Array, count: int) -> Array:
    """For each cell, the `count` nearest of the points whose `codes` are given, the nearest first.

    A point is one word: its codes in the lowest 16 bits, and then its number.
    """
    points, dimensions = codes.shape
    every_code = np.arange(codes.max() + 1)
    distances = np.square(codes.T[:, None] - every_code[:, None]).astype(np.int32)  # [dimension, code, point]
    # The number in the lowest digits settles ties, so that every CPU makes the same table.
    first_half = _sums(distances[: dimensions // 2]) * points + np.arange(points, dtype=np.int32)
    second_half = _sums(distances[dimensions // 2 :]) * points
    nearest = [np.sort(np.partition(each + second_half, count)[:, :count]) % points for each in first_half]
    words = (codes << 16 // dimensions * np.arange(dimensions)).sum(axis=1) | np.arange(points) << NUMBER_BIT
    table: Array = words.astype(np.int32)[np.concatenate(nearest)]
    return table


def _sums(distances: Array) -> Array:
    """For every choice of one code in each dimension. The first dimension changes most slowly."""
    total: Array = distances[0]
    for each in distances[1:]:
        total = (total[:, None] + each).reshape(-1, total.shape[-1])
    return total
