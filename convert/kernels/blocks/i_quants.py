"""The I-quants IQ1, IQ2 and IQ3 (`block_iq1_s` to `block_iq3_s`): each 4 or 8 weights are a point of a codebook.

IQ4_NL and IQ4_XS have no codebook, and are encoded with the K-quants.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from convert.arrays import F32, Array
from convert.kernels.bits import float_from_bits, in_callers_frame, inline, kernel
from convert.kernels.blocks import record
from convert.kernels.blocks.codebook import (
    BUFFER,
    EVEN_SIGNS,
    FREE_SIGNS,
    NO_SIGNS,
    Codebook,
    Workspace,
    best_sub_scale,
    choose_points,
    free_scale,
    level_of,
    nearest_points,
    record_signs,
    take_signs,
)
from convert.kernels.blocks.feedback import Feedback, fed, feed, first_column, store_decoded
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
    nearest_half,
    row,
    set_row,
    tile_count,
)
from convert.kernels.simd import (
    Pointer,
    astype,
    full,
    less,
    magnitude,
    maximum,
    multiply_add,
    on_stack,
    pointer,
    square_root,
    where,
)

_ROW_FOR_EACH_OCTET = SUPER_BLOCK // 8 * LANES
_LEAST_D = 0.75 * SMALLEST_HALF  # rounding a smaller one up would hardly beat zeros
_MOST_LOST = 0.3  # of a super-block's energy. Beyond it the points say so little that larger ones would only add noise


class Effort(NamedTuple):
    sub_scales: int  # that each sub-block tries, around the scale that it would like
    last_candidates: int  # for each point, once the scale is chosen
    emphasis: float = 0.7  # how much more a value of typical size weighs than zero
    unshrinking: float = 0.0  # the share of what least squares takes from the weights' size that is given back


@dataclass(frozen=True)
class Format:
    """A type's codebook, and the effort of its search."""

    points: Any  # gguf's class for the type, which lists them
    book: Codebook
    # Each trial of a sub-block's scale puts its root mean square, or its peak, at one of these levels.
    typical_levels: tuple[float, ...]
    peak_levels: tuple[float, ...]
    effort: Effort

    overflow = LARGEST_HALF

    def quantise(self, batch: Batch, *, is_uniform: bool) -> float:
        return float(quantise(batch, self.book, self._table, self._trials, self.effort))

    def quantise_slab(self, batch: Batch, feedback: Feedback, decoded: Array) -> float:
        # Feedback moves the weights after their scales have been fitted, so more of those are tried.
        effort = self.effort._replace(sub_scales=self.effort.sub_scales + 2)
        return float(quantise_slab(batch, self.book, self._table, self._trials, effort, feedback, decoded))

    @property
    def grid(self) -> Array:
        """A row for each point, in ggml's units."""
        self.points.init_grid()
        return np.reshape(self.points.grid, self.points.grid_shape)

    @cached_property
    def _table(self) -> Array:
        return nearest_points(np.searchsorted(self.points.grid_map, self.grid), self.effort.last_candidates)

    @cached_property
    def _trials(self) -> Array:
        shares = [(1 / level, 0) for level in self.typical_levels] + [(0, 1 / level) for level in self.peak_levels]
        return np.array(shares, F32)


_IQ1 = Codebook(
    dimensions=8,
    sub_block=32,
    sub_scales=8,
    signs=NO_SIGNS,
    highest_code=2,
    lowest_level=-1.0,
    spacing=1.0,
    shift=0.125,
    shift_span=32,
)
_IQ2 = Codebook(
    dimensions=8,
    sub_block=16,
    sub_scales=16,
    signs=EVEN_SIGNS,
    highest_code=2,
    lowest_level=1.0,
    spacing=2.125,
    wider_last_spacing=0.125,
)
_IQ3 = Codebook(
    dimensions=4, sub_block=32, sub_scales=16, signs=FREE_SIGNS, highest_code=7, lowest_level=1.0, spacing=2.0
)

