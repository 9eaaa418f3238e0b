"""Each type that stores points: its codebook, and the effort of its search."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from convert.arrays import F32, Array
from convert.kernels.blocks.batch import Batch
from convert.kernels.blocks.codebooks.codebook import EVEN_SIGNS, FREE_SIGNS, NO_SIGNS, Codebook, nearest_points
from convert.kernels.blocks.codebooks.quantise import Effort, quantise
from convert.kernels.blocks.tile import LARGEST_HALF


@dataclass(frozen=True)
class Format:
    points: Any  # gguf's class for the type, which lists them
    book: Codebook
    # Each trial of a group's scale puts its root mean square, or its peak, at one of these levels.
    typical_levels: tuple[float, ...]
    peak_levels: tuple[float, ...]
    effort: Effort

    overflow = LARGEST_HALF

    def quantise(self, batch: Batch, *, is_uniform: bool) -> float:
        return float(quantise(batch, self.book, self._table, self._trials, self.effort))

    @cached_property
    def _table(self) -> Array:
        self.points.init_grid()
        codes = np.searchsorted(self.points.grid_map, self.points.grid.reshape(self.points.grid_shape))
        return nearest_points(codes, self.effort.last_candidates)

    @cached_property
    def _trials(self) -> Array:
        shares = [(1 / level, 0) for level in self.typical_levels] + [(0, 1 / level) for level in self.peak_levels]
        return np.array(shares, F32)


_IQ1 = Codebook(
    dimensions=8,
    group=32,
    multiples=8,
    signs=NO_SIGNS,
    highest_code=2,
    lowest_level=-1.0,
    step=1.0,
    shift=0.125,
    shift_span=32,
)
_IQ2 = Codebook(
    dimensions=8,
    group=16,
    multiples=16,
    signs=EVEN_SIGNS,
    highest_code=2,
    lowest_level=1.0,
    step=2.125,
    longer_last_step=0.125,
)
_IQ3 = Codebook(dimensions=4, group=32, multiples=16, signs=FREE_SIGNS, highest_code=7, lowest_level=1.0, step=2.0)

FORMATS = {
    Type.IQ1_S: Format(
        quants.IQ1_S,
        _IQ1,
        typical_levels=(0.7,),
        peak_levels=(1.3,),
        effort=Effort(multiples=2, last_candidates=16),
    ),
    Type.IQ1_M: Format(
        quants.IQ1_S,
        _IQ1._replace(group=16, shift_span=8),
        typical_levels=(0.7,),
        peak_levels=(1.3,),
        effort=Effort(multiples=2, last_candidates=16, unshrinking=0.5),
    ),
    Type.IQ2_XXS: Format(
        quants.IQ2_XXS,
        _IQ2._replace(group=32),
        typical_levels=(2.7, 3.3),
        peak_levels=(4.8, 5.8),
        effort=Effort(multiples=5, last_candidates=24),
    ),
    Type.IQ2_XS: Format(
        quants.IQ2_XS,
        _IQ2,
        typical_levels=(2.7, 3.3),
        peak_levels=(4.8, 5.8),
        effort=Effort(multiples=5, last_candidates=24),
    ),
    Type.IQ2_S: Format(
        quants.IQ2_S,
        _IQ2._replace(signs=FREE_SIGNS),
        typical_levels=(2.9,),
        peak_levels=(5.0, 6.0),
        effort=Effort(multiples=3, last_candidates=16),
    ),
    Type.IQ3_XXS: Format(
        quants.IQ3_XXS,
        _IQ3._replace(signs=EVEN_SIGNS, longer_last_step=0.5),
        typical_levels=(6.3, 7.8),
        peak_levels=(14.0, 17.0),
        effort=Effort(multiples=7, last_candidates=24),
    ),
    Type.IQ3_S: Format(
        quants.IQ3_S,
        _IQ3,
        typical_levels=(6.7,),
        peak_levels=(14.5, 17.5),
        effort=Effort(multiples=5, last_candidates=16),
    ),
}
