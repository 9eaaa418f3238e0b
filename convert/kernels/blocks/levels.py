"""The levels of the types that round each weight by itself, and the scale and min that suit one sub-block.

Each trial fixes the levels by stretching the sub-block's range over them in its own way. Least squares then gives the
best scale and min for those levels, and their error. In ggml, `make_qx_quants` and `make_qkx2_quants` do this job.
"""

from typing import Any, NamedTuple

import numpy as np
from gguf.quants import IQ4_NL

from convert.arrays import Array
from convert.kernels.bits import inline
from convert.kernels.blocks.tile import LANES, inverse, nearest, nearest_from, rounded, row, set_row
from convert.kernels.simd import Pointer, full, less, magnitude, maximum, minimum, multiply_add, where

# One polynomial finds the nearest level, except within 4% of a gap from the middle between two. The other misses
# each level by less than a half, so that rounding makes it exact.
_DEGREE = 5


def _polynomial_through(inputs: Array, outputs: Array) -> tuple[np.float32, ...]:
    return tuple(np.polyfit(inputs, outputs, _DEGREE).astype(np.float32))


# IQ4's levels are unevenly spaced. Polynomials through them run in SIMD lanes on any CPU, as a table would not.
_CURVE, _CODES = np.array(IQ4_NL.kvalues), np.arange(len(IQ4_NL.kvalues))
_CODE_OF_VALUE = _polynomial_through((_CURVE[:-1] + _CURVE[1:]) / 2, _CODES[:-1] + 0.5)
_LEVEL_OF_CODE = _polynomial_through(_CODES, _CURVE)


class Levels(NamedTuple):
    """The values that a type can express. One compilation serves all types."""

    sub_block: int  # weights that share a scale
    lowest: int  # level; a negative one means that there is no min
    highest: int
    # The range of sub-block scales and mins. 0 to 0: the type has no super-blocks, and each scale and min is F16.
    lowest_sub_scale: int = 0
    highest_sub_scale: int = 0
    is_curved: bool = False  # if so, the levels are IQ4's, and else all whole numbers


class Fit(NamedTuple):
    """The scale and min that were fitted to one sub-block in each lane."""

    scale: Any
    min_: Any
    mean_level: Any  # weighted. If the scale is changed, the best min moves by this much of the change
    weight: Any  # of the whole sub-block
    error: Any


@inline
def _polynomial(coefficients: tuple[np.float32, ...], value: Any) -> Any:
    """Of six coefficients, the highest power's first. It goes by pairs, which need not wait for each other."""
    high = multiply_add(value, full(LANES, coefficients[0]), full(LANES, coefficients[1]))
    middle = multiply_add(value, full(LANES, coefficients[2]), full(LANES, coefficients[3]))
    low = multiply_add(value, full(LANES, coefficients[4]), full(LANES, coefficients[5]))
    square = value * value
    return multiply_add(multiply_add(high, square, middle), square, low)


@inline
def nearest_code(value: Any, lowest: Any, highest: Any, is_curved: bool) -> Any:
    """The number of the nearest level, counted from the lowest."""
    if not is_curved:
        return nearest(value, lowest, highest) - lowest
    return rounded(_polynomial(_CODE_OF_VALUE, minimum(maximum(value, lowest), highest)))


@inline
def nearest_level(origin: Any, value: Any, lowest: Any, highest: Any, is_curved: bool) -> Any:
    """Less `origin`, which is a whole number."""
    if not is_curved:
        return nearest_from(origin, value, lowest, highest)
    return rounded(_polynomial(_LEVEL_OF_CODE, nearest_code(value, lowest, highest, is_curved))) - origin


@inline
def ends(values: Pointer, first: int, levels: Levels) -> Any:
    """The two values that trials pin to levels: least and greatest, or zero and the one farthest from it."""
    least = greatest = row(values, first)
    for number in range(first + 1, first + levels.sub_block):
        least, greatest = minimum(least, row(values, number)), maximum(greatest, row(values, number))
    if levels.lowest < 0:
        return full(LANES, 0), where(less(magnitude(least), magnitude(greatest)), greatest, least)
    if levels.highest_sub_scale:  # K-quants can only subtract
        return minimum(least, 0), greatest
    return least, greatest


@inline
def emphasise(values: Pointer, weights: Pointer, first: int, levels: Levels, emphasis: float) -> None:
    """Weigh large values more. Plain least squares shrinks them, which costs a model more than the error shows."""
    total = full(LANES, 0)
    for number in range(first, first + levels.sub_block):
        total = total + magnitude(row(values, number))
    factor = inverse(total) * (emphasis * levels.sub_block)
    for number in range(first, first + levels.sub_block):
        weight = row(weights, number)
        set_row(weights, number, multiply_add(magnitude(row(values, number)) * factor, weight, weight))


