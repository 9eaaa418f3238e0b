"""The codebooks of the I-quants, and the search for one sub-block's points, signs and scale.

ggml calls a codebook a grid (`iq2xxs_grid`, `iq3s_grid`, `iq1s_grid`). A point of it gives each of 4 or 8 weights a
code, and a code stands for a level. Rounding the weights one by one gives a cell, which is seldom a point. So a table
lists the points nearest to each cell, as ggml's `kneighbors_q2xs` does.
"""

from typing import Any, NamedTuple

import numpy as np

from convert.arrays import Array
from convert.kernels.bits import inline
from convert.kernels.blocks import record
from convert.kernels.blocks.tile import LANES, SUPER_BLOCK, inverse, nearest, row, set_row, transpose
from convert.kernels.simd import (
    Pointer,
    astype,
    full,
    less,
    load,
    magnitude,
    maximum,
    minimum,
    multiply_add,
    square_root,
    store,
    view,
    where,
)

NO_SIGNS = 0  # the levels have their own
FREE_SIGNS = 1  # the levels are magnitudes, and each weight has a sign
EVEN_SIGNS = 2  # likewise, but an even number of each eight weights is negative (`ksigns_iq2xs`)

_FETCHED = 8  # candidates that are fetched together
BUFFER = _FETCHED * LANES  # words in each of a workspace's small buffers

_CANDIDATES = 8  # for each point. More gain less than trying further scales does

_ABOVE_CODES = -(1 << record.NUMBER_BIT)


class Codebook(NamedTuple):
    """A weight is its level times its sub-block's scale, which is the super-block's `d` times an odd number."""

    dimensions: int  # weights in a point
    sub_block: int  # weights that share a scale
    sub_scales: int  # how many of those odd numbers there are
    signs: int
    highest_code: int
    lowest_level: float
    spacing: float  # from one level to the next
    wider_last_spacing: float = 0.0  # by this much
    shift: float = 0.0  # all levels move up or down by this (`IQ1S_DELTA`)
    shift_span: int = 0  # weights that move the same way


class Workspace(NamedTuple):
    values: Pointer  # a tile, without the signs that are stored apart
    weights: Pointer  # a tile
    roots: Pointer  # of the weights
    table: Pointer
    table_width: int
    # A code misses its weight by code * slope + intercept. There is a row for each dimension.
    slopes: Pointer
    intercepts: Pointer
    cells: Pointer
    fetched: Pointer
    candidates: Pointer
    shifted: Pointer  # the points for one direction of the shift
    tried: Pointer  # for points that are only tried


class Sums(NamedTuple):
    """Weighted. They give the error at any scale."""

    products: Any  # of levels and values
    squares: Any  # of levels


