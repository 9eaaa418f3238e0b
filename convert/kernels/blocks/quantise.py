"""The kernel for grids: weights to levels, scales and offsets, tile by tile."""

from typing import Any

import numpy as np

from convert.arrays import Array
from convert.kernels.bits import float_from_bits, inline, kernel
from convert.kernels.blocks import record
from convert.kernels.blocks.batch import Batch, load_tile, store_tile, tile_count
from convert.kernels.blocks.grid import Grid, nearest_code
from convert.kernels.blocks.record import RECORD
from convert.kernels.blocks.rounding import FIT_ERRORS, GROUP_WEIGHTS, MEAN_LEVELS, OFFSETS, to_halves, to_multiples
from convert.kernels.blocks.search import best_fit, emphasise, inverse
from convert.kernels.blocks.tile import BLOCK, LANES, TILE, half_bits, row, set_row
from convert.kernels.simd import Pointer, astype, full, on_stack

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
