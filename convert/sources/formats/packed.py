"""compressed-tensors' `pack-quantized` int4 and the like: a row's codes, made unsigned, lie end to end in I32 words."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.repack import Shape
from convert.arrays import F16, F32, Array, Scratch
from convert.containers.stored import StoredTensor
from convert.errors import UnwritableValueError
from convert.sources.formats.companions import (
    SCALE_DTYPES,
    Companions,
    apply_group_scales,
    ceil_div,
    expect,
    kind_of,
    mismatch,
    read_codes,
    read_scales,
)
from convert.sources.formats.settings import Settings
from convert.sources.weights import Blocks, Weight

_Q4_0_BLOCK = 32
_ZERO_PAIR = 0x88


@dataclass(frozen=True, slots=True)
class PackedWeight(Weight):
    bits: int
    columns: int
    scales: StoredTensor
    group: int
    zero_points: StoredTensor | None
    column_groups: StoredTensor | None

    @property
    def shape(self) -> Shape:
        return (*self.stored.shape[:-1], self.columns)

    @property
    def format(self) -> str:
        return f"int{self.bits}"

    @property
    def prefers_f16(self) -> bool:
        return self.bits > 4 and self.scales.dtype == "F16"

    @property
    def exact_type(self) -> Type | None:
        # Hardly any F32 scale fits F16, whereas nearly every BF16 one does.
        is_plain = self.bits == 4 and not self.zero_points and not self.column_groups and self.scales.dtype != "F32"
        has_whole_blocks = self.group % _Q4_0_BLOCK == 0 and self.columns % _Q4_0_BLOCK == 0
        return Type.Q4_0 if is_plain and has_whole_blocks else None

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        values = unpack_rows(self.stored.rows(start, stop, scratch), self.bits, self.columns, scratch)
        scales = self._per_row(self.scales, read_scales, start, stop, scratch)
        zeros = self._zeros(start, stop, scratch)
        return apply_group_scales(values, scales, zeros, self.group, self.column_groups, scratch)

    def blocks(self, start: int, stop: int, scratch: Scratch) -> Blocks:
        from convert.kernels.decode import to_blocks_of_32
        from convert.kernels.encode import encode
        from convert.kernels.floats import widened

        pairs = self.stored.rows(start, stop, scratch).view(np.uint8)
        count = self.shape[-1] // _Q4_0_BLOCK
        scales = self._per_row(self.scales, read_scales, start, stop, scratch)
        if self.group != _Q4_0_BLOCK:
            scales = np.ascontiguousarray(scales.repeat(self.group // _Q4_0_BLOCK, axis=1)[:, :count])
        try:
            halves = encode(scales, Type.F16, scratch).view(F16)
        except UnwritableValueError as error:
            raise error.in_a_scale() from None
        out = scratch.empty((stop - start, count * 18), np.uint8)
        to_blocks_of_32(pairs.reshape(-1), halves, out.reshape(-1))
        rounded = np.flatnonzero(widened(halves, scratch) != scales.reshape(-1))
        return Blocks(out, is_exact=bool((pairs.reshape(-1, 16)[rounded] == _ZERO_PAIR).all()))

    def _per_row(
        self, tensor: StoredTensor, read: Callable[..., Array], start: int, stop: int, scratch: Scratch
    ) -> Array:
        """Rows of scales or zero points, of which there may be only one for each matrix."""
        if tensor.shape[:-1] == self.shape[:-1]:
            return read(tensor, start, stop, scratch)
        matrices = np.arange(start, stop) // self.shape[-2]
        rows: Array = read(tensor, int(matrices[0]), int(matrices[-1]) + 1, scratch)[matrices - matrices[0]]
        return rows

    def _zeros(self, start: int, stop: int, scratch: Scratch) -> Array | float:
        offset = 1 << (self.bits - 1)
        if not self.zero_points:
            return offset
        if self.zero_points.dtype == "I8":
            return self._per_row(self.zero_points, read_codes, start, stop, scratch) + offset
        # Packed down the columns, each matrix on its own. A code may reach into the next word.
        matrix, row = np.divmod(np.arange(start, stop), self.shape[-2])
        top, bit = matrix * self.zero_points.shape[-2], row * self.bits
        low, high = top + bit // 32, top + (bit + self.bits - 1) // 32
        words = self.zero_points.rows(int(low[0]), int(high[-1]) + 1, scratch).view(np.uint32)
        both = words[low - low[0]] | (words[high - low[0]].astype(np.uint64) << 32)
        shifts = (bit % 32).astype(np.uint64)[:, None]
        zeros: Array = (both >> shifts) & (2**self.bits - 1)
        return zeros


def unpack_rows(words: Array, bits: int, columns: int, scratch: Scratch) -> Array:
    """The first `columns` codes of each row of words, as F32."""
    from convert.kernels.decode import from_integers, from_packed_bits, from_uint4_pairs

    packed, values = words.view(np.uint8), scratch.empty((len(words), columns), F32)
    if bits in (4, 8) and columns * bits == 8 * packed.shape[1]:
        (from_uint4_pairs if bits == 4 else from_integers)(packed.reshape(-1), values.reshape(-1))
    else:
        from_packed_bits(packed, bits, values)
    return values


def group_size(columns: int, count: int, settings: Settings) -> int | None:
    """The size under which a row has `count` groups."""
    candidates = settings.groups or ([columns // count] if count and columns % count == 0 else [])
    sizes = (columns, *candidates, *settings.module_groups)
    return next((size for size in sizes if size and ceil_div(columns, size) == count), None)


def assemble(name: str, codes: StoredTensor, companions: Companions, settings: Settings) -> PackedWeight:
    scales = companions.require(codes, f"{name}_scale")
    bits, columns = _bits_and_columns(name, codes, scales, companions, settings)
    leading = codes.shape[:-1]
    group = group_size(columns, scales.columns, settings)
    if group is None:
        raise mismatch(scales, codes, f"a scale per row or per group of {' or '.join(map(str, settings.groups))}")
    is_per_matrix = scales.shape in ((*leading[:-1], 1), (*leading[:-1], 1, 1))
    expect(scales, SCALE_DTYPES, scales.shape if is_per_matrix else (*leading, scales.columns), codes)
    zero_name = f"{name}_zero_point"
    zero_points = companions.require(codes, zero_name) if settings.needs_zero_points else companions.take(zero_name)
    if zero_points and zero_points.dtype == "I8":
        expect(zero_points, ("I8",), scales.shape, codes)
    elif zero_points:
        expect(zero_points, ("I32",), (*leading[:-1], ceil_div(leading[-1] * bits, 32), scales.columns), codes)
    column_groups = companions.take_column_groups(f"{name}_g_idx", columns, codes)
    return PackedWeight(codes, bits, columns, scales, group, zero_points, column_groups)


def _bits_and_columns(
    name: str, codes: StoredTensor, scales: StoredTensor, companions: Companions, settings: Settings
) -> tuple[int, int]:
    """Where the config names several widths, the weight's `weight_shape` tells which it has."""
    shape, widths = companions.take(f"{name}_shape"), settings.widths or (4,)
    if widths == (4,) or (len(widths) == 1 and not shape):
        return widths[0], 32 * codes.columns // widths[0]
    shape = companions.require(codes, f"{name}_shape")
    if shape.dtype not in ("I32", "I64") or not 0 < shape.columns <= 4 or not shape.size:
        raise mismatch(shape, codes, "a few integers")
    kind = (kind_of(name), codes.shape, scales.shape)
    if kind not in companions.columns:
        companions.columns[kind] = int(shape.rows(0, 1, Scratch())[0, -1])
    columns = companions.columns[kind]
    for bits in widths:
        if columns > 0 and ceil_div(columns * bits, 32) == codes.columns:
            return bits, columns
    raise mismatch(shape, codes, f"a width that fills its words at {' or '.join(map(str, widths))} bits, not {columns}")
