"""K-quants, and the other types that round each weight by itself."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL

from convert.arrays import F32, Array
from convert.kernels.bits import float_from_bits, inline, kernel
from convert.kernels.blocks import record
from convert.kernels.blocks.batch import Batch, load_tile, store_tile, tile_count
from convert.kernels.blocks.record import RECORD
from convert.kernels.blocks.search import (
    Grid,
    best_fit,
    curve_through,
    emphasise,
    ends,
    inverse,
    nearest_code,
    true_error,
)
from convert.kernels.blocks.tile import (
    BLOCK,
    LANES,
    LARGEST_HALF,
    SMALLEST_HALF,
    TILE,
    half_bits,
    nearest,
    nearest_half,
    row,
    set_row,
)
from convert.kernels.simd import Pointer, any_lane, astype, full, less, magnitude, maximum, minimum, on_stack, where

# From the fitted scales and offsets of a tile to those that its type can store, judged by their true error.
#
# Arrays of fits and of results have a row for each group: first the scales, then the offsets from row OFFSETS on.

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


# The kernel for grids: weights to levels, scales and offsets, tile by tile.

_FACTOR_ROWS = 2 * OFFSETS
_FACTORS = _FACTOR_ROWS * LANES
_FITS = (FIT_ERRORS + 16) * LANES


@inline
def _record_codes(values: Pointer, grid: Grid, factors: Pointer, units: Any, out: Pointer) -> None:
    lowest, highest = full(LANES, grid.lowest), full(LANES, grid.highest)
    for group in range(BLOCK // grid.group):
        slope, offset = inverse(row(factors, group) * units[0]), row(factors, OFFSETS + group) * units[1]
        for first in range(group * grid.group, (group + 1) * grid.group, 4):
            word = astype(full(LANES, 0), np.int32)
            for byte in range(4):
                code = nearest_code((row(values, first + byte) - offset) * slope, lowest, highest, grid.curve)
                word = word | astype(code, np.int32) << 8 * byte
            set_row(out, record.CODES + first // 4, word)


@inline
def _record_factors(grid: Grid, factors: Pointer, units: Any, out: Pointer) -> None:
    for number in range(_FACTOR_ROWS):
        if grid.highest_multiple:
            multiple = astype(row(factors, number), np.int32)
            word = multiple & 0xFF | (multiple - grid.lowest_multiple) << record.UNSIGNED_BIT
        else:
            word = half_bits(row(factors, number))
        set_row(out, record.SCALES + number, word)
    set_row(out, record.SCALE_UNIT, half_bits(units[0]))
    set_row(out, record.OFFSET_UNIT, half_bits(units[1]) ^ 0x8000)  # it is stored to be subtracted


@kernel
def quantise(batch: Batch, grid: Grid, trials: Array, emphasis: float, attempts: int) -> Any:
    """Return the largest magnitude."""
    values, weights, spare = on_stack(TILE, np.float32), on_stack(TILE, np.float32), on_stack(TILE, np.float32)
    chosen, fits = on_stack(_FACTORS, np.float32), on_stack(_FITS, np.float32)
    tried, out = on_stack(_FACTORS, np.float32), on_stack(RECORD, np.int32)
    peak = np.uint32(0)
    for tile in range(tile_count(batch)):
        peak = max(peak, load_tile(batch, tile, spare, values, weights))
        fit_error = full(LANES, 0)
        for group in range(BLOCK // grid.group):
            emphasise(values, weights, group * grid.group, grid, emphasis)
            fit = best_fit(values, weights, group * grid.group, grid, trials)
            set_row(fits, group, fit.scale)
            set_row(fits, OFFSETS + group, fit.offset)
            set_row(fits, MEAN_LEVELS + group, fit.mean_level)
            set_row(fits, GROUP_WEIGHTS + group, fit.weight)
            set_row(fits, FIT_ERRORS + group, fit.error)
            fit_error = fit_error + fit.error
        units = full(LANES, 1), full(LANES, 1)
        if grid.highest_multiple:
            units = to_multiples(values, weights, grid, fits, fit_error, attempts, tried, chosen)
        else:
            to_halves(values, weights, grid, fits, attempts, chosen)
        _record_codes(values, grid, chosen, units, out)
        _record_factors(grid, chosen, units, out)
        store_tile(batch, tile, out, spare)
    return float_from_bits(peak)


# Each type that rounds weights one by one: its grid, and the trials that search it.

# How much more a value of average size weighs than zero. An importance matrix leaves less to guess.
_PLAIN_EMPHASIS = 0.8
_GUIDED_EMPHASIS = 0.3
_SLIGHT_EMPHASIS = 0.1  # more lets an unimportant outlier decide a scale that no other group shares
_GOLDEN_RATIO = 0.618034
_IQ4_GRID = Grid(group=32, lowest=IQ4_NL.kvalues[0], highest=IQ4_NL.kvalues[-1], curve=curve_through(IQ4_NL.kvalues))


class Search(NamedTuple):
    """Trials put each end of a group up to `inward` levels inside the grid's end, or `outward` levels beyond it."""

    trials: int
    inward: float
    outward: float
    attempts: int = 1  # at rounding: the fewest for a block's units, or the most for a group's own F16 numbers
    emphasis: float | None = None  # in place of the usual one
    favours_symmetry: bool = False  # where two trials fit exactly, all groups then get scales of one size