def nearest_points(codes: Array, count: int) -> Array:
    """For each cell, the `count` nearest of the points whose `codes` are given, the nearest first.

    A point is one word: its codes in the lowest 16 bits, and then its number.
    """
    points, dimensions = codes.shape
    every_code = np.arange(codes.max() + 1)
    distances = np.square(codes.T[:, None] - every_code[:, None]).astype(np.int32)  # [dimension, code, point]
    # The number in the lowest digits settles ties, so that every CPU makes the same table.
    first_half = _sums(distances[: dimensions // 2]) * points + np.arange(points, dtype=np.int32)
    second_half = _sums(distances[dimensions // 2 :]) * points
    nearest = [np.sort(np.partition(each + second_half, count)[:, :count]) % points for each in first_half]
    words = (codes << 16 // dimensions * np.arange(dimensions)).sum(axis=1) | np.arange(points) << record.NUMBER_BIT
    table: Array = words.astype(np.int32)[np.concatenate(nearest)]
    return table


def _sums(distances: Array) -> Array:
    """For every choice of one code in each dimension. The first dimension changes most slowly."""
    total: Array = distances[0]
    for each in distances[1:]:
        total = (total[:, None] + each).reshape(-1, total.shape[-1])
    return total


@inline
def _add_miss(error: Any, word: Any, mask: int, slope: Any, intercept: Any) -> Any:
    miss = multiply_add(astype(word & mask, np.float32), slope, intercept)
    return multiply_add(miss, miss, error)


@inline
def _find_cells(work: Workspace, book: Codebook, first: int, slope: Any, intercept: Any) -> None:
    """value * slope + intercept is the code that a weight would like."""
    cell, place = full(LANES, 0), np.float32(1)
    zero, highest, base = full(LANES, 0), full(LANES, book.highest_code), full(LANES, book.highest_code + 1)
    # A code is masked and not shifted, so its slope makes up for its place in the word.
    per_place = np.float32(0.25 if book.dimensions == 8 else 0.0625)
    for dimension in range(book.dimensions):
        wanted = multiply_add(row(work.values, first + dimension), slope, intercept)
        cell = multiply_add(cell, base, nearest(wanted, zero, highest))
        root = row(work.roots, first + dimension)
        set_row(work.slopes, dimension, root * -place)
        set_row(work.intercepts, dimension, root * wanted)
        place *= per_place
    store(work.cells, 0, astype(cell * work.table_width, np.int32))


@inline
def _best_candidate(work: Workspace, book: Codebook, count: int) -> Any:
    """Among the first `count` points that the table gives for the cells. `count` is a multiple of 4."""
    bits = 2 if book.dimensions == 8 else 4
    best, least = row(work.cells, 0), full(LANES, np.inf)
    for rank in range(0, count, 4):
        if rank % _FETCHED == 0:
            for lane in range(LANES):
                store(work.fetched, lane * _FETCHED, load(work.table, work.cells[lane] + rank, _FETCHED))
            transpose(work.fetched, 0, work.candidates, 0, LANES, _FETCHED)
        at = rank % _FETCHED
        first = second = third = fourth = full(LANES, 0)  # four at a time fill the registers
        for dimension in range(book.dimensions):
            mask = ((1 << bits) - 1) << (bits * dimension)
            slope, intercept = row(work.slopes, dimension), row(work.intercepts, dimension)
            first = _add_miss(first, row(work.candidates, at), mask, slope, intercept)
            second = _add_miss(second, row(work.candidates, at + 1), mask, slope, intercept)
            third = _add_miss(third, row(work.candidates, at + 2), mask, slope, intercept)
            fourth = _add_miss(fourth, row(work.candidates, at + 3), mask, slope, intercept)
        errors = first, second, third, fourth
        for number in range(4):
            best = where(less(errors[number], least), row(work.candidates, at + number), best)
            least = minimum(errors[number], least)
    return best


@inline
def level_of(book: Codebook, point: Any, dimension: int, lowest: float) -> Any:
    bits = 2 if book.dimensions == 8 else 4
    spacing, last_spacing = full(LANES, book.spacing), full(LANES, book.spacing + book.wider_last_spacing)
    start, last_start = full(LANES, lowest), full(LANES, lowest - book.wider_last_spacing * (book.highest_code - 1))
    code = astype(point >> bits * dimension & (1 << bits) - 1, np.float32)
    return maximum(multiply_add(code, spacing, start), multiply_add(code, last_spacing, last_start))


@inline
def _add_sums(sums: Sums, work: Workspace, book: Codebook, first: int, point: Any, lowest: float) -> Sums:
    products, squares = sums
    for dimension in range(book.dimensions):
        level = level_of(book, point, dimension, lowest)
        weighted = level * row(work.weights, first + dimension)
        products = multiply_add(weighted, row(work.values, first + dimension), products)
        squares = multiply_add(weighted, level, squares)
    return Sums(products, squares)


@inline
def _relative_error(sums: Sums, scale: Any) -> Any:
    """The weighted squared error, less that of zeros."""
    return (sums.squares * scale - sums.products * 2) * scale


@inline
def choose_points(
    work: Workspace, book: Codebook, first: int, size: int, scale: Any, count: int, points: Pointer
) -> Sums:
    """Fill `points` with a row for each point of `size` weights. Each is the best of `count` candidates."""
    slope, span = inverse(scale) / book.spacing, book.shift_span or size
    total = Sums(full(LANES, 0), full(LANES, 0))
    points_in_span, done = span // book.dimensions, 0
    for start in range(first, first + size, span):
        best, least = total, full(LANES, np.inf)
        for is_down in range(2 if book.shift_span else 1):
            lowest = book.lowest_level + (-book.shift if is_down else book.shift)
            sums = Sums(full(LANES, 0), full(LANES, 0))
            for number in range(points_in_span):
                _find_cells(work, book, start + number * book.dimensions, slope, full(LANES, -lowest / book.spacing))
                point = _best_candidate(work, book, count)
                sums = _add_sums(sums, work, book, start + number * book.dimensions, point, lowest)
                set_row(work.shifted, number, point | is_down << record.SHIFT_BIT)
            is_better = less(_relative_error(sums, scale), least)
            least = minimum(_relative_error(sums, scale), least)
            best = Sums(where(is_better, sums.products, best.products), where(is_better, sums.squares, best.squares))
            for number in range(points_in_span):
                set_row(points, done + number, where(is_better, row(work.shifted, number), row(points, done + number)))
        total = Sums(total.products + best.products, total.squares + best.squares)
        done += points_in_span
    return total


@inline
def free_scale(work: Workspace, book: Codebook, first: int, trials: Array) -> Any:
    """Each trial starts from a share of the sub-block's root mean square plus a share of its peak, and is fitted."""
    weight = energy = peak = full(LANES, 0)
    for number in range(first, first + book.sub_block):
        value = row(work.values, number)
        weight = weight + row(work.weights, number)
        energy = multiply_add(row(work.weights, number) * value, value, energy)
        peak = maximum(peak, magnitude(value))
    typical = square_root(energy / weight)
    best = least = full(LANES, 0)
    for number in range(len(trials)):
        start = typical * trials[number, 0] + peak * trials[number, 1]
        sums = choose_points(work, book, first, book.sub_block, start, _CANDIDATES, work.tried)
        scale = maximum(sums.products / sums.squares, 0)
        error = _relative_error(sums, scale)
        best = where(less(error, least), scale, best)
        least = minimum(error, least)
    return best


@inline
def best_sub_scale(work: Workspace, book: Codebook, first: int, scale: Any, d: Any, count: int) -> Any:
    """The best of the `count` sub-block scales that, times `d`, lie around `scale`."""
    start = nearest((scale / d - count) * 0.5, full(LANES, 0), full(LANES, book.sub_scales - count))
    best, least = full(LANES, 1), full(LANES, np.inf)
    for number in range(count):
        sub_scale = (start + number) * 2 + 1
        sums = choose_points(work, book, first, book.sub_block, sub_scale * d, _CANDIDATES, work.tried)
        error = _relative_error(sums, sub_scale * d)
        best = where(less(error, least), sub_scale, best)
        least = minimum(error, least)
    return best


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
    for number in range(SUPER_BLOCK // book.dimensions):
        first = number * book.dimensions
        own = row(signs, first // 8) >> first % 8
        set_row(out, record.CODES + number, row(out, record.CODES + number) & _ABOVE_CODES | own)
