"""From blocks to F32 weights, with the bits of ggml's `dequantize_row_*`.

One kernel serves every type. It unpacks a tile's bytes into a record, and looks up what each field stands for.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from convert.arrays import F32, Array, Scratch
from convert.kernels.bits import inline, kernel
from convert.kernels.blocks import i_quants, k_quants, record
from convert.kernels.blocks.codebook import EVEN_SIGNS
from convert.kernels.blocks.record import RECORD, load_record, moves_of
from convert.kernels.blocks.tile import LANES, SUPER_BLOCK, TILE
from convert.kernels.simd import Pointer, load, on_stack, pointer, store
from convert.tensor_types import row_size

_BYTES = np.arange(256)
_SIGNED_BYTES = _BYTES.astype(np.int8).astype(F32)
_HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(F32)
# For the fields that a type lacks, which are 0 in the record.
_ONE = np.ones(1, F32)
_NO_MIN = np.array([-0.0], F32)  # adding it keeps the sign of a zero
_NUMBER_MASK = 2**11 - 1  # for the largest codebook


class _Tables(NamedTuple):
    """What a type's fields stand for. A weight is d * scale * level + dmin * min."""

    sub_block: int
    levels: Array  # by code; for a codebook, those of each point in turn
    scales: Array = _HALVES
    mins: Array = _NO_MIN
    d: Array = _ONE
    dmin: Array = _ONE
    # For a codebook:
    dimensions: int = 0
    signs: Array = _ONE  # eight factors for each byte of signs
    shift: float = 0.0
    shift_span: int = 8


_WITHOUT_SEARCH = {
    Type.Q8_0: _Tables(32, _SIGNED_BYTES),
    Type.Q1_0: _Tables(128, np.array([-1, 1], F32)),
    Type.MXFP4: _Tables(32, np.array(quants.MXFP4.kvalues, F32), np.exp2(_BYTES - 128).astype(F32)),
    Type.NVFP4: _Tables(16, np.array(quants.NVFP4.kvalues, F32), quants.NVFP4.ue4m3_to_fp32(_BYTES).astype(F32)),
}
DECODABLE = {*_WITHOUT_SEARCH, *k_quants.FORMATS, *i_quants.FORMATS}


def decode_blocks(raw: Array, type_: Type, scratch: Scratch) -> Array:
    """A row of weights for each row of bytes."""
    super_block_bytes = row_size(type_, SUPER_BLOCK)
    rows, columns = len(raw), raw.shape[1] * SUPER_BLOCK // super_block_bytes
    out = scratch.empty((rows * columns + TILE,), F32)  # with room for whole tiles
    _decode(raw.ravel(), moves_of(type_), super_block_bytes, _tables_of(type_), out)
    return out[: rows * columns].reshape(rows, columns)


@cache
def _tables_of(type_: Type) -> _Tables:
    if type_ in k_quants.FORMATS:
        return _tables_of_levels(k_quants.FORMATS[type_])
    if type_ in i_quants.FORMATS:
        return _tables_of_codebook(i_quants.FORMATS[type_])
    return _WITHOUT_SEARCH[type_]


def _tables_of_levels(format_: k_quants.Format) -> _Tables:
    levels = format_.levels
    values = quants.IQ4_NL.kvalues if levels.is_curved else range(levels.lowest, levels.highest + 1)
    tables, has_min = _Tables(levels.sub_block, np.array(values, F32)), levels.lowest == 0
    if not levels.highest_sub_scale:
        return tables._replace(mins=_HALVES if has_min else _NO_MIN)
    if has_min:
        return tables._replace(scales=_SIGNED_BYTES, mins=-_SIGNED_BYTES, d=_HALVES, dmin=_HALVES)
    # The record has a signed byte, or above that byte a count from the lowest sub-block scale.
    is_signed = levels.lowest_sub_scale == _SIGNED_BYTES.min()
    counted = np.repeat(_BYTES + levels.lowest_sub_scale, 2**record.UNSIGNED_BIT).astype(F32)
    return tables._replace(scales=_SIGNED_BYTES if is_signed else counted, d=_HALVES)


