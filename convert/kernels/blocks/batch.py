"""What one call of a search works through, tile by tile. No tile leaves the cache between its steps."""

from typing import Any, NamedTuple

import numpy as np

from convert.arrays import BF16, F16, F32, Array
from convert.kernels.bits import float_from_bits, inline, magnitude_bits, widen
from convert.kernels.blocks.packing import pack
from convert.kernels.blocks.tile import BLOCK, LANES, TILE, transpose
from convert.kernels.simd import Pointer, cast_pointer, pointer

SOURCE_KINDS = {BF16: 0, F16: 1, F32: 2}


class Batch(NamedTuple):
    source: Array  # as bytes, so that one compilation serves every kind
    source_kind: int
    weight_count: int
    guide: Array  # from `guide_from`
    moves: Array  # from `moves_of`
    block_bytes: int  # of 256 weights
    out: Array  # with room for whole tiles, and the overrun


@inline
def tile_count(batch: Batch) -> int:
    return (batch.weight_count + TILE - 1) // TILE


@inline
def _widen_into(source: Pointer, start: int, count: int, out: Pointer) -> None:
    for index in range(count):
        out[index] = widen(source[start + index])


@inline
def load_tile(batch: Batch, tile: int, spare: Pointer, values: Pointer, weights: Pointer) -> Any:
    """Fill the values and their weights, with zeros after the last value. Return the largest magnitude's bits."""
    start, source = tile * TILE, pointer(batch.source, 0)
    count = min(TILE, batch.weight_count - start)
    if batch.source_kind == 0:
        _widen_into(cast_pointer(source, np.uint16), start, count, spare)
    elif batch.source_kind == 1:
        _widen_into(cast_pointer(source, np.int16), start, count, spare)
    else:
        _widen_into(cast_pointer(source, np.float32), start, count, spare)
    for index in range(count, TILE):
        spare[index] = float_from_bits(np.uint32(0))
    peak = np.uint32(0)
    for index in range(TILE):
        peak = max(peak, magnitude_bits(spare[index]))
    transpose(spare, 0, values, 0, LANES, BLOCK)
    transpose(pointer(batch.guide, 0), start % (batch.guide.size - TILE), weights, 0, LANES, BLOCK)
    return peak


@inline
def store_tile(batch: Batch, tile: int, record: Pointer, spare: Pointer) -> None:
    pack(record, batch.moves, batch.block_bytes, spare, pointer(batch.out, tile * LANES * batch.block_bytes))
