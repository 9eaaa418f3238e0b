"""From a record to the bytes of a type, by its layout."""

from collections import Counter
from functools import cache

import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import Array
from convert.kernels.bits import inline
from convert.kernels.blocks import record
from convert.kernels.blocks.tile import LANES, TILE, row, set_row, transpose
from convert.kernels.simd import Pointer, load, pointer, store, view

# Where the bits of each type go. A layout lists the record's bits in the order of 256 weights' bytes, lowest first.

_BITS = np.arange(record.ROWS * 32).reshape(record.ROWS, 32)
# Each of these has a row of bits for each weight, point or group.
_CODES = _BITS[record.CODES : record.SCALES].reshape(256, 8)
_POINTS = _BITS[record.CODES : record.SCALES]
_SCALES = _BITS[record.SCALES : record.OFFSETS]
_UNSIGNED_SCALES = _SCALES[:, record.UNSIGNED_BIT :]
_OFFSETS = _BITS[record.OFFSETS : record.SCALE_UNIT]
_SCALE_UNIT = _BITS[record.SCALE_UNIT, :16]
_OFFSET_UNIT = _BITS[record.OFFSET_UNIT, :16]

_NUMBERS_OF_8 = _POINTS[:32, record.NUMBER_BIT :]  # of points of 8 weights
_NUMBERS_OF_4 = _POINTS[:, record.NUMBER_BIT :]
_SIGNS_OF_8 = _POINTS[:32, :8]
_SIGNS_OF_4 = _POINTS[:, :4].reshape(32, 8)  # of two points together
_SHIFTS = _POINTS[:32, record.SHIFT_BIT]


def _in_turn(count: int, *fields: Array) -> Array:
    """The first of `count` equal shares of each field, then the second of each, and so on."""
    return np.hstack([field.reshape(count, -1) for field in fields])


def _interleaved(fields: Array, span: int) -> Array:
    """Fields that lie `span` apart share a byte."""
    width = fields.shape[1]
    return fields.reshape(-1, 8 // width, span, width).swapaxes(1, 2)


def _blocks_of_32(*fields: Array) -> list[Array]:
    return [_in_turn(8, _SCALES[:8, :16], *fields, _interleaved(_CODES[:, :4], span=16))]


# Six bits each. The last four scales and offsets keep their top bits above the first four.
_Q4_K_FACTORS = [
    _SCALE_UNIT,
    _OFFSET_UNIT,
    _in_turn(4, _SCALES[:4, :6], _SCALES[4:8, 4:6]),
    _in_turn(4, _OFFSETS[:4, :6], _OFFSETS[4:8, 4:6]),
    _in_turn(4, _SCALES[4:8, :4], _OFFSETS[4:8, :4]),
]

LAYOUTS: dict[Type, list[Array]] = {
    Type.Q4_0: _blocks_of_32(),
    Type.Q4_1: _blocks_of_32(_OFFSETS[:8, :16]),
    Type.Q5_0: _blocks_of_32(_CODES[:, 4]),
    Type.Q5_1: _blocks_of_32(_OFFSETS[:8, :16], _CODES[:, 4]),
    Type.Q2_K: [
        _in_turn(16, _SCALES[:, :4], _OFFSETS[:, :4]),
        _interleaved(_CODES[:, :2], span=32),
        _SCALE_UNIT,
        _OFFSET_UNIT,
    ],
    Type.Q3_K: [
        _interleaved(_CODES[:, 2:3], span=32),
        _interleaved(_CODES[:, :2], span=32),
        _interleaved(_UNSIGNED_SCALES[:, :4], span=8),
        _interleaved(_UNSIGNED_SCALES[:, 4:6], span=4),
        _SCALE_UNIT,
    ],
    Type.Q4_K: [*_Q4_K_FACTORS, _interleaved(_CODES[:, :4], span=32)],
    Type.Q5_K: [*_Q4_K_FACTORS, _interleaved(_CODES[:, 4:5], span=32), _interleaved(_CODES[:, :4], span=32)],
    Type.Q6_K: [
        _interleaved(_CODES[:, :4], span=64),
        _interleaved(_CODES[:, 4:6], span=32),
        _SCALES[:, :8],
        _SCALE_UNIT,
    ],
    Type.IQ4_NL: _blocks_of_32(),
    Type.IQ4_XS: [
        _SCALE_UNIT,
        _UNSIGNED_SCALES[:8, 4:6],
        _UNSIGNED_SCALES[:8, :4],
        _interleaved(_CODES[:, :4], span=16),
    ],
    Type.IQ1_S: [_SCALE_UNIT, _NUMBERS_OF_8[:, :8], _in_turn(8, _NUMBERS_OF_8[:, 8:11], _SCALES[:8, :3], _SHIFTS[::4])],
    Type.IQ1_M: [
        _NUMBERS_OF_8[:, :8],
        _in_turn(32, _NUMBERS_OF_8[:, 8:11], _SHIFTS),
        _in_turn(4, _SCALES[:, :3], _SCALE_UNIT),
    ],
    # Where seven signs are stored, the eighth makes the negative ones even.
    Type.IQ2_XXS: [_SCALE_UNIT, _in_turn(8, _NUMBERS_OF_8[:, :8], _SIGNS_OF_8[:, :7], _SCALES[:8, :4])],
    Type.IQ2_XS: [_SCALE_UNIT, _in_turn(32, _NUMBERS_OF_8[:, :9], _SIGNS_OF_8[:, :7]), _SCALES[:, :4]],
    Type.IQ2_S: [_SCALE_UNIT, _NUMBERS_OF_8[:, :8], _SIGNS_OF_8, _NUMBERS_OF_8[:, 8:10], _SCALES[:, :4]],
    Type.IQ3_XXS: [_SCALE_UNIT, _NUMBERS_OF_4[:, :8], _in_turn(8, _SIGNS_OF_4[:, :7], _SCALES[:8, :4])],
    Type.IQ3_S: [_SCALE_UNIT, _NUMBERS_OF_4[:, :8], _NUMBERS_OF_4[:, 8], _SIGNS_OF_4, _SCALES[:8, :4]],
}


# From a record to the bytes of a type, by its layout.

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
