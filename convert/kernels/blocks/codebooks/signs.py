"""The signs that IQ2 and IQ3 store apart from their points."""

from typing import Any

import numpy as np

from convert.kernels.bits import inline
from convert.kernels.blocks import record
from convert.kernels.blocks.codebooks.codebook import EVEN_SIGNS, Codebook
from convert.kernels.blocks.codebooks.points import Workspace
from convert.kernels.blocks.tile import BLOCK, LANES, row, set_row
from convert.kernels.simd import Pointer, astype, full, less, magnitude, minimum, view, where

_ABOVE_CODES = -(1 << record.NUMBER_BIT)


@inline
def take_signs(work: Workspace, book: Codebook, first: int) -> Any:
    """Leave the magnitudes of eight values, and return their signs as bits.

    Where those must be even and are not, the cheapest weight gets the wrong sign, and so a negative magnitude.
    """
    signs = is_odd = flipped = astype(full(LANES, 0), np.int32)
    total, least = full(LANES, 0), full(LANES, np.inf)
    for number in range(8):
        value = row(work.values, first + number)
        is_negative = view(value, np.int32) >> 31 & 1
        signs, is_odd = signs | is_negative << number, is_odd ^ is_negative
        total = total + magnitude(value)
        set_row(work.values, first + number, magnitude(value))
    if book.signs != EVEN_SIGNS:
        return signs
    for number in range(8):
        size = row(work.values, first + number)
        cost = row(work.weights, first + number) * size * (size + total / 8)  # it misses by its size and a level
        flipped = where(less(cost, least), is_odd << number, flipped)
        least = minimum(cost, least)
    for number in range(8):
        sign_bit = flipped >> number << 31
        set_row(work.values, first + number, view(row(work.values, first + number), np.int32) | sign_bit)
    return signs ^ flipped


@inline
def record_signs(signs: Pointer, book: Codebook, out: Pointer) -> None:
    """They take the place of the points' codes. `signs` has a row for each eight weights."""
    for number in range(BLOCK // book.dimensions):
        first = number * book.dimensions
        own = row(signs, first // 8) >> first % 8
        set_row(out, record.CODES + number, row(out, record.CODES + number) & _ABOVE_CODES | own)
