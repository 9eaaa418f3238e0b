"""The int4 of compressed-tensors: eight codes a word along each row, lowest nibble first, each storing q + 8."""

from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.repack import Shape
from convert.arrays import F16, F32, Array, Scratch
from convert.errors import InputError, UnwritableValueError
from convert.sources.formats.companions import (
    SCALE_DTYPES,
    Companions,
    apply_scales,
    ceil_div,
    expect,
    mismatch,
    read_scales,
)
from convert.sources.formats.settings import Settings
from convert.sources.stored import StoredTensor
from convert.sources.weights import Blocks, Weight

_OFFSET = 8
_Q4_0_BLOCK = 32
_ZERO_PAIR = 0x88


@dataclass(frozen=True, slots=True)
class Int4Weight(Weight):
    scales: StoredTensor
    group: int
    zero_points: StoredTensor | None
    column_groups: StoredTensor | None

    @property
    def shape(self) -> Shape:
        return (*self.stored.shape[:-1], 8 * self.stored.columns)

    @property
    def format(self) -> str:
        return "int4"

    @property
    def exact_type(self) -> Type | None:
        # Hardly any F32 scale fits F16, whereas nearly every BF16 one does.
        is_plain = not self.zero_points and not self.column_groups and self.scales.dtype != "F32"
        return Type.Q4_0 if is_plain and self.group % _Q4_0_BLOCK == self.shape[-1] % _Q4_0_BLOCK == 0 else None

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        values = unpack_rows(self.stored.rows(start, stop, scratch), scratch)
        scales = read_scales(self.scales, start, stop, scratch)
        return dequantise(values, scales, self._zeros(start, stop, scratch), self.group, self.column_groups, scratch)

    def blocks(self, start: int, stop: int, scratch: Scratch) -> Blocks:
        from convert.kernels.encode import encode
        from convert.kernels.floats import widened
        from convert.kernels.nibbles import to_blocks_of_32

        pairs = self.stored.rows(start, stop, scratch).view(np.uint8)
        count = self.shape[-1] // _Q4_0_BLOCK
        scales = read_scales(self.scales, start, stop, scratch)
        if self.group != _Q4_0_BLOCK:
            scales = np.ascontiguousarray(scales.repeat(self.group // _Q4_0_BLOCK, axis=1)[:, :count])
        try:
            halves = encode(scales, Type.F16, scratch).view(F16)
        except UnwritableValueError as error:
            raise UnwritableValueError(f"has a scale that {error}") from None
        out = scratch.empty((stop - start, count * 18), np.uint8)
        to_blocks_of_32(pairs.reshape(-1), halves, out.reshape(-1))
        rounded = np.flatnonzero(widened(halves, scratch) != scales.reshape(-1))
        return Blocks(out, is_exact=bool((pairs.reshape(-1, 16)[rounded] == _ZERO_PAIR).all()))

    def _zeros(self, start: int, stop: int, scratch: Scratch) -> Array | float:
        if not self.zero_points:
            return _OFFSET
        if self.zero_points.dtype == "I8":
            return self.zero_points.rows(start, stop, scratch) + _OFFSET
        # Packed down the columns, each matrix on its own.
        matrix, row = np.divmod(np.arange(start, stop), self.shape[-2])
        word_rows = matrix * self.zero_points.shape[-2] + row // 8
        words = self.zero_points.rows(int(word_rows[0]), int(word_rows[-1]) + 1, scratch)
        zeros: Array = words[word_rows - word_rows[0]] >> (4 * (row % 8))[:, None] & 0x0F
        return zeros


def unpack_rows(words: Array, scratch: Scratch) -> Array:
    from convert.kernels.decode import from_uint4_pairs

    values = scratch.empty((len(words), 8 * words.shape[1]), F32)
    from_uint4_pairs(words.reshape(-1).view(np.uint8), values.reshape(-1))
    return values


def dequantise(
    values: Array, scales: Array, zeros: Array | float, group: int, column_groups: StoredTensor | None, scratch: Scratch
) -> Array:
    """Columns form consecutive groups, unless a `g_idx` tensor assigns them."""
    from convert.kernels.decode import scale_columns

    groups = column_groups.rows(0, 1, scratch)[0] if column_groups else None
    if column_groups is None or groups is None or (groups == np.arange(len(groups)) // group).all():
        return apply_scales(values, scales, group, zeros)
    if groups.min() < 0 or groups.max() >= scales.shape[1]:
        raise InputError(f"{column_groups.name} names a group that has no scale. Download or quantise the model again.")
    scale_columns(values, scales, np.full(scales.shape, zeros, F32), groups.astype(np.int32))
    return values


def group_size(columns: int, count: int, settings: Settings) -> int | None:
    """The size under which a row has `count` groups."""
    candidates = settings.groups or ([columns // count] if count and columns % count == 0 else [])
    return next((size for size in (columns, *candidates) if size and ceil_div(columns, size) == count), None)


def assemble(name: str, codes: StoredTensor, companions: Companions, settings: Settings) -> Int4Weight:
    scales = companions.require(codes, f"{name}_scale")
    companions.take(f"{name}_shape")
    *leading, words = codes.shape
    group = group_size(8 * words, scales.columns, settings)
    if group is None:
        raise mismatch(scales, codes, f"a scale per row or per group of {' or '.join(map(str, settings.groups))}")
    expect(scales, SCALE_DTYPES, (*leading, scales.columns), codes)
    zero_name = f"{name}_zero_point"
    zero_points = companions.require(codes, zero_name) if settings.needs_zero_points else companions.take(zero_name)
    if zero_points:
        height = leading[-1] if zero_points.dtype == "I8" else ceil_div(leading[-1], 8)
        expect(zero_points, ("I32", "I8"), (*leading[:-1], height, scales.columns), codes)
    if column_groups := companions.take(f"{name}_g_idx"):
        expect(column_groups, ("I32", "I64"), (8 * words,), codes)
    return Int4Weight(codes, scales, group, zero_points, column_groups)
