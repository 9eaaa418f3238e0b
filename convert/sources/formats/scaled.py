"""FP8 and int8 weights, a code to a byte, with a scale per block, per row or per matrix."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from convert.arrays import Array, Scratch
from convert.containers.stored import StoredTensor
from convert.remarks import Remarks
from convert.sources.formats.companions import (
    EXPONENT_DTYPES,
    MX_GROUP,
    SCALE_DTYPES,
    Companions,
    apply_group_scales,
    apply_scales,
    ceil_div,
    expect,
    mismatch,
    read_codes,
    read_scales,
)
from convert.sources.formats.settings import Settings
from convert.sources.weights import Weight

FP8_DTYPES = ("F8_E4M3", "F8_E5M2")

_KEYS, _VALUES = "k_proj.weight", "v_proj.weight"


@dataclass(frozen=True, slots=True)
class ScaledWeight(Weight):
    scales: StoredTensor  # a row for each row of blocks
    height: int  # blocks begin anew after this many rows: at each expert, say
    block: tuple[int, int]
    zero_points: StoredTensor | None = None
    column_groups: StoredTensor | None = None

    @property
    def format(self) -> str:
        if self.stored.dtype in FP8_DTYPES:
            return "FP8"
        return "int8" if self.stored.dtype == "I8" else self.stored.dtype

    @property
    def prefers_f16(self) -> bool:
        return self.stored.dtype == "I8" and self.scales.dtype == "F16"

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        values = read_codes(self.stored, start, stop, scratch)
        matrix, row = np.divmod(np.arange(start, stop), self.height)
        scale_rows = matrix * ceil_div(self.height, self.block[0]) + row // self.block[0]
        first, last = int(scale_rows[0]), int(scale_rows[-1]) + 1
        scales = read_scales(self.scales, first, last, scratch)
        zeros = read_codes(self.zero_points, first, last, scratch) if self.zero_points else 0
        if self.column_groups:
            return apply_group_scales(values, scales, zeros, self.block[1], self.column_groups, scratch)
        return apply_scales(values, scales, self.block[1], zeros, scale_rows - first)


@dataclass(frozen=True, slots=True, kw_only=True)
class _Values(ScaledWeight):
    """A head's keys do not fill their last block, so its first values share that block, and take the keys' scale."""

    keys: ScaledWeight

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        heads, columns = self.shape[0] // self.height, self.scales.columns
        tables = [read_scales(each, 0, each.shape[0], scratch) for each in (self.keys.scales, self.scales)]
        by_head = np.concatenate([table.reshape(heads, -1, columns) for table in tables], axis=1)
        head, row = np.divmod(np.arange(start, stop), self.height)
        scale_rows = head * by_head.shape[1] + (self.keys.height + row) // self.block[0]
        codes = read_codes(self.stored, start, stop, scratch)
        return apply_scales(codes, by_head.reshape(-1, columns), self.block[1], rows=scale_rows)


def is_int8(name: str, codes: StoredTensor, companions: Companions) -> bool:
    """Pairs of 4-bit floats are stored as I8 too, but their scales are bytes."""
    scales = companions.find_scale(name) if codes.dtype == "I8" else None
    return scales is not None and scales.dtype in SCALE_DTYPES


def assemble(name: str, codes: StoredTensor, companions: Companions, settings: Settings) -> ScaledWeight | None:
    scales = companions.take_scale(name)
    if scales is None or 0 in codes.shape:
        return None
    layout = _layout(name, codes, scales, settings) if scales.dtype in (*SCALE_DTYPES, *EXPONENT_DTYPES) else None
    if layout is None:
        blocks = " or ".join(f"{rows}x{columns}" for rows, columns in settings.blocks_or_usual)
        raise mismatch(scales, codes, f"a scale per tensor, per row, per group or per {blocks} block")
    height, block = layout
    columns = ceil_div(codes.columns, block[1])
    scales_shape = (prod(scales.shape) // columns, columns)
    zero_points = companions.take(f"{name}_zero_point")
    if codes.dtype in FP8_DTYPES:  # its zero points, which some producers store, are zeros
        zero_points = None
    elif zero_points or settings.needs_zero_points:
        zero_points = companions.require(codes, f"{name}_zero_point")
        expect(zero_points, ("I8", *FP8_DTYPES, *SCALE_DTYPES), scales.shape, codes)
        zero_points = replace(zero_points, shape=scales_shape)
    column_groups = None
    if block[0] == 1:
        column_groups = companions.take_column_groups(f"{name}_g_idx", codes.columns, codes)
    if scales.shape != scales_shape:
        scales = replace(scales, shape=scales_shape)
    return ScaledWeight(codes, scales, height, block, zero_points, column_groups)


def _layout(
    name: str, codes: StoredTensor, scales: StoredTensor, settings: Settings
) -> tuple[int, tuple[int, int]] | None:
    """The height and block under which the scales have their shape. A block's size is never found by division."""
    *experts, rows, columns = codes.shape
    if prod(scales.shape) == 1:
        every_row = prod(experts) * rows
        return every_row, (every_row, columns)
    if list(scales.shape[: len(experts)]) != experts:
        return None
    scales_shape = scales.shape[len(experts) :]
    scales_shape += (1,) * (2 - len(scales_shape))  # a scalar or a vector counts as a column
    squares = []
    # ModelOpt keeps the axes within a block, and calls its side a group.
    if len(scales_shape) == 4 and scales_shape[1::2] == (1, 1):
        scales_shape = scales_shape[::2]
        squares = [(size, size) for size in settings.groups]
    groups = [*settings.groups, *settings.module_groups, *([MX_GROUP] if scales.dtype in EXPONENT_DTYPES else [])]
    for parts in (count for count in _part_counts(name, settings) if rows % count == 0):
        height = rows // parts
        blocks = [
            *squares,
            *settings.blocks_or_usual,
            (1, columns),
            (height, columns),
            *((1, size) for size in groups),
        ]
        for block in blocks:
            if scales_shape == (parts * ceil_div(height, block[0]), ceil_div(columns, block[1])):
                return height, block
    return None


