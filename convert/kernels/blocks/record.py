"""The record of a tile's codes and scales, and its packing into ggml's structs, such as `block_q4_K`, and back.

A record is rows of 32-bit words, with a lane for each super-block. A type's layout lists the record's bits in the order
of a super-block's bytes, lowest first.
"""

from collections import Counter
from functools import cache

import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import Array
from convert.kernels.bits import inline
from convert.kernels.blocks.tile import LANES, TILE, Batch, row, set_row, transpose
from convert.kernels.simd import Pointer, cast_pointer, load, pointer, store, view
from convert.tensor_types import Q2_0

# These are the first rows of each kind.
# From levels, four codes to a word. From a codebook, a word for each point.
CODES = 0
# A row for each sub-block, with the bits of an F16 number, or a sub-block scale or min.
SCALES = 64
MINS = 80
# The bits of an F16 number each.
D = 96
DMIN = 97

_ROWS = 98
RECORD = _ROWS * LANES

# The lowest byte has a sub-block scale with its sign. From this bit on, it is counted from the lowest one.
UNSIGNED_BIT = 8
# The lowest bits of a point say which weights are negative. Then come its number, and whether it is shifted down.
NUMBER_BIT = 16
SHIFT_BIT = 30

OVERRUN = 32  # bytes that `store_tile` may write past a tile's end

_BITS = np.arange(_ROWS * 32).reshape(_ROWS, 32)
# Each of these has a row of bits for each weight, point or sub-block.
_CODES = _BITS[CODES:SCALES].reshape(256, 8)
_POINTS = _BITS[CODES:SCALES]
_SCALES = _BITS[SCALES:MINS]
_UNSIGNED_SCALES = _SCALES[:, UNSIGNED_BIT:]
_MINS = _BITS[MINS:D]
_D = _BITS[D, :16]
_DMIN = _BITS[DMIN, :16]

_NUMBERS_OF_8 = _POINTS[:32, NUMBER_BIT:]  # of points of 8 weights
_NUMBERS_OF_4 = _POINTS[:, NUMBER_BIT:]
_SIGNS_OF_8 = _POINTS[:32, :8]
_SIGNS_OF_4 = _POINTS[:, :4].reshape(32, 8)  # of two points together
_SHIFTS = _POINTS[:32, SHIFT_BIT]


def _in_turn(count: int, *fields: Array) -> Array:
    """The first of `count` equal shares of each field, then the second of each, and so on."""
    return np.hstack([field.reshape(count, -1) for field in fields])