@inline
def _spread(values: Pointer, weights: Pointer, first: int, levels: Levels) -> Any:
    """The total weight, the weighted mean, and the weighted sum of squares around it."""
    total = moment = squares = full(LANES, 0)
    for number in range(first, first + levels.sub_block):
        total = total + row(weights, number)
        moment = multiply_add(row(weights, number), row(values, number), moment)
    mean = moment / total
    for number in range(first, first + levels.sub_block):
        distance = row(values, number) - mean
        squares = multiply_add(distance * row(weights, number), distance, squares)
    return total, mean, squares


@inline
def _trial(
    values: Pointer, weights: Pointer, first: int, levels: Levels, slope: Any, intercept: Any, spread: Any
) -> Fit:
    """The best fit for the levels nearest to slope * value + intercept."""
    total, mean, squares = spread
    # Levels count from the mean's, or the sums would cancel where one weight outweighs the rest.
    lowest, highest = full(LANES, levels.lowest), full(LANES, levels.highest)
    centre = nearest_level(full(LANES, 0), multiply_add(mean, slope, intercept), lowest, highest, levels.is_curved)
    level_sum = level_squares = products = full(LANES, 0)
    for number in range(first, first + levels.sub_block):
        value = row(values, number)
        level = nearest_level(centre, multiply_add(value, slope, intercept), lowest, highest, levels.is_curved)
        weighted = level * row(weights, number)
        level_sum = level_sum + weighted
        level_squares = multiply_add(weighted, level, level_squares)
        products = multiply_add(weighted, value, products)
    shift = level_sum / total
    mean_level = centre + shift
    variance = level_squares - level_sum * shift
    covariance = products - level_sum * mean

    pull = total * mean_level
    scale = (covariance + pull * mean) / maximum(variance + pull * mean_level, 1e-30)
    min_ = full(LANES, 0)
    if levels.lowest == 0:
        # Where all levels are alike, any scale fits.
        free_scale = where(less(total * 1e-9, variance), covariance / variance, inverse(slope))
        free_min = mean - free_scale * mean_level
        is_allowed = less(free_min, 0 if levels.highest_sub_scale else np.inf)
        scale, min_ = where(is_allowed, free_scale, scale), where(is_allowed, free_min, 0)
    bias = scale * mean_level + min_ - mean
    error = squares + scale * (scale * variance - covariance * 2) + total * bias * bias
    return Fit(scale, min_, mean_level, total, error - squares * 1e-6)  # surely no more than the true one


@inline
def best_fit(values: Pointer, weights: Pointer, first: int, levels: Levels, trials: Array) -> Fit:
    """Each row of `trials` gives the levels of the sub-block's two ends. A last trial starts from the best of those."""
    start, stop = ends(values, first, levels)
    spread = _spread(values, weights, first, levels)
    per_level = inverse(stop - start)
    total, mean, squares = spread
    margin = squares * 1e-6 + total * mean * mean * 1e-12  # rounding noise must not pick the winner
    best = Fit(scale=full(LANES, 0), min_=start, mean_level=full(LANES, 0), weight=total, error=full(LANES, np.inf))
    for number in range(len(trials) + 1):
        if number < len(trials):
            slope = per_level * (trials[number, 1] - trials[number, 0])
            intercept = full(LANES, trials[number, 0]) - start * slope
        else:
            slope = inverse(best.scale)
            intercept = best.min_ * slope * -1
        fit = _trial(values, weights, first, levels, slope, intercept, spread)
        is_better = less(fit.error + margin, best.error)
        best = Fit(
            where(is_better, fit.scale, best.scale),
            where(is_better, fit.min_, best.min_),
            where(is_better, fit.mean_level, best.mean_level),
            fit.weight,
            where(is_better, fit.error, best.error),
        )
    return best


@inline
def true_error(values: Pointer, weights: Pointer, first: int, levels: Levels, scale: Any, min_: Any) -> Any:
    """The weighted squared error of the sub-block as it would decode."""
    lowest, highest = full(LANES, levels.lowest), full(LANES, levels.highest)
    slope, negated, error = inverse(scale), scale * -1, full(LANES, 0)
    for number in range(first, first + levels.sub_block):
        value = row(values, number) - min_
        level = nearest_level(full(LANES, 0), value * slope, lowest, highest, levels.is_curved)
        miss = multiply_add(level, negated, value)
        error = multiply_add(miss * row(weights, number), miss, error)
    return error
