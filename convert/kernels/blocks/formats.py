"""Each type that rounds weights one by one: its grid, and the trials that search it."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL

from convert.arrays import F32, Array
from convert.kernels.blocks.batch import Batch
from convert.kernels.blocks.grid import Grid, curve_through
from convert.kernels.blocks.quantise import quantise
from convert.kernels.blocks.tile import LARGEST_HALF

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
