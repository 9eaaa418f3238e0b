"""K-quants (`block_q2_K` to `block_q6_K`), and the other types that round each weight by itself.

Those are the legacy quants (`block_q2_0` to `block_q5_1`) and the two I-quants without a codebook (`block_iq4_nl` and
`block_iq4_xs`, whose levels are `kvalues_iq4nl`). The kernel fits each sub-block, and then rounds the fitted scales and
mins to those that the type can store, judged by their true error.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL

from convert.arrays import F32, Array
from convert.kernels.bits import float_from_bits, inline, kernel
from convert.kernels.blocks import record
from convert.kernels.blocks.feedback import Feedback, fed, feed, first_column, store_decoded
from convert.kernels.blocks.levels import (
    Levels,
    best_fit,
    emphasise,
    ends,
    nearest_code,
    nearest_level,
    true_error,
)
from convert.kernels.blocks.record import RECORD, store_tile
from convert.kernels.blocks.tile import (
    LANES,
    LARGEST_HALF,
    SMALLEST_HALF,
    SUPER_BLOCK,
    TILE,
    Batch,
    half_bits,
    inverse,
    load_tile,
    nearest,
    nearest_half,
    row,
    set_row,
    tile_count,
)
from convert.kernels.simd import (
    Pointer,
    any_lane,
    astype,
    full,
    less,
    magnitude,
    maximum,
    minimum,
    multiply_add,
    on_stack,
    where,
)
from convert.tensor_types import Q2_0

# Fits and results have a row for each sub-block: first the scales, then the mins. These are their first rows.
_MINS = 16
# In fits only:
_MEAN_LEVELS = 32
_TOTAL_WEIGHTS = 48
_FIT_ERRORS = 64

_PLAIN_CHOICES = 3
_HARMLESS_ROUNDING = 1.05  # the factor by which F16 may raise a sub-block's error before other numbers are tried
_MOST_ATTEMPTS = 32
_ROUGH_TRIALS = 8
_RETRY_FACTOR = 2  # by which rounding must raise a super-block's error for each further `d` and `dmin` to be tried

_FACTOR_ROWS = 2 * _MINS
_FACTORS = _FACTOR_ROWS * LANES
_FITS = (_FIT_ERRORS + 16) * LANES

# How much more a value of average size weighs than zero. An imatrix leaves less to guess.
_PLAIN_EMPHASIS = 0.8
_IMATRIX_EMPHASIS = 0.3
_SLIGHT_EMPHASIS = 0.1  # more lets an unimportant outlier decide a scale that no other sub-block shares
_GOLDEN_RATIO = 0.618034
_IQ4_LEVELS = Levels(sub_block=32, lowest=IQ4_NL.kvalues[0], highest=IQ4_NL.kvalues[-1], is_curved=True)


class Search(NamedTuple):
    """Trials put each end of a sub-block up to `inward` levels inside the last level, or `outward` levels beyond it."""

    trials: int
    inward: float
    outward: float
    attempts: int = 1  # at rounding: the fewest for `d` and `dmin`, or the most for a sub-block's own F16 numbers
    emphasis: float | None = None  # in place of the usual one
    favours_symmetry: bool = False  # where two trials fit exactly, all sub-blocks then get scales of one size


@dataclass(frozen=True)
class Format:
    """A type's levels, and the trials that search them."""

    levels: Levels
    plain: Search
    with_imatrix: Search

    @property
    def overflow(self) -> float:
        """The least magnitude that F16 scales and mins cannot be sure to reach."""
        levels = self.levels
        return LARGEST_HALF * max(1, -levels.lowest) * max(1, -levels.lowest_sub_scale, levels.highest_sub_scale)

    def quantise(self, batch: Batch, *, is_uniform: bool) -> float:
        search, emphasis = (self.plain, _PLAIN_EMPHASIS) if is_uniform else (self.with_imatrix, _IMATRIX_EMPHASIS)
        emphasis = search.emphasis or emphasis
        return float(quantise(batch, self.levels, _trials(self.levels, search), emphasis, search.attempts))

    def quantise_slab(self, batch: Batch, feedback: Feedback, decoded: Array) -> float:
        trials = _trials(self.levels, self.with_imatrix)
        return float(quantise_slab(batch, self.levels, trials, feedback, decoded))


