"""The tile: 16 blocks of 256 weights, turned so that each block lies in one SIMD lane.

Every step of a search then works on 16 blocks at once, and none has to look across lanes. Row r of a tile holds
weight r of each block. A group is a run of rows that shares a scale and an offset.
"""

from typing import Any

import numpy as np

from convert.kernels.bits import inline
from convert.kernels.simd import Pointer, full, load, magnitude, maximum, minimum, store, transpose_8x8, view

LANES = 16  # two AVX2 registers, which keeps the units busy while a sum waits for its last addition
BLOCK = 256
TILE = LANES * BLOCK
LARGEST_HALF = 65504.0
SMALLEST_HALF = 2.0**-24

# The sum of this and a small number has no bits left for a fraction, and its bits order as integers do.
_ROUNDER = 1.5 * 2**23


@inline
def row(array: Pointer, number: int) -> Any:
    return load(array, number * LANES, LANES)


@inline
def set_row(array: Pointer, number: int, vector: Any) -> None:
    store(array, number * LANES, vector)


@inline
def transpose(source: Pointer, start: int, target: Pointer, to: int, rows: int, columns: int) -> None:
    for first_row in range(0, rows, 8):
        for column in range(0, columns, 8):
            place = to + column * rows + first_row
            transpose_8x8(source, start + first_row * columns + column, columns, target, place, rows)


@inline
def rounded(value: Any) -> Any:
    return value + _ROUNDER - _ROUNDER


@inline
def nearest_from(origin: Any, value: Any, lowest: Any, highest: Any) -> Any:
    """The nearest whole number between two others, counted from a third."""
    bits = view(value + _ROUNDER, np.int32)  # comparing integers leaves the multipliers free
    bits = minimum(maximum(bits, view(lowest + _ROUNDER, np.int32)), view(highest + _ROUNDER, np.int32))
    return view(bits, np.float32) - (origin + _ROUNDER)


@inline
def nearest(value: Any, lowest: Any, highest: Any) -> Any:
    return nearest_from(full(LANES, 0), value, lowest, highest)


@inline
def half_bits(value: Any) -> Any:
    """Of numbers that F16 holds exactly."""
    bits = view(value * 2.0**-112, np.int32)  # which gives the exponent F16's bias, even for subnormals
    return bits >> 13 & 0x7FFF | bits >> 16 & 0x8000


@inline
def nearest_half(value: Any) -> Any:
    """The nearest number that F16 holds."""
    value = minimum(maximum(value, -LARGEST_HALF), LARGEST_HALF)
    power = view(view(maximum(magnitude(value), 2.0**-14), np.int32) & 0x7F800000, np.float32)
    rounder = power * (_ROUNDER / 2**10)
    return value + rounder - rounder
