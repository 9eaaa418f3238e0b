"""The MXFP4 encoder (`block_mxfp4`): an E8M0 power of two and 32 E2M1 floats for each block."""

from typing import Any

import numpy as np

from convert.arrays import Array
from convert.kernels.bits import MAGNITUDE, float_from_bits, inline, kernel
from convert.kernels.blocks.feedback import Feedback, fed, feed, first_column, store_decoded
from convert.kernels.blocks.tile import LANES, SUPER_BLOCK, TILE, Batch, load_tile, row, set_row, tile_count
from convert.kernels.simd import (
    astype,
    full,
    largest_lane,
    less,
    load,
    magnitude,
    maximum,
    minimum,
    on_stack,
    store,
    view,
    where,
)

OVERFLOW = 2.0**127  # from here on, a value could round up to infinity

_EXPONENT = 0x7F800000
_SMALLEST_PEAK = 2.0**-120
_BLOCK = 32
_HALF = 16
_BLOCK_BYTES = 17


@inline
def _nearest_level(size: Any) -> Any:
    """Of 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    size = minimum(size, 6.0)
    power = view(view(maximum(size, 1.0), np.int32) & _EXPONENT, np.float32)
    rounder = power * (1.5 * 2**22)  # a sum with it has no bits left below half of `power`
    return size + rounder - rounder


@inline
def _gain_of_doubling(scaled: Any) -> Any:
    """How much less each squared error is under twice the scale."""
    size = magnitude(scaled)
    fine, coarse = size - _nearest_level(size), size - _nearest_level(size * 0.5) * 2.0
    return fine * fine - coarse * coarse


@inline
def _codes(scaled: Any) -> Any:
    level = _nearest_level(magnitude(scaled))
    number = minimum(minimum(level * 2.0, level + 2.0), level * 0.5 + 4.0)  # the levels lie on three lines
    return astype(number, np.uint32) | ((view(scaled, np.uint32) >> 28) & 8)


@inline
def _inverse_scale(exponent: Any) -> Any:
    return float_from_bits(np.uint32((254 - exponent) << 23))


@kernel
def to_mxfp4(values: Array, imatrix: Array, out: Array) -> None:
    """ggml's scale puts a block's peak between 4 and 8, and clips it to 6. Twice that is taken where it errs less."""
    gains = on_stack(_HALF, np.float32)
    column = 0
    for block in range(values.size // _BLOCK):
        low, high = load(values, block * _BLOCK, _HALF), load(values, block * _BLOCK + _HALF, _HALF)
        peak = largest_lane(maximum(view(low, np.uint32) & MAGNITUDE, view(high, np.uint32) & MAGNITUDE))
        exponent = max(np.int64(peak >> 23) - 2, 0)
        inverse = _inverse_scale(exponent)
        low_gain = _gain_of_doubling(low * inverse) * load(imatrix, column, _HALF)
        store(gains, 0, low_gain + _gain_of_doubling(high * inverse) * load(imatrix, column + _HALF, _HALF))
        store(gains, 0, load(gains, 0, 4) + load(gains, 4, 4) + (load(gains, 8, 4) + load(gains, 12, 4)))
        exponent += gains[0] + gains[1] + (gains[2] + gains[3]) > 0
        inverse = _inverse_scale(exponent)
        out[block * _BLOCK_BYTES] = exponent
        store(out, block * _BLOCK_BYTES + 1, astype(_codes(low * inverse) | (_codes(high * inverse) << 4), np.uint8))
        column = column + _BLOCK if column + _BLOCK < imatrix.size else 0


@kernel
def round_slab(batch: Batch, feedback: Feedback, decoded: Array) -> Any:
    """With error feedback. `to_mxfp4` holds the decoded weights exactly. Return the largest magnitude."""
    values, weights, spare = on_stack(TILE, np.float32), on_stack(TILE, np.float32), on_stack(TILE, np.float32)
    errors, rounded = on_stack(TILE, np.float32), on_stack(TILE, np.float32)
    largest = np.uint32(0)
    for tile in range(tile_count(batch)):
        largest = max(largest, load_tile(batch, tile, spare, values, weights))
        for first_turn in range(0, SUPER_BLOCK, _BLOCK):
            first = first_column(feedback, first_turn, _BLOCK)
            feed(values, errors, feedback, 0, first_turn, _BLOCK)
            peak, gain = full(LANES, _SMALLEST_PEAK), full(LANES, 0)
            for column in range(first, first + _BLOCK):
                peak = maximum(magnitude(row(values, column)), peak)
            scale = view(view(peak, np.int32) & _EXPONENT, np.float32) / 4
            for column in range(first, first + _BLOCK):
                gain = gain + _gain_of_doubling(row(values, column) / scale) * row(weights, column)
            scale = where(less(full(LANES, 0), gain), scale * 2, scale)
            for turn in range(first_turn, first_turn + _BLOCK):
                value = fed(values, errors, feedback, first_turn, turn)
                size = _nearest_level(magnitude(value) / scale) * scale
                set_row(rounded, feedback.order[turn], where(less(value, 0), size * -1, size))
                set_row(errors, turn, value - row(rounded, feedback.order[turn]))
        store_decoded(rounded, tile, decoded)
    return float_from_bits(largest)
