"""The codes of quantised checkpoints (FP8, FP4, NF4, packed integers) to F32, or straight into ggml's blocks.

Decoding takes two flat passes: codes to values, then values times scales.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending  # unlike `numba.extending`, this waits while another thread imports numba

from convert.arrays import Array
from convert.kernels.bits import from_half, inline, kernel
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
def from_packed_bits(packed: Array, bits: int, out: Array) -> None:
    """Each row of bytes is a row of codes of up to 8 bits, lowest bit first. The row may end in padding."""
    places, columns, mask = load(_PLACES, 0, 8), out.shape[1], (1 << bits) - 1
    shifts, nothing = places * bits, places * 0
    for row in range(len(out)):
        source, column, byte = packed[row], 0, 0
        # Eight codes fill `bits` bytes, which one load of eight bytes covers.
        while column + 8 <= columns and byte + 8 <= source.size:
            word = largest_lane(view(load(source, byte, 8), np.uint64))
            codes = astype((nothing | word) >> shifts, np.int32) & mask
            store(out, row * columns + column, astype(codes, np.float32))
            column, byte = column + 8, byte + bits
        for rest in range(column, columns):
            byte, shift = divmod(rest * bits, 8)
            pair = np.int64(source[byte]) | np.int64(source[min(byte + 1, source.size - 1)]) << 8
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


def _pick_typer(typing: Any, table: Any, indices: Any) -> Any:
    """Lane i is `table[indices[i]]`. LLVM makes one shuffle of this where the CPU has one."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = values[0]
        for lane in map(ir.IntType(32), range(table.lanes)):
            picked = builder.extract_element(values[0], builder.extract_element(values[1], lane))
            result = builder.insert_element(result, picked, lane)
        return result

    return table(table, indices), emit


_pick: Any = extending.intrinsic(_pick_typer)


@kernel
def look_up_pairs(pairs: Array, tables: Array, block: int, out: Array) -> None:
    """bitsandbytes' pairs, the higher nibble first. Each `block` of codes, a multiple of 16, has a table of 16."""
    for number in range(tables.size // 16):
        table = load(tables, 16 * number, 16)
        for start in range(number * block, (number + 1) * block, 16):
            both = astype(load(pairs, start >> 1, 8), np.uint32)
            codes = view((both >> 4) | ((both & 0x0F) << 16), np.uint16)
            store(out, start, _pick(table, codes))


@kernel
def scale_levels(levels: Array, scales: Array, out: Array) -> None:
    """The 16 levels times each scale in turn."""
    vector = load(levels, 0, 16)
    for number in range(scales.size):
        store(out, 16 * number, vector * scales[number])


@kernel
def from_nested(codes: Array, levels: Array, scales: Array, block: int, skipped: int, offset: Any, out: Array) -> None:
    """level * scale + offset, with a scale for each `block` of codes. The first block lacks `skipped` codes."""
    for number in range(scales.size):
        for index in range(max(0, number * block - skipped), min(codes.size, (number + 1) * block - skipped)):
            out[index] = levels[codes[index]] * scales[number] + offset


@inline
def _zipped(low_half: Any, high_half: Any) -> Any:
    """Checkpoints put codes 2j and 2j+1 in byte j. In a group of n, ggml puts codes j and j + n/2 there."""
    low, high = astype(low_half, np.uint16), astype(high_half, np.uint16)
    even = (low & 0x0F) | ((high & 0x0F) << 4)
    odd = (low >> 4) | (high & 0xF0)
    return view(even | (odd << 8), np.uint8)


@kernel
def to_blocks_of_32(pairs: Array, scales: Array, out: Array) -> None:
    """Each block is one element of `scales`, then 16 bytes: Q4_0 for F16 scales and MXFP4 for bytes."""
    size = scales.itemsize + 16
    for block in range(scales.size):
        store(out, block * size, load(scales, block, 1))
        codes = _zipped(load(pairs, 16 * block, 8), load(pairs, 16 * block + 8, 8))
        store(out, block * size + scales.itemsize, codes)


@kernel
def to_nvfp4(pairs: Array, scales: Array, out: Array) -> None:
    """Each block is four scale bytes, then four groups of 8 bytes (`block_nvfp4`)."""
    for block in range(scales.size // 4):
        store(out, 36 * block, load(scales, 4 * block, 4))
        for group in range(4):
            start = 32 * block + 8 * group
            store(out, 36 * block + 4 + 8 * group, _zipped(load(pairs, start, 4), load(pairs, start + 4, 4)))
