"""From the fitted scales and offsets of a tile to those that its type can store, judged by their true error.

Arrays of fits and of results have a row for each group: first the scales, then the offsets from row OFFSETS on.
"""

from typing import Any

import numpy as np

from convert.kernels.bits import inline
from convert.kernels.blocks.grid import Grid
from convert.kernels.blocks.search import ends, inverse, true_error
from convert.kernels.blocks.tile import BLOCK, LANES, SMALLEST_HALF, nearest, nearest_half, row, set_row
from convert.kernels.simd import Pointer, any_lane, full, less, magnitude, maximum, minimum, where

OFFSETS = 16
# In fits only:
MEAN_LEVELS = 32
GROUP_WEIGHTS = 48
FIT_ERRORS = 64

_PLAIN_CHOICES = 3
_HARMLESS_ROUNDING = 1.05  # the factor by which F16 may raise a group's error before other numbers are tried
_MOST_ATTEMPTS = 32
_RETRY_FACTOR = 2  # by which rounding must raise a block's error for each further pair of units to be tried


@inline
def _choice(grid: Grid, number: int, fit: Any, start: Any, stop: Any) -> Any:
    """A scale and an offset: as fitted, by the group's ends in two ways, and then as fitted with ever fewer levels."""
    scale, offset = fit
    if number >= _PLAIN_CHOICES:  # each rounds differently, and one may be lucky
        span = scale * grid.highest + offset - nearest_half(offset)
        scale = maximum(span / (grid.highest + _PLAIN_CHOICES - number), SMALLEST_HALF)
    elif number and grid.lowest < 0:
        other_end = -grid.highest if grid.lowest + grid.highest == -1 else grid.highest
        scale, offset = stop / (grid.lowest if number == 1 else other_end), start
    elif number:  # the second time, the offset surely rounds down, and the scale makes up for that
        offset = start if number == 1 else nearest_half(start - magnitude(start) / 1024)
        scale = (stop - offset) / grid.highest
    return nearest_half(scale), nearest_half(offset)


@inline
def to_halves(values: Pointer, weights: Pointer, grid: Grid, fits: Pointer, attempts: int, out: Pointer) -> None:
    """Rounding can spoil a fit where the error is tiny, so other choices compete with it."""
    for group in range(BLOCK // grid.group):
        first = group * grid.group
        start, stop = ends(values, first, grid)
        least, enough = full(LANES, np.inf), full(LANES, 0)
        for number in range(_PLAIN_CHOICES + attempts - 1):
            if number == _PLAIN_CHOICES:
                enough = row(fits, FIT_ERRORS + group) * _HARMLESS_ROUNDING
            if not any_lane(less(enough, least)):
                break
            scale, offset = _choice(grid, number, (row(fits, group), row(fits, OFFSETS + group)), start, stop)
            error = true_error(values, weights, first, grid, scale, offset)
            # A group that is done stays so, or its bytes would depend on its neighbours.
            is_better = less(error, where(less(enough, least), least, 0))
            least = where(is_better, error, least)
            set_row(out, group, where(is_better, scale, row(out, group)))
            set_row(out, OFFSETS + group, where(is_better, offset, row(out, OFFSETS + group)))


@inline
def _unit(fits: Pointer, first: int, count: int, multiple: float) -> Any:
    """The F16 number whose multiples best match these rows, if the largest of them is `multiple` times it."""
    peak = row(fits, first)
    for number in range(first + 1, first + count):
        peak = where(less(magnitude(peak), magnitude(row(fits, number))), row(fits, number), peak)
    per_unit, bound = inverse(peak) * multiple, full(LANES, abs(multiple))
    products = squares = full(LANES, 0)
    for number in range(count):
        whole = nearest(row(fits, first + number) * per_unit, bound * -1, bound)
        weighted = whole * row(fits, GROUP_WEIGHTS + number)
        products = products + weighted * row(fits, first + number)
        squares = squares + weighted * whole
    exact = products / maximum(squares, 1e-30)
    unit = nearest_half(exact)
    # Among subnormals, rounding down would cut the peak off.
    step = where(less(exact, 0), full(LANES, -SMALLEST_HALF), SMALLEST_HALF)
    return where(less(magnitude(unit), magnitude(exact) * 0.99), nearest_half(unit + step), unit)


@inline
def _multiples(values: Pointer, weights: Pointer, grid: Grid, fits: Pointer, units: Any, out: Pointer) -> Any:
    """Try the multiples on both sides of each scale and offset. Return the block's error."""
    scale_unit, offset_unit = units
    per_scale, per_offset = inverse(scale_unit), inverse(offset_unit)
    lowest, highest = full(LANES, grid.lowest_multiple), full(LANES, grid.highest_multiple)
    total = full(LANES, 0)
    for group in range(BLOCK // grid.group):
        best_scale = best_offset = full(LANES, 0)
        least = full(LANES, np.inf)
        for choice in range(2 if grid.lowest < 0 else 4):
            # Almost half a step down or up, so that rounding gives the multiple on that side.
            scale_nudge = (choice % 2 - 0.5) * 0.999
            offset_nudge = (choice // 2 - 0.5) * 0.999
            multiple = nearest(row(fits, group) * per_scale + scale_nudge, lowest, highest)
            scale = multiple * scale_unit
            wanted = row(fits, OFFSETS + group) + (row(fits, group) - scale) * row(fits, MEAN_LEVELS + group)
            offset_multiple = nearest(wanted * per_offset + offset_nudge, full(LANES, 0), highest)
            error = true_error(values, weights, group * grid.group, grid, scale, offset_multiple * offset_unit)
            is_better = less(error, least)
            least = minimum(error, least)
            best_scale = where(is_better, multiple, best_scale)
            best_offset = where(is_better, offset_multiple, best_offset)
        set_row(out, group, best_scale)
        set_row(out, OFFSETS + group, best_offset)
        total = total + least
    return total


@inline
def to_multiples(
    values: Pointer,
    weights: Pointer,
    grid: Grid,
    fits: Pointer,
    fit_error: Any,
    attempts: int,
    spare: Pointer,
    out: Pointer,
) -> Any:
    """Fill `out` with multiples, and return their two units. The offsets' unit is negative."""
    groups = BLOCK // grid.group
    farthest = grid.lowest_multiple or grid.highest_multiple
    best_units = full(LANES, 0), full(LANES, 0)
    least, enough = full(LANES, np.inf), full(LANES, 0)
    for attempt in range(min(_MOST_ATTEMPTS, abs(farthest) // 2 + 1)):
        multiple = farthest - attempt * np.sign(farthest)
        units = _unit(fits, 0, groups, multiple), _unit(fits, OFFSETS, groups, multiple)
        error = _multiples(values, weights, grid, fits, units, spare)
        # A block that is done stays so, or its bytes would depend on its neighbours.
        is_better = less(error, where(less(enough, least), least, 0))
        least = where(is_better, error, least)
        best_units = where(is_better, units[0], best_units[0]), where(is_better, units[1], best_units[1])
        for number in range(2 * OFFSETS):
            set_row(out, number, where(is_better, row(spare, number), row(out, number)))
        if attempt + 1 >= attempts:
            enough = maximum(enough, fit_error) * _RETRY_FACTOR
        if not any_lane(less(enough, least)):
            break
    return best_units
