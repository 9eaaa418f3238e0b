"""The codebooks of IQ1, IQ2 and IQ3, and the search for points, signs and scales."""

from typing import Any, NamedTuple

import numpy as np

from convert.arrays import Array
from convert.kernels.bits import inline
from convert.kernels.blocks import record
from convert.kernels.blocks.record import NUMBER_BIT, SHIFT_BIT
from convert.kernels.blocks.search import inverse
from convert.kernels.blocks.tile import BLOCK, LANES, nearest, row, set_row, transpose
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

# A codebook's shape, and the table that names the few points worth trying for any weights.
#
# A point gives each of its weights a code, and a code stands for a level. Rounding the weights one by one gives a cell,
# which is seldom a point. The table lists the points nearest to each cell.

NO_SIGNS = 0  # the levels have their own
FREE_SIGNS = 1  # the levels are magnitudes, and each weight has a sign
EVEN_SIGNS = 2  # likewise, but an even number of each eight weights is negative


class Codebook(NamedTuple):
    """A weight is its level times its group's scale, which is an odd multiple of its block's F16 unit."""

    dimensions: int  # weights in a point
    group: int  # weights that share a scale
    multiples: int  # how many odd ones there are
    signs: int
    highest_code: int
    lowest_level: float
    step: float  # from one level to the next
    longer_last_step: float = 0.0  # by this much
    shift: float = 0.0  # all levels move up or down by this
    shift_span: int = 0  # weights that move the same way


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
    words = (codes << 16 // dimensions * np.arange(dimensions)).sum(axis=1) | np.arange(points) << NUMBER_BIT
    table: Array = words.astype(np.int32)[np.concatenate(nearest)]
    return table


def _sums(distances: Array) -> Array:
    """For every choice of one code in each dimension. The first dimension changes most slowly."""
    total: Array = distances[0]
    for each in distances[1:]:
        total = (total[:, None] + each).reshape(-1, total.shape[-1])
    return total


# The points that suit one group at a given scale.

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


# The scale that suits one group: first any, and then one that its block can store.

_CANDIDATES = 8  # for each point. More gain less than trying further scales does


@inline
def free_scale(work: Workspace, book: Codebook, first: int, trials: Array) -> Any:
    """Each trial starts from a share of the group's root mean square plus a share of its peak, and is then fitted."""
    weight = energy = peak = full(LANES, 0)
    for number in range(first, first + book.group):
        value = row(work.values, number)
        weight = weight + row(work.weights, number)
        energy = multiply_add(row(work.weights, number) * value, value, energy)
        peak = maximum(peak, magnitude(value))
    typical = square_root(energy / weight)
    best = least = full(LANES, 0)
    for number in range(len(trials)):
        start = typical * trials[number, 0] + peak * trials[number, 1]
        sums = choose_points(work, book, first, start, _CANDIDATES, work.tried)
        scale = maximum(sums.products / sums.squares, 0)
        error = relative_error(sums, scale)
        best = where(less(error, least), scale, best)
        least = minimum(error, least)
    return best


@inline
def best_multiple(work: Workspace, book: Codebook, first: int, scale: Any, unit: Any, count: int) -> Any:
    """Among the `count` odd multiples of `unit` that lie around `scale`."""
    start = nearest((scale / unit - count) * 0.5, full(LANES, 0), full(LANES, book.multiples - count))
    best, least = full(LANES, 1), full(LANES, np.inf)
    for step in range(count):
        multiple = (start + step) * 2 + 1
        sums = choose_points(work, book, first, multiple * unit, _CANDIDATES, work.tried)
        error = relative_error(sums, multiple * unit)
        best = where(less(error, least), multiple, best)
        least = minimum(error, least)
    return best


# The signs that IQ2 and IQ3 store apart from their points.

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
