"""The scale and offset that suit one group, before either is rounded.

A weight decodes as scale * level + offset. Each trial fixes the levels by stretching the group's range over the
grid in its own way. Least squares then gives the best scale and offset for those levels, and their error.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convert.arrays import Array
from convert.kernels.bits import inline
from convert.kernels.blocks.tile import LANES, nearest, nearest_from, rounded, row, set_row
from convert.kernels.simd import Pointer, full, less, magnitude, maximum, minimum, multiply_add, where

# The levels of the types that round each weight by itself.

# One polynomial finds the nearest level, except within 4% of a step from the middle between two. The other misses
# each level by less than a half, so that rounding makes it exact.
_DEGREE = 5


class Curve(NamedTuple):
    """Levels that are unevenly spaced, as two polynomials. Those run in SIMD lanes on any CPU, as a table would not."""

    code_of_value: tuple[np.float32, ...]
    level_of_code: tuple[np.float32, ...]


class Grid(NamedTuple):
    """The values that a type can express. One compilation serves all grids with a curve, and one all others."""

    group: int  # weights that share a scale
    lowest: int  # level; a negative one means that there is no offset
    highest: int
    # Scales and offsets are whole multiples, in this range, of their block's two F16 units. 0 to 0: they are F16.
    lowest_multiple: int = 0
    highest_multiple: int = 0
    curve: Curve | None = None  # without one, every whole number is a level


def curve_through(levels: Sequence[int]) -> Curve:
    codes, values = np.arange(len(levels)), np.array(levels)
    between = (values[:-1] + values[1:]) / 2
    code_of_value = np.polyfit(between, codes[:-1] + 0.5, _DEGREE)
    level_of_code = np.polyfit(codes, values, _DEGREE)
    return Curve(tuple(code_of_value.astype(np.float32)), tuple(level_of_code.astype(np.float32)))


@inline
def _polynomial(coefficients: tuple[np.float32, ...], value: Any) -> Any:
    """Of six coefficients, the highest power's first. It goes by pairs, which need not wait for each other."""
    high = multiply_add(value, full(LANES, coefficients[0]), full(LANES, coefficients[1]))
    middle = multiply_add(value, full(LANES, coefficients[2]), full(LANES, coefficients[3]))
    low = multiply_add(value, full(LANES, coefficients[4]), full(LANES, coefficients[5]))
    square = value * value
    return multiply_add(multiply_add(high, square, middle), square, low)


@inline
def nearest_code(value: Any, lowest: Any, highest: Any, curve: Curve | None) -> Any:
    """The number of the nearest level, counted from the lowest."""
    if curve is None:
        return nearest(value, lowest, highest) - lowest
    return rounded(_polynomial(curve.code_of_value, minimum(maximum(value, lowest), highest)))


@inline
def nearest_level(origin: Any, value: Any, lowest: Any, highest: Any, curve: Curve | None) -> Any:
    """Less `origin`, which is a whole number."""
    if curve is None:
        return nearest_from(origin, value, lowest, highest)
    return rounded(_polynomial(curve.level_of_code, nearest_code(value, lowest, highest, curve))) - origin


# The scale and offset that suit one group, before either is rounded.

_NEGLIGIBLE = 1e-12  # far below what the smallest F16 scale can express


class Fit(NamedTuple):
    """The scale and offset that were fitted to one group in each lane."""

    scale: Any
    offset: Any
    mean_level: Any  # weighted. If the scale is changed, the best offset moves by this much of the change
    weight: Any  # of the whole group
    error: Any


@inline
def inverse(scale: Any) -> Any:
    return where(less(magnitude(scale), _NEGLIGIBLE), full(LANES, 0), full(LANES, 1) / scale)


@inline
def ends(values: Pointer, first: int, grid: Grid) -> Any:
    """The two values that trials pin to levels: least and greatest, or zero and the one farthest from it."""
    least = greatest = row(values, first)
    for number in range(first + 1, first + grid.group):
        least, greatest = minimum(least, row(values, number)), maximum(greatest, row(values, number))
    if grid.lowest < 0:
        return full(LANES, 0), where(less(magnitude(least), magnitude(greatest)), greatest, least)
    if grid.highest_multiple:  # K types can only subtract
        return minimum(least, 0), greatest
    return least, greatest


@inline
def emphasise(values: Pointer, weights: Pointer, first: int, grid: Grid, emphasis: float) -> None:
    """Weigh large values more. Plain least squares shrinks them, which costs a model more than the error shows."""
    total = full(LANES, 0)
    for number in range(first, first + grid.group):
        total = total + magnitude(row(values, number))
    factor = inverse(total) * (emphasis * grid.group)
    for number in range(first, first + grid.group):
        weight = row(weights, number)
        set_row(weights, number, multiply_add(magnitude(row(values, number)) * factor, weight, weight))


