"""Small number formats to F32, in two flat passes: codes to values, then values times scales."""

import numpy as np

from convert.arrays import Array
from convert.kernels.bits import from_half, kernel
from convert.kernels.simd import load, store

_LANES = 16


@kernel
def from_e4m3(codes: Array, out: Array) -> None:
    for index in range(codes.size):
        code = codes[index]
        # With its fields moved into an F16, the number is 256 times too small.
        value = from_half(np.uint16((code & 0x80) << 8 | (code & 0x7F) << 7)) * np.float32(256)
        out[index] = np.float32(np.nan) if code & 0x7F == 0x7F else value


@kernel
def from_e5m2(codes: Array, out: Array) -> None:
    for index in range(codes.size):
        out[index] = from_half(np.uint16(codes[index] << 8))


@kernel
def from_e2m1_pairs(pairs: Array, out: Array) -> None:
    """Two codes a byte, the lower nibble first."""
    for index in range(pairs.size):
        pair = pairs[index]
        out[2 * index] = from_half(np.uint16((pair & 0x08) << 12 | (pair & 0x07) << 9)) * np.float32(2**14)
        out[2 * index + 1] = from_half(np.uint16((pair & 0x80) << 8 | (pair & 0x70) << 5)) * np.float32(2**14)


@kernel
def from_uint4_pairs(pairs: Array, out: Array) -> None:
    """Two codes a byte, the lower nibble first."""
    for index in range(pairs.size):
        out[2 * index] = np.uint8(pairs[index] & 0x0F)
        out[2 * index + 1] = np.uint8(pairs[index] >> 4)


@kernel
def from_uint4_lanes(words: Array, word_rows: Array, shifts: Array, out: Array) -> None:
    """Row r of `out` is the nibbles at `shifts[r]` in row `word_rows[r]` of `words`."""
    for row in range(len(out)):
        source, target, shift = words[word_rows[row]], out[row], np.uint32(shifts[row])
        for column in range(target.size):
            target[column] = np.int32(source[column] >> shift & 0x0F)


@kernel
def scale_groups(values: Array, scales: Array, zeros: Array, scale_rows: Array, group: int) -> None:
    """In place: (value - zero) * scale, with one of each for `group` columns. Row r uses row `scale_rows[r]`."""
    columns = values.shape[1]
    for row in range(len(values)):
        for number in range(scales.shape[1]):
            scale, zero = scales[scale_rows[row], number], zeros[scale_rows[row], number]
            start, stop = number * group, min((number + 1) * group, columns)
            while start + _LANES <= stop:
                store(values, row * columns + start, (load(values, row * columns + start, _LANES) - zero) * scale)
                start += _LANES
            while start < stop:
                values[row, start] = (values[row, start] - zero) * scale
                start += 1


@kernel
def scale_columns(values: Array, scales: Array, zeros: Array, groups: Array) -> None:
    """In place: (value - zero) * scale, where `groups` names the group of each column."""
    for row in range(len(values)):
        row_values, row_scales, row_zeros = values[row], scales[row], zeros[row]
        for column in range(row_values.size):
            group = np.uint32(groups[column])
            row_values[column] = (row_values[column] - row_zeros[group]) * row_scales[group]