@dataclass(frozen=True)
class Format:
    grid: Grid
    plain: Search
    guided: Search  # with an importance matrix

    @property
    def overflow(self) -> float:
        """The least magnitude that F16 scales and offsets cannot be sure to reach."""
        grid = self.grid
        return LARGEST_HALF * max(1, -grid.lowest) * max(1, -grid.lowest_multiple, grid.highest_multiple)

    def quantise(self, batch: Batch, *, is_uniform: bool) -> float:
        search, emphasis = (self.plain, _PLAIN_EMPHASIS) if is_uniform else (self.guided, _GUIDED_EMPHASIS)
        emphasis = search.emphasis or emphasis
        return float(quantise(batch, self.grid, _trials(self.grid, search), emphasis, search.attempts))


FORMATS = {
    Type.Q4_0: Format(
        Grid(group=32, lowest=-8, highest=7),
        plain=Search(trials=5, inward=0.7, outward=1),
        guided=Search(trials=16, inward=1.8, outward=1.3),
    ),
    Type.Q5_0: Format(
        Grid(group=32, lowest=-16, highest=15),
        plain=Search(trials=5, inward=2, outward=1),
        guided=Search(trials=16, inward=3, outward=1.3, emphasis=_SLIGHT_EMPHASIS),
    ),
    Type.Q4_1: Format(
        Grid(group=32, lowest=0, highest=15),
        plain=Search(trials=5, inward=0.8, outward=0.6),
        guided=Search(trials=20, inward=1.2, outward=1.5, attempts=9, emphasis=_SLIGHT_EMPHASIS),
    ),
    Type.Q5_1: Format(
        Grid(group=32, lowest=0, highest=31),
        plain=Search(trials=5, inward=1.2, outward=0.6),
        guided=Search(trials=20, inward=1.8, outward=1, attempts=9, emphasis=_SLIGHT_EMPHASIS),
    ),
    Type.Q2_K: Format(
        Grid(group=16, lowest=0, highest=3, lowest_multiple=0, highest_multiple=15),
        plain=Search(trials=6, inward=0.2, outward=0.6),
        guided=Search(trials=12, inward=0.3, outward=1.2, attempts=2),
    ),
    Type.Q3_K: Format(
        Grid(group=16, lowest=-4, highest=3, lowest_multiple=-32, highest_multiple=31),
        plain=Search(trials=6, inward=1, outward=0.8),
        guided=Search(trials=18, inward=1.3, outward=1.3, attempts=4, favours_symmetry=True),
    ),
    Type.Q4_K: Format(
        Grid(group=32, lowest=0, highest=15, lowest_multiple=0, highest_multiple=63),
        plain=Search(trials=12, inward=0.9, outward=0.6),
        guided=Search(trials=16, inward=1.2, outward=1),
    ),
    Type.Q5_K: Format(
        Grid(group=32, lowest=0, highest=31, lowest_multiple=0, highest_multiple=63),
        plain=Search(trials=10, inward=1.2, outward=0.5),
        guided=Search(trials=14, inward=1.4, outward=0.8),
    ),
    Type.Q6_K: Format(
        Grid(group=16, lowest=-32, highest=31, lowest_multiple=-128, highest_multiple=127),
        plain=Search(trials=10, inward=4, outward=0.5),
        guided=Search(trials=12, inward=4, outward=1),
    ),
    Type.IQ4_NL: Format(
        _IQ4_GRID,
        plain=Search(trials=5, inward=12, outward=12),
        guided=Search(trials=8, inward=20, outward=22, emphasis=_SLIGHT_EMPHASIS),
    ),
    Type.IQ4_XS: Format(
        _IQ4_GRID._replace(lowest_multiple=-32, highest_multiple=31),
        plain=Search(trials=5, inward=12, outward=12),
        guided=Search(trials=6, inward=20, outward=22),
    ),
}


@cache
def _trials(grid: Grid, search: Search) -> Array:
    """Each row gives the levels of a group's two ends: first as in plain rounding, then spread over the range."""
    rounded = (0, 0)
    # Weights that were quantised before, and symmetrically, fit exactly if one level goes unused.
    one_level_unused = (0, -1)
    numbers = np.arange(search.trials - 2)
    # Steps of the golden ratio scatter one end over its range, whatever the other does.
    scattered = numbers * _GOLDEN_RATIO + 0.25
    even = (numbers + 0.5) / len(numbers)
    spread = np.stack([scattered, even], axis=1) % 1 * (search.inward + search.outward) - search.inward
    plain = [one_level_unused, rounded] if search.favours_symmetry else [rounded, one_level_unused]
    beyond = np.vstack([*plain, spread])
    if grid.curve:  # its two sides differ, so every other trial turns the group over
        sides = np.resize([grid.lowest, grid.highest], search.trials)
        beyond[1] = rounded
        return np.stack([0 * sides, sides + beyond[:, 1] * np.sign(sides)], axis=1).astype(F32)
    if grid.lowest < 0:  # there is no offset, so the first end stays at zero
        ends, outwards = (0, grid.lowest), (0, -1)
    else:
        ends, outwards = (0, grid.highest), (-1, 1)
    return np.array(ends + beyond * outwards, F32)
