"""The points that suit one group at a given scale."""

from typing import Any, NamedTuple

import numpy as np

from convert.kernels.bits import inline
from convert.kernels.blocks.codebooks.codebook import Codebook
from convert.kernels.blocks.record import SHIFT_BIT
from convert.kernels.blocks.search import inverse
from convert.kernels.blocks.tile import LANES, nearest, row, set_row, transpose
from convert.kernels.simd import Pointer, astype, full, less, load, maximum, minimum, multiply_add, store, where

FETCHED = 8  # candidates that are fetched together
BUFFER = FETCHED * LANES  # words in each of a workspace's small buffers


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
        if rank % FETCHED == 0:
            for lane in range(LANES):
                store(work.fetched, lane * FETCHED, load(work.table, work.cells[lane] + rank, FETCHED))
            transpose(work.fetched, 0, work.candidates, 0, LANES, FETCHED)
        at = rank % FETCHED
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
def _add_sums(sums: Sums, work: Workspace, book: Codebook, first: int, point: Any, lowest: float) -> Sums:
    bits = 2 if book.dimensions == 8 else 4
    products, squares = sums
    step, last_step = full(LANES, book.step), full(LANES, book.step + book.longer_last_step)
    start, last_start = full(LANES, lowest), full(LANES, lowest - book.longer_last_step * (book.highest_code - 1))
    for dimension in range(book.dimensions):
        code = astype(point >> bits * dimension & (1 << bits) - 1, np.float32)
        level = maximum(multiply_add(code, step, start), multiply_add(code, last_step, last_start))
        weighted = level * row(work.weights, first + dimension)
        products = multiply_add(weighted, row(work.values, first + dimension), products)
        squares = multiply_add(weighted, level, squares)
    return Sums(products, squares)


@inline
def relative_error(sums: Sums, scale: Any) -> Any:
    """The weighted squared error, less that of zeros."""
    return (sums.squares * scale - sums.products * 2) * scale


@inline
def choose_points(work: Workspace, book: Codebook, first: int, scale: Any, count: int, points: Pointer) -> Sums:
    """Fill `points` with a row for each point of the group. Each is the best of `count` candidates."""
    slope, span = inverse(scale) / book.step, book.shift_span or book.group
    total = Sums(full(LANES, 0), full(LANES, 0))
    points_in_span, done = span // book.dimensions, 0
    for start in range(first, first + book.group, span):
        best, least = total, full(LANES, np.inf)
        for is_down in range(2 if book.shift_span else 1):
            lowest = book.lowest_level + (-book.shift if is_down else book.shift)
            sums = Sums(full(LANES, 0), full(LANES, 0))
            for number in range(points_in_span):
                _find_cells(work, book, start + number * book.dimensions, slope, full(LANES, -lowest / book.step))
                point = _best_candidate(work, book, count)
                sums = _add_sums(sums, work, book, start + number * book.dimensions, point, lowest)
                set_row(work.shifted, number, point | is_down << SHIFT_BIT)
            is_better = less(relative_error(sums, scale), least)
            least = minimum(relative_error(sums, scale), least)
            best = Sums(where(is_better, sums.products, best.products), where(is_better, sums.squares, best.squares))
            for number in range(points_in_span):
                set_row(points, done + number, where(is_better, row(work.shifted, number), row(points, done + number)))
        total = Sums(total.products + best.products, total.squares + best.squares)
        done += points_in_span
    return total