FORMATS = {
    Q2_0: Format(
        Levels(sub_block=64, lowest=-1, highest=2),
        plain=Search(trials=8, inward=0.2, outward=1.4),
        with_imatrix=Search(trials=12, inward=0.4, outward=2),
    ),
    Type.Q4_0: Format(
        Levels(sub_block=32, lowest=-8, highest=7),
        plain=Search(trials=5, inward=0.7, outward=1),
        with_imatrix=Search(trials=16, inward=1.8, outward=1.3),
    ),
    Type.Q5_0: Format(
        Levels(sub_block=32, lowest=-16, highest=15),
        plain=Search(trials=5, inward=2, outward=1),
        with_imatrix=Search(trials=16, inward=3, outward=1.3, emphasis=_SLIGHT_EMPHASIS),
    ),
    Type.Q4_1: Format(
        Levels(sub_block=32, lowest=0, highest=15),
        plain=Search(trials=5, inward=0.8, outward=0.6),
        with_imatrix=Search(trials=20, inward=1.2, outward=1.5, attempts=9, emphasis=_SLIGHT_EMPHASIS),
    ),
    Type.Q5_1: Format(
        Levels(sub_block=32, lowest=0, highest=31),
        plain=Search(trials=5, inward=1.2, outward=0.6),
        with_imatrix=Search(trials=20, inward=1.8, outward=1, attempts=9, emphasis=_SLIGHT_EMPHASIS),
    ),
    Type.Q2_K: Format(
        Levels(sub_block=16, lowest=0, highest=3, lowest_sub_scale=0, highest_sub_scale=15),
        plain=Search(trials=6, inward=0.2, outward=0.6),
        with_imatrix=Search(trials=12, inward=0.3, outward=1.2, attempts=2),
    ),
    Type.Q3_K: Format(
        Levels(sub_block=16, lowest=-4, highest=3, lowest_sub_scale=-32, highest_sub_scale=31),
        plain=Search(trials=6, inward=1, outward=0.8),
        with_imatrix=Search(trials=18, inward=1.3, outward=1.3, attempts=4, favours_symmetry=True),
    ),
    Type.Q4_K: Format(
        Levels(sub_block=32, lowest=0, highest=15, lowest_sub_scale=0, highest_sub_scale=63),
        plain=Search(trials=12, inward=0.9, outward=0.6),
        with_imatrix=Search(trials=16, inward=1.2, outward=1),
    ),
    Type.Q5_K: Format(
        Levels(sub_block=32, lowest=0, highest=31, lowest_sub_scale=0, highest_sub_scale=63),
        plain=Search(trials=10, inward=1.2, outward=0.5),
        with_imatrix=Search(trials=14, inward=1.4, outward=0.8),
    ),
    Type.Q6_K: Format(
        Levels(sub_block=16, lowest=-32, highest=31, lowest_sub_scale=-128, highest_sub_scale=127),
        plain=Search(trials=10, inward=4, outward=0.5),
        with_imatrix=Search(trials=12, inward=4, outward=1),
    ),
    Type.IQ4_NL: Format(
        _IQ4_LEVELS,
        plain=Search(trials=5, inward=12, outward=12),
        with_imatrix=Search(trials=8, inward=20, outward=22, emphasis=_SLIGHT_EMPHASIS),
    ),
    Type.IQ4_XS: Format(
        _IQ4_LEVELS._replace(lowest_sub_scale=-32, highest_sub_scale=31),
        plain=Search(trials=5, inward=12, outward=12),
        with_imatrix=Search(trials=6, inward=20, outward=22),
    ),
}


