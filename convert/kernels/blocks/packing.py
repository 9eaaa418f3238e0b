"""From a record to the bytes of a type, by its layout."""

from collections import Counter
from functools import cache

import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import Array
from convert.kernels.bits import inline
from convert.kernels.blocks.layouts import LAYOUTS
from convert.kernels.blocks.tile import LANES, TILE, row, set_row, transpose
from convert.kernels.simd import Pointer, load, pointer, store, view

OVERRUN = 32  # bytes that `pack` may write past a tile's end


@cache
def moves_of(type_: Type) -> Array:
    """Bits that go from one word to another by the same distance go together.

    A row has the record's word, the block's word, the shifts to the right and to the left, and the mask.
    """
    masks: Counter[tuple[int, int, int, int]] = Counter()
    for position, bit in enumerate(np.concatenate([field.ravel() for field in LAYOUTS[type_]]).tolist()):
        (source, source_bit), (target, target_bit) = divmod(bit, 32), divmod(position, 32)
        distance = target_bit - source_bit
        masks[source, target, max(0, -distance), max(0, distance)] += 1 << target_bit
    return np.array([(*move, mask) for move, mask in masks.items()], np.uint32)


@inline
def pack(record: Pointer, moves: Array, size: int, spare: Pointer, out: Pointer) -> None:
    """`size` is the bytes of 256 weights, and `spare` has room for a tile."""
    by_word, by_block = spare, pointer(spare, TILE // 2)
    for number in range(len(moves)):
        move = pointer(moves, 5 * number)
        source, target, right, left, mask = move[0], move[1], move[2], move[3], move[4]
        bits = view(row(record, source), np.uint32) >> right << left
        set_row(by_word, target, bits & mask | view(row(by_word, target), np.uint32) & ~mask)
    words = (size + 31) // 32 * 8
    transpose(by_word, 0, by_block, 0, words, LANES)
    for lane in range(LANES):
        for word in range(0, words, 8):  # what passes a block's end is overwritten by the next block
            store(out, lane * size + 4 * word, load(by_block, lane * words + word, 8))
