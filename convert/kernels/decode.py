"""Small number formats to F32, in two flat passes: codes to values, then values times scales."""

import numpy as np

from convert.arrays import Array
from convert.kernels.bits import from_half, kernel
from convert.kernels.simd import astype, largest_lane, load, store, view

_LANES = 16
_PLACES = np.arange(8, dtype=np.uint64)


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
def from_integers(codes: Array, out: Array) -> None:
    for index in range(codes.size):
        out[index] = codes[index]


@kernel
def from_bit_streams(streams: Array, bits: int, out: Array) -> None:
    """Each row of bytes is a row of codes of up to 8 bits, lowest bit first. The row may end in padding."""
    places, columns, mask = load(_PLACES, 0, 8), out.shape[1], (1 << bits) - 1
    shifts, nothing = places * bits, places * 0
    for row in range(len(out)):
        stream, column, byte = streams[row], 0, 0
        # Eight codes fill `bits` bytes, which one load of eight bytes covers.
        while column + 8 <= columns and byte + 8 <= stream.size:
            word = largest_lane(view(load(stream, byte, 8), np.uint64))
            codes = astype((nothing | word) >> shifts, np.int32) & mask
            store(out, row * columns + column, astype(codes, np.float32))
            column, byte = column + 8, byte + bits
        for rest in range(column, columns):
            byte, shift = divmod(rest * bits, 8)
            pair = np.int64(stream[byte]) | np.int64(stream[min(byte + 1, stream.size - 1)]) << 8
            out[row, rest] = pair >> shift & mask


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
def scale_and_shift(values: Array, scales: Array, biases: Array) -> None:
    """In place over flat arrays: value * scale + bias, with one of each for an equal share of the values."""
    group = values.size // scales.size
    for number in range(scales.size):
        scale, bias, start, stop = scales[number], biases[number], number * group, (number + 1) * group
        while start + _LANES <= stop:
            store(values, start, load(values, start, _LANES) * scale + bias)
            start += _LANES
        while start < stop:
            values[start] = values[start] * scale + bias
            start += 1


@kernel
def scale_columns(values: Array, scales: Array, zeros: Array, groups: Array) -> None:
    """In place: (value - zero) * scale, where `groups` names the group of each column."""
    for row in range(len(values)):
        row_values, row_scales, row_zeros = values[row], scales[row], zeros[row]
        for column in range(row_values.size):
            group = np.uint32(groups[column])
            row_values[column] = (row_values[column] - row_zeros[group]) * row_scales[group]