@cache
def _trials(levels: Levels, search: Search) -> Array:
    """Each row gives the levels of a sub-block's two ends: first as in plain rounding, then spread over the range."""
    rounded = (0, 0)
    # Weights that were quantised before, and symmetrically, fit exactly if one level goes unused.
    one_level_unused = (0, -1)
    numbers = np.arange(search.trials - 2)
    # Multiples of the golden ratio scatter one end over its range, whatever the other does.
    scattered = numbers * _GOLDEN_RATIO + 0.25
    even = (numbers + 0.5) / len(numbers)
    spread = np.stack([scattered, even], axis=1) % 1 * (search.inward + search.outward) - search.inward
    plain = [one_level_unused, rounded] if search.favours_symmetry else [rounded, one_level_unused]
    beyond = np.vstack([*plain, spread])
    if levels.is_curved or levels.highest > -levels.lowest > 0:
        # Its two sides differ, so every other trial turns the sub-block over.
        sides = np.resize([min(levels.lowest, -2), levels.highest], search.trials)
        beyond[1] = rounded
        return np.stack([0 * sides, sides + beyond[:, 1] * np.sign(sides)], axis=1).astype(F32)
    if levels.lowest < 0:  # there is no min, so the first end stays at zero
        ends, outwards = (0, levels.lowest), (0, -1)
    else:
        ends, outwards = (0, levels.highest), (-1, 1)
    return np.array(ends + beyond * outwards, F32)


