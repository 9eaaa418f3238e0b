"""Error feedback within a slab, which is one super-block of each row. The lanes of a tile then share their columns.

Columns take turns. Each is rounded after the errors of those before it have been fed into it, as in GPTQ.
`convert/layerwise/rounding/gptq.py` makes the slabs, and carries errors from one to the next.
"""

from typing import Any, NamedTuple

from convert.arrays import Array
from convert.kernels.bits import inline
from convert.kernels.blocks.tile import LANES, SUPER_BLOCK, TILE, row, set_row, transpose
from convert.kernels.simd import Pointer, full, multiply_add, pointer

# In any order of columns, those of one sub-block, and those of one point of a codebook, must follow each other.
GROUPS = (SUPER_BLOCK, 64, 32, 16, 8)


class Feedback(NamedTuple):
    order: Array  # the column that has each turn
    shares: Array  # [turn, earlier turn]: how much of that one's error is added to this one's weight


@inline
def first_column(feedback: Feedback, turn: int, size: int) -> int:
    """Of the group of this size whose turn it is."""
    return int(feedback.order[turn]) // size * size


@inline
def feed(values: Pointer, errors: Pointer, feedback: Feedback, since: int, turn: int, count: int) -> None:
    """Add the errors of the turns from `since` up to `turn` to the weights of the next `count` turns."""
    for first in range(turn, turn + count, 4):  # four sums need not wait for each other
        shares, columns = pointer(feedback.shares, first * SUPER_BLOCK), pointer(feedback.order, first)
        a, b, c, d = row(values, columns[0]), row(values, columns[1]), row(values, columns[2]), row(values, columns[3])
        for earlier in range(since, turn):
            error = row(errors, earlier)
            a = multiply_add(error, full(LANES, shares[earlier]), a)
            b = multiply_add(error, full(LANES, shares[earlier + SUPER_BLOCK]), b)
            c = multiply_add(error, full(LANES, shares[earlier + 2 * SUPER_BLOCK]), c)
            d = multiply_add(error, full(LANES, shares[earlier + 3 * SUPER_BLOCK]), d)
        set_row(values, columns[0], a)
        set_row(values, columns[1], b)
        set_row(values, columns[2], c)
        set_row(values, columns[3], d)


@inline
def fed(values: Pointer, errors: Pointer, feedback: Feedback, since: int, turn: int) -> Any:
    """The same for one weight, which is returned and not stored."""
    value, shares = row(values, feedback.order[turn]), pointer(feedback.shares, turn * SUPER_BLOCK)
    for earlier in range(since, turn):
        value = multiply_add(row(errors, earlier), full(LANES, shares[earlier]), value)
    return value


@inline
def store_decoded(decoded: Pointer, tile: int, out: Array) -> None:
    transpose(decoded, 0, pointer(out, 0), tile * TILE, SUPER_BLOCK, LANES)