FORMATS = {
    Type.IQ1_S: Format(
        quants.IQ1_S,
        _IQ1,
        typical_levels=(0.7,),
        peak_levels=(1.3,),
        effort=Effort(sub_scales=2, last_candidates=16),
    ),
    Type.IQ1_M: Format(
        quants.IQ1_S,
        _IQ1._replace(sub_block=16, shift_span=8),
        typical_levels=(0.7,),
        peak_levels=(1.3,),
        effort=Effort(sub_scales=2, last_candidates=16, unshrinking=0.5),
    ),
    Type.IQ2_XXS: Format(
        quants.IQ2_XXS,
        _IQ2._replace(sub_block=32),
        typical_levels=(2.7, 3.3),
        peak_levels=(4.8, 5.8),
        effort=Effort(sub_scales=5, last_candidates=24),
    ),
    Type.IQ2_XS: Format(
        quants.IQ2_XS,
        _IQ2,
        typical_levels=(2.7, 3.3),
        peak_levels=(4.8, 5.8),
        effort=Effort(sub_scales=5, last_candidates=24),
    ),
    Type.IQ2_S: Format(
        quants.IQ2_S,
        _IQ2._replace(signs=FREE_SIGNS),
        typical_levels=(2.9,),
        peak_levels=(5.0, 6.0),
        effort=Effort(sub_scales=3, last_candidates=16),
    ),
    Type.IQ3_XXS: Format(
        quants.IQ3_XXS,
        _IQ3._replace(signs=EVEN_SIGNS, wider_last_spacing=0.5),
        typical_levels=(6.3, 7.8),
        peak_levels=(14.0, 17.0),
        effort=Effort(sub_scales=7, last_candidates=24),
    ),
    Type.IQ3_S: Format(
        quants.IQ3_S,
        _IQ3,
        typical_levels=(6.7,),
        peak_levels=(14.5, 17.5),
        effort=Effort(sub_scales=5, last_candidates=16),
    ),
}


@kernel
def quantise(batch: Batch, book: Codebook, table: Array, trials: Array, effort: Effort) -> Any:
    """Return the largest magnitude."""
    work = _workspace(table)
    signs, scales = on_stack(_ROW_FOR_EACH_OCTET, np.int32), on_stack(_ROW_FOR_EACH_OCTET, np.float32)
    spare, out = on_stack(TILE, np.float32), on_stack(RECORD, np.int32)
    peak = np.uint32(0)
    for tile in range(tile_count(batch)):
        peak = max(peak, load_tile(batch, tile, spare, work.values, work.weights))
        _emphasise(work, effort.emphasis)
        _take_signs(work, book, 0, SUPER_BLOCK, signs)
        _record_sub_blocks(work, book, effort, scales, _d_for(_fit_scales(work, book, trials, scales), book), out)
        record_signs(signs, book, out)
        store_tile(batch, tile, out, spare)
    return float_from_bits(peak)