@kernel
def quantise(batch: Batch, levels: Levels, trials: Array, emphasis: float, attempts: int) -> Any:
    """Return the largest magnitude."""
    values, weights, spare = on_stack(TILE, np.float32), on_stack(TILE, np.float32), on_stack(TILE, np.float32)
    chosen, fits = on_stack(_FACTORS, np.float32), on_stack(_FITS, np.float32)
    tried, out = on_stack(_FACTORS, np.float32), on_stack(RECORD, np.int32)
    peak = np.uint32(0)
    for tile in range(tile_count(batch)):
        peak = max(peak, load_tile(batch, tile, spare, values, weights))
        fit_error = full(LANES, 0)
        for sub_block in range(SUPER_BLOCK // levels.sub_block):
            emphasise(values, weights, sub_block * levels.sub_block, levels, emphasis)
            fit_error = fit_error + _fit(values, weights, sub_block, levels, trials, fits)
        d_and_dmin = full(LANES, 1), full(LANES, 1)
        if levels.highest_sub_scale:
            d_and_dmin = _to_sub_scales(values, weights, levels, fits, fit_error, attempts, tried, chosen)
        else:
            _to_halves(values, weights, levels, fits, attempts, chosen)
        _record_codes(values, levels, chosen, d_and_dmin, out)
        _record_factors(levels, chosen, d_and_dmin, out)
        store_tile(batch, tile, out, spare)
    return float_from_bits(peak)


@kernel
def quantise_slab(batch: Batch, levels: Levels, trials: Array, feedback: Feedback, decoded: Array) -> Any:
    """With error feedback. `d` and `dmin` come from rough fits, and a sub-block is fitted anew when its turn comes."""
    values, weights, spare = on_stack(TILE, np.float32), on_stack(TILE, np.float32), on_stack(TILE, np.float32)
    errors, rounded = on_stack(TILE, np.float32), on_stack(TILE, np.float32)
    chosen, fits, out = on_stack(_FACTORS, np.float32), on_stack(_FITS, np.float32), on_stack(RECORD, np.int32)
    size, peak = levels.sub_block, np.uint32(0)
    for tile in range(tile_count(batch)):
        peak = max(peak, load_tile(batch, tile, spare, values, weights))
        d_and_dmin = full(LANES, 1), full(LANES, 1)
        if farthest := levels.lowest_sub_scale or levels.highest_sub_scale:
            for sub_block in range(SUPER_BLOCK // size):
                _fit(values, weights, sub_block, levels, trials[:_ROUGH_TRIALS], fits)
            d_and_dmin = (
                _fit_d(fits, 0, SUPER_BLOCK // size, farthest),
                _fit_d(fits, _MINS, SUPER_BLOCK // size, farthest),
            )
        for turn in range(0, SUPER_BLOCK, size):
            sub_block = first_column(feedback, turn, size) // size
            feed(values, errors, feedback, 0, turn, size)
            emphasise(values, weights, sub_block * size, levels, _IMATRIX_EMPHASIS)
            _fit(values, weights, sub_block, levels, trials, fits)
            best, least = d_and_dmin, full(LANES, np.inf)
            count = _choice_count(levels)
            for choice in range(count + 1):  # the last round repeats the best
                scale, min_ = _storable(values, sub_block, levels, fits, d_and_dmin, choice) if choice < count else best
                factors = scale * d_and_dmin[0], min_ * d_and_dmin[1]
                error = _round_in_turn(values, weights, levels, factors, feedback, turn, errors, rounded)
                is_better = less(error, least)
                least = minimum(error, least)
                best = where(is_better, scale, best[0]), where(is_better, min_, best[1])
            set_row(chosen, sub_block, best[0])
            set_row(chosen, _MINS + sub_block, best[1])
        _record_codes(rounded, levels, chosen, d_and_dmin, out)
        _record_factors(levels, chosen, d_and_dmin, out)
        store_tile(batch, tile, out, spare)
        store_decoded(rounded, tile, decoded)
    return float_from_bits(peak)


@inline
def _round_in_turn(
    values: Pointer,
    weights: Pointer,
    levels: Levels,
    scale_and_min: Any,
    feedback: Feedback,
    first_turn: int,
    errors: Pointer,
    rounded: Pointer,
) -> Any:
    """Fill a sub-block's `errors` and `rounded` weights, and return its weighted squared error."""
    scale, min_ = scale_and_min
    zero, lowest, highest = full(LANES, 0), full(LANES, levels.lowest), full(LANES, levels.highest)
    slope, total = inverse(scale), zero
    for turn in range(first_turn, first_turn + levels.sub_block):
        value, column = fed(values, errors, feedback, first_turn, turn), feedback.order[turn]
        decoded = nearest_level(zero, (value - min_) * slope, lowest, highest, levels.is_curved) * scale + min_
        set_row(rounded, column, decoded)
        set_row(errors, turn, value - decoded)
        total = multiply_add((value - decoded) * row(weights, column), value - decoded, total)
    return total


@inline
def _fit(values: Pointer, weights: Pointer, sub_block: int, levels: Levels, trials: Array, fits: Pointer) -> Any:
    """Fill the sub-block's rows of `fits`, and return its error."""
    fit = best_fit(values, weights, sub_block * levels.sub_block, levels, trials)
    set_row(fits, sub_block, fit.scale)
    set_row(fits, _MINS + sub_block, fit.min_)
    set_row(fits, _MEAN_LEVELS + sub_block, fit.mean_level)
    set_row(fits, _TOTAL_WEIGHTS + sub_block, fit.weight)
    set_row(fits, _FIT_ERRORS + sub_block, fit.error)
    return fit.error


@inline
def _choice_count(levels: Levels) -> int:
    if not levels.highest_sub_scale:
        return _PLAIN_CHOICES
    return 2 if levels.lowest < 0 else 4


@inline
def _storable(values: Pointer, sub_block: int, levels: Levels, fits: Pointer, d_and_dmin: Any, choice: int) -> Any:
    """A scale and a min near the sub-block's fit, as the type stores them."""
    if levels.highest_sub_scale:
        return _sub_scale_and_min(sub_block, levels, fits, d_and_dmin, choice)
    start, stop = ends(values, sub_block * levels.sub_block, levels)
    return _choice(levels, choice, (row(fits, sub_block), row(fits, _MINS + sub_block)), start, stop)


@inline
def _sub_scale_and_min(sub_block: int, levels: Levels, fits: Pointer, d_and_dmin: Any, choice: int) -> Any:
    """The choices lie on both sides of the fitted scale, and then of the min that suits it."""
    d, dmin = d_and_dmin
    lowest, highest = full(LANES, levels.lowest_sub_scale), full(LANES, levels.highest_sub_scale)
    # Almost a half down or up, so that rounding gives the integer on that side.
    scale_nudge = (choice % 2 - 0.5) * 0.999
    min_nudge = (choice // 2 - 0.5) * 0.999
    sub_scale = nearest(row(fits, sub_block) * inverse(d) + scale_nudge, lowest, highest)
    wanted = row(fits, _MINS + sub_block) + (row(fits, sub_block) - sub_scale * d) * row(fits, _MEAN_LEVELS + sub_block)
    return sub_scale, nearest(wanted * inverse(dmin) + min_nudge, full(LANES, 0), highest)


@inline
def _choice(levels: Levels, number: int, fit: Any, start: Any, stop: Any) -> Any:
    """A scale and a min: as fitted, by the sub-block's ends in two ways, and then as fitted with ever fewer levels."""
    scale, min_ = fit
    if number >= _PLAIN_CHOICES:  # each rounds differently, and one may be lucky
        span = scale * levels.highest + min_ - nearest_half(min_)
        scale = maximum(span / (levels.highest + _PLAIN_CHOICES - number), SMALLEST_HALF)
    elif number and levels.lowest < 0:
        other_end = -levels.highest if levels.lowest + levels.highest == -1 else levels.highest
        scale, min_ = stop / (levels.lowest if number == 1 else other_end), start
    elif number:  # the second time, the min surely rounds down, and the scale makes up for that
        min_ = start if number == 1 else nearest_half(start - magnitude(start) / 1024)
        scale = (stop - min_) / levels.highest
    return nearest_half(scale), nearest_half(min_)


@inline
def _to_halves(values: Pointer, weights: Pointer, levels: Levels, fits: Pointer, attempts: int, out: Pointer) -> None:
    """Without super-blocks, fits are stored as F16. That can spoil a very good one, so other choices compete."""
    for sub_block in range(SUPER_BLOCK // levels.sub_block):
        first = sub_block * levels.sub_block
        start, stop = ends(values, first, levels)
        least, enough = full(LANES, np.inf), full(LANES, 0)
        for number in range(_PLAIN_CHOICES + attempts - 1):
            if number == _PLAIN_CHOICES:
                enough = row(fits, _FIT_ERRORS + sub_block) * _HARMLESS_ROUNDING
            if not any_lane(less(enough, least)):
                break
            scale, min_ = _choice(levels, number, (row(fits, sub_block), row(fits, _MINS + sub_block)), start, stop)
            error = true_error(values, weights, first, levels, scale, min_)
            # A sub-block that is done stays so, or its bytes would depend on its neighbours.
            is_better = less(error, where(less(enough, least), least, 0))
            least = where(is_better, error, least)
            set_row(out, sub_block, where(is_better, scale, row(out, sub_block)))
            set_row(out, _MINS + sub_block, where(is_better, min_, row(out, _MINS + sub_block)))


@inline
def _fit_d(fits: Pointer, first: int, count: int, sub_scale: float) -> Any:
    """The `d` or `dmin` whose multiples best match these rows, if the largest of them is `sub_scale` times it."""
    peak = row(fits, first)
    for number in range(first + 1, first + count):
        peak = where(less(magnitude(peak), magnitude(row(fits, number))), row(fits, number), peak)
    per_d, bound = inverse(peak) * sub_scale, full(LANES, abs(sub_scale))
    products = squares = full(LANES, 0)
    for number in range(count):
        whole = nearest(row(fits, first + number) * per_d, bound * -1, bound)
        weighted = whole * row(fits, _TOTAL_WEIGHTS + number)
        products = products + weighted * row(fits, first + number)
        squares = squares + weighted * whole
    exact = products / maximum(squares, 1e-30)
    d = nearest_half(exact)
    # Among subnormals, rounding down would cut the peak off.
    nudge = where(less(exact, 0), full(LANES, -SMALLEST_HALF), SMALLEST_HALF)
    return where(less(magnitude(d), magnitude(exact) * 0.99), nearest_half(d + nudge), d)


@inline
def _try_sub_scales(
    values: Pointer, weights: Pointer, levels: Levels, fits: Pointer, d_and_dmin: Any, out: Pointer
) -> Any:
    """Try the sub-block scales and mins on both sides of each fit. Return the super-block's error."""
    d, dmin = d_and_dmin
    total = full(LANES, 0)
    for sub_block in range(SUPER_BLOCK // levels.sub_block):
        best_scale = best_min = full(LANES, 0)
        least = full(LANES, np.inf)
        for choice in range(_choice_count(levels)):
            sub_scale, sub_min = _sub_scale_and_min(sub_block, levels, fits, d_and_dmin, choice)
            error = true_error(values, weights, sub_block * levels.sub_block, levels, sub_scale * d, sub_min * dmin)
            is_better = less(error, least)
            least = minimum(error, least)
            best_scale = where(is_better, sub_scale, best_scale)
            best_min = where(is_better, sub_min, best_min)
        set_row(out, sub_block, best_scale)
        set_row(out, _MINS + sub_block, best_min)
        total = total + least
    return total


@inline
def _to_sub_scales(
    values: Pointer,
    weights: Pointer,
    levels: Levels,
    fits: Pointer,
    fit_error: Any,
    attempts: int,
    spare: Pointer,
    out: Pointer,
) -> Any:
    """Fill `out` with sub-block scales and mins, and return `d` and `dmin`. Here `dmin` is still negative."""
    sub_blocks = SUPER_BLOCK // levels.sub_block
    farthest = levels.lowest_sub_scale or levels.highest_sub_scale
    best = full(LANES, 0), full(LANES, 0)
    least, enough = full(LANES, np.inf), full(LANES, 0)
    for attempt in range(min(_MOST_ATTEMPTS, abs(farthest) // 2 + 1)):
        sub_scale = farthest - attempt * np.sign(farthest)
        d_and_dmin = _fit_d(fits, 0, sub_blocks, sub_scale), _fit_d(fits, _MINS, sub_blocks, sub_scale)
        error = _try_sub_scales(values, weights, levels, fits, d_and_dmin, spare)
        # A super-block that is done stays so, or its bytes would depend on its neighbours.
        is_better = less(error, where(less(enough, least), least, 0))
        least = where(is_better, error, least)
        best = where(is_better, d_and_dmin[0], best[0]), where(is_better, d_and_dmin[1], best[1])
        for number in range(2 * _MINS):
            set_row(out, number, where(is_better, row(spare, number), row(out, number)))
        if attempt + 1 >= attempts:
            enough = maximum(enough, fit_error) * _RETRY_FACTOR
        if not any_lane(less(enough, least)):
            break
    return best


@inline
def _record_codes(values: Pointer, levels: Levels, factors: Pointer, d_and_dmin: Any, out: Pointer) -> None:
    lowest, highest = full(LANES, levels.lowest), full(LANES, levels.highest)
    for sub_block in range(SUPER_BLOCK // levels.sub_block):
        slope, min_ = inverse(row(factors, sub_block) * d_and_dmin[0]), row(factors, _MINS + sub_block) * d_and_dmin[1]
        for first in range(sub_block * levels.sub_block, (sub_block + 1) * levels.sub_block, 4):
            word = astype(full(LANES, 0), np.int32)
            for byte in range(4):
                code = nearest_code((row(values, first + byte) - min_) * slope, lowest, highest, levels.is_curved)
                word = word | astype(code, np.int32) << 8 * byte
            set_row(out, record.CODES + first // 4, word)


@inline
def _record_factors(levels: Levels, factors: Pointer, d_and_dmin: Any, out: Pointer) -> None:
    for number in range(_FACTOR_ROWS):
        if levels.highest_sub_scale:
            sub_scale = astype(row(factors, number), np.int32)
            word = sub_scale & 0xFF | (sub_scale - levels.lowest_sub_scale) << record.UNSIGNED_BIT
        else:
            word = half_bits(row(factors, number))
        set_row(out, record.SCALES + number, word)
    set_row(out, record.D, half_bits(d_and_dmin[0]))
    set_row(out, record.DMIN, half_bits(d_and_dmin[1]) ^ 0x8000)  # it is stored to be subtracted