def _interleaved(fields: Array, span: int) -> Array:
    """Fields that lie `span` apart share a byte."""
    width = fields.shape[1]
    return fields.reshape(-1, 8 // width, span, width).swapaxes(1, 2)


def _blocks_of_32(*fields: Array) -> list[Array]:
    """Eight blocks, each with its own F16 scale."""
    return [_in_turn(8, _SCALES[:8, :16], *fields, _interleaved(_CODES[:, :4], span=16))]


# Six bits each. The last four scales and mins keep their top bits above the first four (`get_scale_min_k4`).
_Q4_K_FACTORS = [
    _D,
    _DMIN,
    _in_turn(4, _SCALES[:4, :6], _SCALES[4:8, 4:6]),
    _in_turn(4, _MINS[:4, :6], _MINS[4:8, 4:6]),
    _in_turn(4, _SCALES[4:8, :4], _MINS[4:8, :4]),
]

_LAYOUTS: dict[Type, list[Array]] = {
    Type.Q1_0: [_in_turn(2, _SCALES[:2, :16], _CODES[:, :1])],
    Q2_0: [_in_turn(4, _SCALES[:4, :16], _CODES[:, :2])],
    Type.Q4_0: _blocks_of_32(),
    Type.Q4_1: _blocks_of_32(_MINS[:8, :16]),
    Type.Q5_0: _blocks_of_32(_CODES[:, 4]),
    Type.Q5_1: _blocks_of_32(_MINS[:8, :16], _CODES[:, 4]),
    Type.Q8_0: [_in_turn(8, _SCALES[:8, :16], _CODES)],
    Type.MXFP4: [_in_turn(8, _SCALES[:8, :8], _interleaved(_CODES[:, :4], span=16))],
    Type.NVFP4: [_in_turn(4, _SCALES[:, :8], _interleaved(_CODES[:, :4], span=8))],
    Type.Q2_K: [
        _in_turn(16, _SCALES[:, :4], _MINS[:, :4]),
        _interleaved(_CODES[:, :2], span=32),
        _D,
        _DMIN,
    ],
    Type.Q3_K: [
        _interleaved(_CODES[:, 2:3], span=32),
        _interleaved(_CODES[:, :2], span=32),
        _interleaved(_UNSIGNED_SCALES[:, :4], span=8),
        _interleaved(_UNSIGNED_SCALES[:, 4:6], span=4),
        _D,
    ],
    Type.Q4_K: [*_Q4_K_FACTORS, _interleaved(_CODES[:, :4], span=32)],
    Type.Q5_K: [*_Q4_K_FACTORS, _interleaved(_CODES[:, 4:5], span=32), _interleaved(_CODES[:, :4], span=32)],
    Type.Q6_K: [
        _interleaved(_CODES[:, :4], span=64),
        _interleaved(_CODES[:, 4:6], span=32),
        _SCALES[:, :8],
        _D,
    ],
    Type.IQ4_NL: _blocks_of_32(),
    Type.IQ4_XS: [
        _D,
        _UNSIGNED_SCALES[:8, 4:6],
        _UNSIGNED_SCALES[:8, :4],
        _interleaved(_CODES[:, :4], span=16),
    ],
    Type.IQ1_S: [_D, _NUMBERS_OF_8[:, :8], _in_turn(8, _NUMBERS_OF_8[:, 8:11], _SCALES[:8, :3], _SHIFTS[::4])],
    Type.IQ1_M: [
        _NUMBERS_OF_8[:, :8],
        _in_turn(32, _NUMBERS_OF_8[:, 8:11], _SHIFTS),
        _in_turn(4, _SCALES[:, :3], _D),
    ],
    # Where seven signs are stored, the eighth makes the negative ones even.
    Type.IQ2_XXS: [_D, _in_turn(8, _NUMBERS_OF_8[:, :8], _SIGNS_OF_8[:, :7], _SCALES[:8, :4])],
    Type.IQ2_XS: [_D, _in_turn(32, _NUMBERS_OF_8[:, :9], _SIGNS_OF_8[:, :7]), _SCALES[:, :4]],
    Type.IQ2_S: [_D, _NUMBERS_OF_8[:, :8], _SIGNS_OF_8, _NUMBERS_OF_8[:, 8:10], _SCALES[:, :4]],
    Type.IQ3_XXS: [_D, _NUMBERS_OF_4[:, :8], _in_turn(8, _SIGNS_OF_4[:, :7], _SCALES[:8, :4])],
    Type.IQ3_S: [_D, _NUMBERS_OF_4[:, :8], _NUMBERS_OF_4[:, 8], _SIGNS_OF_4, _SCALES[:8, :4]],
}


@cache
def moves_of(type_: Type) -> Array:
    """Bits that go from one word to another by the same distance go together.

    A row has the record's word, the super-block's word, the shifts to the right and to the left, and the mask.
    """
    masks: Counter[tuple[int, int, int, int]] = Counter()
    for position, bit in enumerate(np.concatenate([field.ravel() for field in _LAYOUTS[type_]]).tolist()):
        (source, source_bit), (target, target_bit) = divmod(bit, 32), divmod(position, 32)
        distance = target_bit - source_bit
        masks[source, target, max(0, -distance), max(0, distance)] += 1 << target_bit
    return np.array([(*move, mask) for move, mask in masks.items()], np.uint32)


@inline
def store_tile(batch: Batch, tile: int, record: Pointer, spare: Pointer) -> None:
    """Pack the record into its place in the batch's output. `spare` has room for a tile."""
    moves, size = batch.moves, batch.super_block_bytes
    out = pointer(batch.out, tile * LANES * size)
    by_word, by_lane = spare, pointer(spare, TILE // 2)
    for number in range(len(moves)):
        move = pointer(moves, 5 * number)
        source, target, right, left, mask = move[0], move[1], move[2], move[3], move[4]
        bits = view(row(record, source), np.uint32) >> right << left
        set_row(by_word, target, bits & mask | view(row(by_word, target), np.uint32) & ~mask)
    words = (size + 31) // 32 * 8
    transpose(by_word, 0, by_lane, 0, words, LANES)
    for lane in range(LANES):
        for word in range(0, words, 8):  # what passes a super-block's end is overwritten by the next
            store(out, lane * size + 4 * word, load(by_lane, lane * words + word, 8))


@inline
def load_record(source: Pointer, available: int, moves: Array, size: int, record: Pointer, spare: Pointer) -> None:
    """Unpack a tile from super-blocks of `size` bytes. Lanes past the `available` bytes get values of no meaning."""
    by_word, by_lane = spare, pointer(spare, TILE // 2)
    words = (size + 31) // 32 * 8
    for lane in range(LANES):
        lane_bytes = cast_pointer(pointer(by_lane, lane * words), np.uint8)
        for index in range(min(size, available - lane * size)):
            lane_bytes[index] = source[lane * size + index]
    transpose(by_lane, 0, by_word, 0, LANES, words)
    for index in range(RECORD):
        record[index] = 0
    for number in range(len(moves)):
        move = pointer(moves, 5 * number)
        field, word, right, left, mask = move[0], move[1], move[2], move[3], move[4]
        bits = (view(row(by_word, word), np.uint32) & mask) >> left << right
        set_row(record, field, bits | view(row(record, field), np.uint32))