@inline
def _spread(values: Pointer, weights: Pointer, first: int, grid: Grid) -> Any:
    """The total weight, the weighted mean, and the weighted sum of squares around it."""
    total = moment = squares = full(LANES, 0)
    for number in range(first, first + grid.group):
        total = total + row(weights, number)
        moment = multiply_add(row(weights, number), row(values, number), moment)
    mean = moment / total
    for number in range(first, first + grid.group):
        distance = row(values, number) - mean
        squares = multiply_add(distance * row(weights, number), distance, squares)
    return total, mean, squares


@inline
def _trial(values: Pointer, weights: Pointer, first: int, grid: Grid, slope: Any, intercept: Any, spread: Any) -> Fit:
    """The best fit for the levels nearest to slope * value + intercept."""
    total, mean, squares = spread
    # Levels count from the mean's, or the sums would cancel where one weight outweighs the rest.
    lowest, highest = full(LANES, grid.lowest), full(LANES, grid.highest)
    centre = nearest_level(full(LANES, 0), multiply_add(mean, slope, intercept), lowest, highest, grid.curve)
    levels = level_squares = products = full(LANES, 0)
    for number in range(first, first + grid.group):
        value = row(values, number)
        level = nearest_level(centre, multiply_add(value, slope, intercept), lowest, highest, grid.curve)
        weighted = level * row(weights, number)
        levels = levels + weighted
        level_squares = multiply_add(weighted, level, level_squares)
        products = multiply_add(weighted, value, products)
    shift = levels / total
    mean_level = centre + shift
    variance = level_squares - levels * shift
    covariance = products - levels * mean

    pull = total * mean_level
    scale = (covariance + pull * mean) / maximum(variance + pull * mean_level, 1e-30)
    offset = full(LANES, 0)
    if grid.lowest == 0:
        # Where all levels are alike, any scale fits.
        free_scale = where(less(total * 1e-9, variance), covariance / variance, inverse(slope))
        free_offset = mean - free_scale * mean_level
        is_allowed = less(free_offset, 0 if grid.highest_multiple else np.inf)
        scale, offset = where(is_allowed, free_scale, scale), where(is_allowed, free_offset, 0)
    bias = scale * mean_level + offset - mean
    error = squares + scale * (scale * variance - covariance * 2) + total * bias * bias
    return Fit(scale, offset, mean_level, total, error - squares * 1e-6)  # surely no more than the true one


@inline
def best_fit(values: Pointer, weights: Pointer, first: int, grid: Grid, trials: Array) -> Fit:
    """Each row of `trials` gives the levels of the group's two ends. A last trial starts from the best of those."""
    start, stop = ends(values, first, grid)
    spread = _spread(values, weights, first, grid)
    per_level = inverse(stop - start)
    total, mean, squares = spread
    margin = squares * 1e-6 + total * mean * mean * 1e-12  # rounding noise must not pick the winner
    best = Fit(scale=full(LANES, 0), offset=start, mean_level=full(LANES, 0), weight=total, error=full(LANES, np.inf))
    for number in range(len(trials) + 1):
        if number < len(trials):
            slope = per_level * (trials[number, 1] - trials[number, 0])
            intercept = full(LANES, trials[number, 0]) - start * slope
        else:
            slope = inverse(best.scale)
            intercept = best.offset * slope * -1
        fit = _trial(values, weights, first, grid, slope, intercept, spread)
        is_better = less(fit.error + margin, best.error)
        best = Fit(
            where(is_better, fit.scale, best.scale),
            where(is_better, fit.offset, best.offset),
            where(is_better, fit.mean_level, best.mean_level),
            fit.weight,
            where(is_better, fit.error, best.error),
        )
    return best


@inline
def true_error(values: Pointer, weights: Pointer, first: int, grid: Grid, scale: Any, offset: Any) -> Any:
    """The weighted squared error of the group as it would decode."""
    lowest, highest = full(LANES, grid.lowest), full(LANES, grid.highest)
    slope, negated, error = inverse(scale), scale * -1, full(LANES, 0)
    for number in range(first, first + grid.group):
        value = row(values, number) - offset
        level = nearest_level(full(LANES, 0), value * slope, lowest, highest, grid.curve)
        miss = multiply_add(level, negated, value)
        error = multiply_add(miss * row(weights, number), miss, error)
    return error
