"""The levels of the types that round each weight by itself."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convert.kernels.bits import inline
from convert.kernels.blocks.tile import LANES, nearest, nearest_from, rounded
from convert.kernels.simd import full, maximum, minimum, multiply_add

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
