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
_PLAIN_EMPHASIS = 0.8
_GUIDED_EMPHASIS = 0.3
_CACHE_LINE = 64
_GOLDEN_RATIO = 0.618034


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
    Type.Q4_0: Format(
        Grid(group=32, lowest=-8, highest=7),
        layouts.small_block,
        plain=Search(trials=5, inward=0.7, outward=1),
        guided=Search(trials=16, inward=1.8, outward=1.3),
    ),
    Type.Q5_0: Format(
        Grid(group=32, lowest=-16, highest=15),
        layouts.small_block,
        plain=Search(trials=5, inward=2, outward=1),
        guided=Search(trials=16, inward=3, outward=1.3),
    ),
    Type.Q4_1: Format(
        Grid(group=32, lowest=0, highest=15),
        layouts.small_block,
        plain=Search(trials=5, inward=0.8, outward=0.6),
        guided=Search(trials=20, inward=1.2, outward=1.5),
    ),
    Type.Q5_1: Format(
        Grid(group=32, lowest=0, highest=31),
        layouts.small_block,
        plain=Search(trials=5, inward=1.2, outward=0.6),
        guided=Search(trials=20, inward=1.8, outward=1),
    ),
    Type.Q2_K: Format(
        Grid(group=16, lowest=0, highest=3, lowest_multiple=0, highest_multiple=15),
        layouts.q2_k,
        plain=Search(trials=6, inward=0.2, outward=0.6),
        guided=Search(trials=12, inward=0.3, outward=1.2, attempts=2),
    ),
    Type.Q3_K: Format(
        Grid(group=16, lowest=-4, highest=3, lowest_multiple=-32, highest_multiple=31),
        layouts.q3_k,
        plain=Search(trials=6, inward=1, outward=0.8),
        guided=Search(trials=18, inward=1.3, outward=1.3, attempts=4),
    ),
    Type.Q4_K: Format(
        Grid(group=32, lowest=0, highest=15, lowest_multiple=0, highest_multiple=63),
        layouts.q4_k,
        plain=Search(trials=12, inward=0.9, outward=0.6),
        guided=Search(trials=16, inward=1.2, outward=1),
    ),
    Type.Q5_K: Format(
        Grid(group=32, lowest=0, highest=31, lowest_multiple=0, highest_multiple=63),
        layouts.q5_k,
        plain=Search(trials=10, inward=1.2, outward=0.5),
        guided=Search(trials=14, inward=1.4, outward=0.8),
    ),
    Type.Q6_K: Format(
        Grid(group=16, lowest=-32, highest=31, lowest_multiple=-128, highest_multiple=127),
        layouts.q6_k,
        plain=Search(trials=10, inward=4, outward=0.5),
        guided=Search(trials=12, inward=4, outward=1),
    ),
}


def whole_tiles(count: int, scratch: Scratch) -> Array:
    """Make room for `count` F32 values, with zeros after them to the end of a tile."""
    values = scratch.empty((count + -count % TILE,), F32)
    values[count:] = 0
    return values


def encode_blocks(values: Array, format_: Format, importance: Array | None, out: Array, scratch: Scratch) -> None:
    """Encode `values`, which come from `whole_tiles`, into `out`, which has a row for each block of the type."""
    guide = np.ones(BLOCK, F32) if importance is None else np.maximum(importance / importance.max(), _LEAST_IMPORTANCE)
    is_uniform = guide.min() == 1
    search = format_.plain if is_uniform else format_.guided
    emphasis = _PLAIN_EMPHASIS if is_uniform else _GUIDED_EMPHASIS
    guide = np.resize(guide, guide.size + TILE)

    grid, blocks = format_.grid, values.size // BLOCK
    codes = scratch.empty((values.size,), np.uint8)
    factors = scratch.empty((blocks, 2, FACTOR_ROWS // 2), F32)
    units = scratch.empty((2, blocks), F32)
    trials, words = _trials(grid, search), codes.view(np.uint32)
    quantise(values, guide, grid, trials, emphasis, search.attempts, _aligned_work(), words, factors, units)

    scales, offsets = factors[:, :, : BLOCK // grid.group].swapaxes(0, 1)
    scale_units, offset_units = units
    codes = codes.reshape(-1, BLOCK if grid.highest_multiple else grid.group)
    parts = (codes, scales, offsets, scale_units, offset_units)
    format_.layout(layouts.Parts(*(part[: len(out)] for part in parts)), out)


def _aligned_work() -> Array:
    work = np.zeros(WORK_SIZE + _CACHE_LINE, F32)
    bytes_to_next_line = -work.ctypes.data % _CACHE_LINE
    return work[bytes_to_next_line // work.itemsize :]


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
    beyond = np.vstack([rounded, one_level_unused, spread])
    if grid.lowest < 0:  # there is no offset, so the first end stays at zero
        ends, outwards = (0, grid.lowest), (0, -1)
    else:
        ends, outwards = (0, grid.highest), (-1, 1)
    return np.array(ends + beyond * outwards, F32)
