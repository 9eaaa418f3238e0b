"""The tile: 16 super-blocks, turned so that each lies in one SIMD lane.

A search then works on 16 super-blocks at once, and never has to look across lanes. Row r of a tile holds weight r of
each super-block, so a sub-block is a run of rows. No tile leaves the cache between loading and storing.
"""

from typing import Any, NamedTuple

import numpy as np

from convert.arrays import BF16, F16, F32, Array
from convert.kernels.bits import float_from_bits, inline, magnitude_bits, widen
from convert.kernels.simd import (
    Pointer,
    cast_pointer,
    full,
    less,
    load,
    magnitude,
    maximum,
    minimum,
    pointer,
    store,
    transpose_8x8,
    view,
    where,
)

LANES = 16  # two AVX2 registers, which keeps the units busy while a sum waits for its last addition
SUPER_BLOCK = 256  # weights; ggml's QK_K
TILE = LANES * SUPER_BLOCK
LARGEST_HALF = 65504.0
SMALLEST_HALF = 2.0**-24

SOURCE_KINDS = {BF16: 0, F16: 1, F32: 2}

# The sum of this and a small number has no bits left for a fraction, and its bits order as integers do.
_ROUNDER = 1.5 * 2**23

_NEGLIGIBLE = 1e-12  # far below what the smallest F16 scale can express


class Batch(NamedTuple):
    """What one call of a search works through, tile by tile."""

    source: Array  # as bytes, so that one compilation serves every kind
    source_kind: int
    weight_count: int
    imatrix: Array  # a share of at most 1 for each column, and then for one more tile
    moves: Array  # from `moves_of`
    super_block_bytes: int
    out: Array  # with room for whole tiles, and the overrun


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
def tile_count(batch: Batch) -> int:
    return (batch.weight_count + TILE - 1) // TILE


@inline
def _widen_into(source: Pointer, start: int, count: int, out: Pointer) -> None:
    for index in range(count):
        out[index] = widen(source[start + index])


@inline
def load_tile(batch: Batch, tile: int, spare: Pointer, values: Pointer, weights: Pointer) -> Any:
    """Fill the values and their weights, with zeros after the last value. Return the largest magnitude's bits."""
    start, source = tile * TILE, pointer(batch.source, 0)
    count = min(TILE, batch.weight_count - start)
    if batch.source_kind == 0:
        _widen_into(cast_pointer(source, np.uint16), start, count, spare)
    elif batch.source_kind == 1:
        _widen_into(cast_pointer(source, np.int16), start, count, spare)
    else:
        _widen_into(cast_pointer(source, np.float32), start, count, spare)
    for index in range(count, TILE):
        spare[index] = float_from_bits(np.uint32(0))
    peak = np.uint32(0)
    for index in range(TILE):
        peak = max(peak, magnitude_bits(spare[index]))
    transpose(spare, 0, values, 0, LANES, SUPER_BLOCK)
    transpose(pointer(batch.imatrix, 0), start % (batch.imatrix.size - TILE), weights, 0, LANES, SUPER_BLOCK)
    return peak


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


@inline
def inverse(scale: Any) -> Any:
    return where(less(magnitude(scale), _NEGLIGIBLE), full(LANES, 0), full(LANES, 1) / scale)
