"""Kernels on plain floats: conversions between BF16, F16 and F32 over flat arrays, and LoRA's product.

Each conversion returns the largest magnitude that it met, so that no second pass has to look for NaN or overflow.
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


def add_product(values: Array, left: Array, right: Array, scale: np.float32) -> None:
    """values += scale * left @ right, all F32. Unlike BLAS, it starts no threads, and no bit depends on the pieces."""
    _add_product(values, left, right, scale, np.empty(right.shape[1], np.float32))


@kernel
def _add_product(values: Array, left: Array, right: Array, scale: np.float32, total: Array) -> None:
    rank, columns = right.shape
    for row in range(len(values)):
        for column in range(columns):
            total[column] = 0
        for k in range(0, rank - 3, 4):  # four at a time, to load and store the total less often
            w, x, y, z = left[row, k], left[row, k + 1], left[row, k + 2], left[row, k + 3]
            first, second, third, fourth = right[k], right[k + 1], right[k + 2], right[k + 3]
            for column in range(columns):
                total[column] += (w * first[column] + x * second[column]) + (y * third[column] + z * fourth[column])
        for k in range(rank - rank % 4, rank):
            w, first = left[row, k], right[k]
            for column in range(columns):
                total[column] += w * first[column]
        target = values[row]
        for column in range(columns):
            target[column] += scale * total[column]