def _part_counts(name: str, settings: Settings) -> tuple[int, ...]:
    """How many matrices that were scaled apart may have been fused into this one, the likeliest first."""
    if "gate_up" in name:
        return 1, 2
    return (settings.qkv_shards, 1) if "qkv_proj" in name else (1,)


def assemble_joined_heads(
    tensors: Mapping[str, StoredTensor], companions: Companions, settings: Settings, remarks: Remarks
) -> dict[str, Weight]:
    """FP8 keys and values that were scaled as one matrix for each head, and then stored apart, as Xiaomi's are."""
    weights: dict[str, Weight] = {}
    if settings.head_size and settings.blocks:
        for name in tensors:
            if name.endswith(_KEYS):
                weights.update(_pair(name, companions, settings.head_size, settings.blocks[0]))
    for name in weights:
        companions.take(name)
        companions.take_scale(name)
    if weights:
        remarks.warn(
            f"{min(weights)} has blocks of scales for each head, which its values share. The file follows SGLang; "
            "transformers spreads those scales evenly over the rows, and gets other weights."
        )
    return weights


def _pair(name: str, companions: Companions, head_size: int, block: tuple[int, int]) -> Iterator[tuple[str, Weight]]:
    """The keys and the values, if their scales fit this layout and not the usual one."""
    values_name = name.removesuffix(_KEYS) + _VALUES
    keys, values = companions.find(name), companions.find(values_name)
    key_scales, value_scales = companions.find_scale(name), companions.find_scale(values_name)
    if not (keys and values and key_scales and value_scales):
        return
    for codes, scales in ((keys, key_scales), (values, value_scales)):
        if codes.dtype not in FP8_DTYPES or scales.dtype not in SCALE_DTYPES or len(codes.shape) != 2:
            return
    heads, rest = divmod(keys.shape[0], head_size)
    if rest or not heads or values.shape[0] % heads or values.columns != keys.columns:
        return
    value_size, columns = values.shape[0] // heads, ceil_div(keys.columns, block[1])
    key_blocks, all_blocks = ceil_div(head_size, block[0]), ceil_div(head_size + value_size, block[0])
    shapes = (heads * key_blocks, columns), (heads * (all_blocks - key_blocks), columns)
    is_usual = heads * key_blocks == ceil_div(keys.shape[0], block[0])
    if (key_scales.shape, value_scales.shape) == shapes and not is_usual:
        scaled_keys = ScaledWeight(keys, key_scales, head_size, block)
        yield name, scaled_keys
        yield values_name, _Values(values, value_scales, value_size, block, keys=scaled_keys)
