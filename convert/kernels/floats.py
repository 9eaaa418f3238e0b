"""Conversions between BF16, F16 and F32 over flat arrays.

Each kernel returns the largest magnitude that it met, so that no second pass has to look for NaN or overflow.
"""

from typing import Any

import numpy as np

from convert.arrays import F32, Array, Scratch
from convert.kernels.bits import float_from_bits, kernel, magnitude_bits, to_bfloat, to_half, widen


@kernel
def peak(values: Array) -> Any:
    largest = np.uint32(0)
    for index in range(values.size):
        largest = max(largest, magnitude_bits(widen(values[index])))
    return float_from_bits(largest)


@kernel
def to_f32(values: Array, out: Array) -> Any:
    largest = np.uint32(0)
    for index in range(values.size):
        value = widen(values[index])
        largest = max(largest, magnitude_bits(value))
        out[index] = value
    return float_from_bits(largest)


@kernel
def to_f16(values: Array, out: Array) -> Any:
    largest = np.uint32(0)
    for index in range(values.size):
        value = widen(values[index])
        largest = max(largest, magnitude_bits(value))
        out[index] = to_half(value)
    return float_from_bits(largest)


@kernel
def to_bf16(values: Array, out: Array) -> Any:
    largest = np.uint32(0)
    for index in range(values.size):
        value = widen(values[index])
        largest = max(largest, magnitude_bits(value))
        out[index] = to_bfloat(value)
    return float_from_bits(largest)


def widened(values: Array, scratch: Scratch) -> Array:
    """`values` as F32: the same array if it is that already."""
    if values.dtype == F32:
        return values
    out = scratch.empty(values.shape, F32)
    to_f32(values.reshape(-1), out.reshape(-1))
    return out
