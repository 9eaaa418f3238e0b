"""Each type as a grid, the trials that search it, and a layout."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import F32, Array, Scratch
from convert.kernels.blocks import layouts
from convert.kernels.blocks.quantise import FACTOR_ROWS, WORK_SIZE, quantise
from convert.kernels.blocks.search import Grid
from convert.kernels.blocks.tile import BLOCK, LARGEST_HALF, TILE

_LEAST_IMPORTANCE = 1e-10  # of the greatest: a column that the text never used still gets a sensible value
# How much more a value of average size weighs than zero. An importance matrix leaves less to guess.
_PLAIN_EMPHASIS, _GUIDED_EMPHASIS = 0.8, 0.3
_CACHE_LINE = 64


@dataclass(frozen=True)
class Search:
    """Trials put each end of a group up to `inward` levels inside the grid's end, or `outward` levels beyond it."""

    trials: int
    inward: float
    outward: float
    attempts: int = 1  # the fewest pairs of units that a K block tries


@dataclass(frozen=True)
class Format:
    grid: Grid
    layout: Callable[[layouts.Parts, Array], None]
    plain: Search
    guided: Search  # with an importance matrix

    @property
    def overflow(self) -> float:
        """The least magnitude that F16 scales and offsets cannot be sure to reach."""
        grid = self.grid
        return LARGEST_HALF * max(1, -grid.lowest) * max(1, -grid.lowest_multiple, grid.highest_multiple)


FORMATS = {
    Type.Q4_0: Format(Grid(32, -8, 7, 0, 0), layouts.small_block, Search(5, 0.7, 1), Search(16, 1.8, 1.3)),
    Type.Q5_0: Format(Grid(32, -16, 15, 0, 0), layouts.small_block, Search(5, 2, 1), Search(16, 3, 1.3)),
    Type.Q4_1: Format(Grid(32, 0, 15, 0, 0), layouts.small_block, Search(5, 0.8, 0.6), Search(20, 1.2, 1.5)),
    Type.Q5_1: Format(Grid(32, 0, 31, 0, 0), layouts.small_block, Search(5, 1.2, 0.6), Search(20, 1.8, 1)),
    Type.Q2_K: Format(Grid(16, 0, 3, 0, 15), layouts.q2_k, Search(6, 0.2, 0.6), Search(12, 0.3, 1.2, 2)),
    Type.Q3_K: Format(Grid(16, -4, 3, -32, 31), layouts.q3_k, Search(6, 1, 0.8), Search(18, 1.3, 1.3, 4)),
    Type.Q4_K: Format(Grid(32, 0, 15, 0, 63), layouts.q4_k, Search(12, 0.9, 0.6), Search(16, 1.2, 1)),
    Type.Q5_K: Format(Grid(32, 0, 31, 0, 63), layouts.q5_k, Search(10, 1.2, 0.5), Search(14, 1.4, 0.8)),
    Type.Q6_K: Format(Grid(16, -32, 31, -128, 127), layouts.q6_k, Search(10, 4, 0.5), Search(12, 4, 1)),
}


def whole_tiles(count: int, scratch: Scratch) -> Array:
    """Room for `count` F32 values, and zeros after them to the end of a tile."""
    values = scratch.empty((count + -count % TILE,), F32)
    values[count:] = 0
    return values


def encode_blocks(values: Array, format_: Format, importance: Array | None, out: Array, scratch: Scratch) -> None:
    """`values` come from `whole_tiles`, and `out` has a row for each block of the type."""
    guide = np.ones(BLOCK, F32) if importance is None else np.maximum(importance / importance.max(), _LEAST_IMPORTANCE)
    search, emphasis = (format_.plain, _PLAIN_EMPHASIS) if guide.min() == 1 else (format_.guided, _GUIDED_EMPHASIS)
    grid = format_.grid
    blocks = values.size // BLOCK
    codes = scratch.empty((values.size,), np.uint8)
    factors, units = scratch.empty((blocks, 2, FACTOR_ROWS // 2), F32), scratch.empty((2, blocks), F32)
    work = np.zeros(WORK_SIZE + _CACHE_LINE, F32)
    work = work[-work.ctypes.data % _CACHE_LINE // work.itemsize :]
    guide = np.resize(guide, guide.size + TILE)
    trials, words = _trials(grid, search), codes.view(np.uint32)
    quantise(values, guide, grid, trials, emphasis, search.attempts, work, words, factors, units)
    scales, offsets = factors[:, :, : BLOCK // grid.group].swapaxes(0, 1)
    codes = codes.reshape(-1, BLOCK if grid.highest_multiple else grid.group)[: len(out)]
    used = slice(len(out))
    format_.layout(layouts.Parts(codes, scales[used], offsets[used], units[0, used], units[1, used]), out)


@cache
def _trials(grid: Grid, search: Search) -> Array:
    """The levels of a group's two ends, first as in plain rounding, then spread evenly over the range."""
    numbers = np.arange(search.trials - 2)
    # Steps of the golden ratio scatter the second end over its range, whatever the first does.
    fractions = np.stack([numbers * 0.618034 + 0.25, (numbers + 0.5) / len(numbers)], axis=1) % 1
    # Weights that were quantised before, and symmetrically, fit exactly if one level goes unused.
    beyond = np.vstack([(0, 0), (0, -1), fractions * (search.inward + search.outward) - search.inward])
    levels = (0, grid.lowest) + beyond * (0, -1) if grid.lowest < 0 else (0, grid.highest) + beyond * (-1, 1)
    return np.array(levels, F32)
