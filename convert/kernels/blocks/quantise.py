"""The kernel: weights to levels, scales and offsets, tile by tile."""

from typing import Any

import numpy as np

from convert.arrays import Array
from convert.kernels.bits import inline, kernel
from convert.kernels.blocks.rounding import GROUP_WEIGHTS, MEAN_LEVELS, OFFSETS, to_halves, to_multiples
from convert.kernels.blocks.search import Grid, best_fit, emphasise, inverse
from convert.kernels.blocks.tile import BLOCK, LANES, TILE, nearest, row, set_row, transpose
from convert.kernels.simd import astype, full, store

FACTOR_ROWS = 2 * OFFSETS
_FACTORS = FACTOR_ROWS * LANES
WORK_SIZE = 2 * TILE + TILE // 4 + 4 * _FACTORS


@inline
def _store_codes(values: Array, grid: Grid, factors: Array, units: Any, words: Array) -> None:
    """A code is a level counted from the lowest. Four of them make a word."""
    lowest, highest = full(LANES, grid.lowest), full(LANES, grid.highest)
    for group in range(BLOCK // grid.group):
        slope, offset = inverse(row(factors, group) * units[0]), row(factors, OFFSETS + group) * units[1]
        for first in range(group * grid.group, (group + 1) * grid.group, 4):
            word = astype(full(LANES, 0), np.int32)
            for byte in range(4):
                level = nearest((row(values, first + byte) - offset) * slope, lowest, highest)
                word = word | astype(level - lowest, np.int32) << 8 * byte
            set_row(words, first // 4, word)


@kernel
def quantise(
    source: Array,
    importance: Array,
    grid: Grid,
    trials: Array,
    emphasis: float,
    attempts: int,
    work: Array,
    codes: Array,
    factors: Array,
    units: Array,
) -> None:
    """Quantise whole tiles of F32. `importance` is positive, and goes on for one tile after its period.

    For each block, `codes` gets 64 words, `factors` FACTOR_ROWS scales and offsets, and each of the two rows of
    `units` what those are multiplied by. `work` holds WORK_SIZE finite floats.
    """
    # Each of these begins where the one before it ends.
    values = work
    weights = values[TILE:]
    words = weights[TILE:]
    chosen = words[TILE // 4 :]
    spare = chosen[_FACTORS:]
    fits = spare[_FACTORS:]
    for tile in range(source.size // TILE):
        transpose(source, tile * TILE, values, 0, LANES, BLOCK)
        transpose(importance, tile * TILE % (importance.size - TILE), weights, 0, LANES, BLOCK)
        fit_error = full(LANES, 0)
        for group in range(BLOCK // grid.group):
            emphasise(values, weights, group * grid.group, grid, emphasis)
            fit = best_fit(values, weights, group * grid.group, grid, trials)
            set_row(fits, group, fit.scale)
            set_row(fits, OFFSETS + group, fit.offset)
            set_row(fits, MEAN_LEVELS + group, fit.mean_level)
            set_row(fits, GROUP_WEIGHTS + group, fit.weight)
            fit_error = fit_error + fit.error
        tile_units = full(LANES, 1), full(LANES, 1)
        if grid.highest_multiple:
            tile_units = to_multiples(values, weights, grid, fits, fit_error, attempts, spare, chosen)
        else:
            to_halves(values, weights, grid, fits, chosen)
        _store_codes(values, grid, chosen, tile_units, words)
        transpose(words, 0, codes, tile * TILE // 4, BLOCK // 4, LANES)
        transpose(chosen, 0, factors, tile * _FACTORS, FACTOR_ROWS, LANES)
        store(units, tile * LANES, tile_units[0])
        store(units, units.shape[1] + tile * LANES, tile_units[1])