def _tables_of_codebook(format_: i_quants.Format) -> _Tables:
    book = format_.book
    is_negative = _BYTES[:, None] >> np.arange(8) & 1
    if book.signs == EVEN_SIGNS:
        is_negative[:, 7] = is_negative[:, :7].sum(axis=1) % 2
    unit = format_.points.grid_map[0] / book.lowest_level
    return _Tables(
        sub_block=book.sub_block,
        levels=(format_.grid / unit).astype(F32).ravel(),
        scales=(2 * _BYTES + 1).astype(F32),
        d=_HALVES,
        dimensions=book.dimensions,
        signs=(1 - 2 * is_negative).astype(F32).ravel(),
        shift=book.shift,
        shift_span=book.shift_span or 8,
    )


@kernel
def _decode(source: Array, moves: Array, super_block_bytes: int, tables: _Tables, out: Array) -> None:
    fields, spare = on_stack(RECORD, np.int32), on_stack(TILE, np.int32)
    tile_bytes = LANES * super_block_bytes
    for tile in range((source.size + tile_bytes - 1) // tile_bytes):
        start = tile * tile_bytes
        load_record(pointer(source, start), source.size - start, moves, super_block_bytes, fields, spare)
        for lane in range(LANES):
            own, weights = pointer(fields, lane), pointer(out, tile * TILE + lane * SUPER_BLOCK)
            d, dmin = tables.d[own[record.D * LANES]], tables.dmin[own[record.DMIN * LANES]]
            for number in range(SUPER_BLOCK // tables.sub_block):
                scale = d * tables.scales[own[(record.SCALES + number) * LANES]]
                min_ = dmin * tables.mins[own[(record.MINS + number) * LANES]]
                if tables.dimensions:
                    _decode_points(own, number * tables.sub_block, tables, scale, weights)
                else:
                    _decode_codes(own, number * tables.sub_block, tables, scale, min_, weights)


@inline
def _decode_codes(fields: Pointer, first: int, tables: _Tables, scale: float, min_: float, out: Pointer) -> None:
    """Of the sub-block that starts at weight `first`. `fields` is its lane of the record."""
    levels = pointer(tables.levels, 0)
    for start in range(first, first + tables.sub_block, 4):
        word = fields[(record.CODES + (start >> 2)) * LANES]
        for byte in range(4):
            out[start + byte] = scale * levels[word >> 8 * byte & 0xFF] + min_


@inline
def _decode_points(fields: Pointer, first: int, tables: _Tables, scale: float, out: Pointer) -> None:
    """Likewise. Each eight weights are one point, or two."""
    for start in range(first, first + tables.sub_block, 8):
        if tables.dimensions == 8:
            point = fields[(record.CODES + (start >> 3)) * LANES]
            low = 8 * (point >> record.NUMBER_BIT & _NUMBER_MASK)
            high, signs = low + 4, point & 0xFF
        else:
            point = fields[(record.CODES + (start >> 2)) * LANES]
            following = fields[(record.CODES + (start >> 2) + 1) * LANES]
            low, high = 4 * (point >> record.NUMBER_BIT), 4 * (following >> record.NUMBER_BIT)
            signs = point & 0xF | (following & 0xF) << 4
        first_of_span = fields[(record.CODES + ((start & -tables.shift_span) >> 3)) * LANES]
        shift = tables.shift * (1 - 2 * (first_of_span >> record.SHIFT_BIT))
        store(out, start, (load(tables.levels, low, 4) + shift) * scale * load(tables.signs, 8 * signs, 4))
        store(out, start + 4, (load(tables.levels, high, 4) + shift) * scale * load(tables.signs, 8 * signs + 4, 4))