@kernel
def quantise_slab(
    batch: Batch, book: Codebook, table: Array, trials: Array, effort: Effort, feedback: Feedback, decoded: Array
) -> Any:
    """With error feedback, which goes by points. A sub-block chooses its scale when its turn comes."""
    work = _workspace(table)
    signs, scales = on_stack(_ROW_FOR_EACH_OCTET, np.int32), on_stack(_ROW_FOR_EACH_OCTET, np.float32)
    signed, errors, rounded = on_stack(TILE, np.float32), on_stack(TILE, np.float32), on_stack(TILE, np.float32)
    spare, out = on_stack(TILE, np.float32), on_stack(RECORD, np.int32)
    size, span, peak = book.sub_block, book.shift_span or 8, np.uint32(0)
    for tile in range(tile_count(batch)):
        peak = max(peak, load_tile(batch, tile, spare, signed, work.weights))
        _copy(signed, 0, SUPER_BLOCK, work.values)
        _emphasise(work, effort.emphasis)
        _take_signs(work, book, 0, SUPER_BLOCK, signs)
        largest = _fit_scales(work, book, trials, scales)
        d = _d_for(largest, book)
        stored_d = where(less(largest, _LEAST_D), full(LANES, 0), d)
        for first_turn in range(0, SUPER_BLOCK, size):
            first = first_column(feedback, first_turn, size)
            feed(signed, errors, feedback, 0, first_turn, size)
            _copy(signed, first, size, work.values)
            _take_signs(work, book, first, size, signs)
            sub_scale = best_sub_scale(work, book, first, row(scales, first // size), d, effort.sub_scales)
            set_row(out, record.SCALES + first // size, astype(sub_scale, np.int32) >> 1)
            for turn in range(first_turn, first_turn + size, span):
                start = first_column(feedback, turn, span)
                feed(signed, errors, feedback, first_turn, turn, span)
                _copy(signed, start, span, work.values)
                _take_signs(work, book, start, span, signs)
                points = pointer(out, (record.CODES + start // book.dimensions) * LANES)
                choose_points(work, book, start, span, sub_scale * d, effort.last_candidates, points)
                for own in range(turn, turn + span):
                    column = feedback.order[own]
                    set_row(rounded, column, _signed_level(book, out, signs, column) * sub_scale * stored_d)
                    set_row(errors, own, fed(signed, errors, feedback, turn, own) - row(rounded, column))
        set_row(out, record.D, half_bits(stored_d))
        record_signs(signs, book, out)
        store_tile(batch, tile, out, spare)
        store_decoded(rounded, tile, decoded)
    return float_from_bits(peak)


@in_callers_frame
def _workspace(table: Array) -> Workspace:
    return Workspace(
        values=on_stack(TILE, np.float32),
        weights=on_stack(TILE, np.float32),
        roots=on_stack(TILE, np.float32),
        table=pointer(table, 0),
        table_width=table.shape[1],
        slopes=on_stack(BUFFER, np.float32),
        intercepts=on_stack(BUFFER, np.float32),
        cells=on_stack(LANES, np.int32),
        fetched=on_stack(BUFFER, np.int32),
        candidates=on_stack(BUFFER, np.int32),
        shifted=on_stack(BUFFER, np.int32),
        tried=on_stack(BUFFER, np.int32),
    )


@inline
def _copy(source: Pointer, first: int, count: int, target: Pointer) -> None:
    for number in range(first, first + count):
        set_row(target, number, row(source, number))


@inline
def _take_signs(work: Workspace, book: Codebook, first: int, count: int, signs: Pointer) -> None:
    if book.signs != NO_SIGNS:
        for start in range(first, first + count, 8):
            set_row(signs, start // 8, take_signs(work, book, start))


@inline
def _signed_level(book: Codebook, out: Pointer, signs: Pointer, column: int) -> Any:
    """Of a weight whose point is in the record."""
    point = row(out, record.CODES + column // book.dimensions)
    is_down = astype(point >> record.SHIFT_BIT & 1, np.float32)
    is_negative = astype(row(signs, column // 8) >> column % 8 & 1, np.float32)
    level = level_of(book, point, column % book.dimensions, book.lowest_level + book.shift) - is_down * (2 * book.shift)
    return level - level * is_negative * 2


@inline
def _emphasise(work: Workspace, emphasis: float) -> None:
    """Weigh large values more. Plain least squares shrinks them, which costs a model more than the error shows."""
    energy = full(LANES, 0)
    for number in range(SUPER_BLOCK):
        energy = multiply_add(row(work.values, number), row(work.values, number), energy)
    factor = inverse(square_root(energy / SUPER_BLOCK)) * emphasis
    for number in range(SUPER_BLOCK):
        weight = row(work.weights, number) * (magnitude(row(work.values, number)) * factor + 1)
        set_row(work.weights, number, weight)
        set_row(work.roots, number, square_root(weight))


@inline
def _fit_scales(work: Workspace, book: Codebook, trials: Array, scales: Pointer) -> Any:
    """Fill `scales` with those that the sub-blocks would like, and return the largest."""
    largest = full(LANES, 0)
    for sub_block in range(SUPER_BLOCK // book.sub_block):
        set_row(scales, sub_block, free_scale(work, book, sub_block * book.sub_block, trials))
        largest = maximum(row(scales, sub_block), largest)
    return largest


@inline
def _d_for(largest: Any, book: Codebook) -> Any:
    """The one whose multiples reach this scale."""
    return maximum(nearest_half(largest / (2 * book.sub_scales - 1)), SMALLEST_HALF)


@inline
def _record_sub_blocks(work: Workspace, book: Codebook, effort: Effort, scales: Pointer, d: Any, out: Pointer) -> None:
    """Choose each sub-block's scale and points, and then the `d` that fits them all best."""
    products = squares = full(LANES, 0)
    for sub_block in range(SUPER_BLOCK // book.sub_block):
        first = sub_block * book.sub_block
        sub_scale = best_sub_scale(work, book, first, row(scales, sub_block), d, effort.sub_scales)
        set_row(out, record.SCALES + sub_block, astype(sub_scale, np.int32) >> 1)
        points = pointer(out, (record.CODES + first // book.dimensions) * LANES)
        sums = choose_points(work, book, first, book.sub_block, sub_scale * d, effort.last_candidates, points)
        products = products + sums.products * sub_scale
        squares = squares + sums.squares * sub_scale * sub_scale
    energy = full(LANES, 0)
    for number in range(SUPER_BLOCK):
        energy = multiply_add(row(work.weights, number) * row(work.values, number), row(work.values, number), energy)
    fitted = products / squares
    lost = maximum(full(LANES, 1) - fitted * products / energy, 0)
    fitted = where(less(lost, _MOST_LOST), fitted * (lost * effort.unshrinking + 1), fitted)
    is_too_small = less(fitted, _LEAST_D)
    set_row(out, record.D, half_bits(where(is_too_small, full(LANES, 0), nearest_half(fitted))))
