"""An importance matrix's row, as the searches take it."""

import numpy as np

from convert.arrays import F32, Array, Scratch
from convert.kernels.bits import kernel
from convert.kernels.blocks.tile import BLOCK, TILE

_LEAST_IMPORTANCE = np.float32(1e-10)  # of the greatest: a column that the text never used still gets a sensible value
_UNIFORM = np.ones(BLOCK + TILE, F32)


def guide_from(importance: Array | None, scratch: Scratch) -> tuple[Array, bool]:
    """Positive weights of at most 1, which go on for one tile after the row's end, and whether they are all alike."""
    if importance is None:
        return _UNIFORM, True
    guide = scratch.empty((importance.size + TILE,), F32)
    return guide, _normalise(importance, guide)


@kernel
def _normalise(importance: Array, guide: Array) -> bool:
    least = greatest = importance[0]
    for column in range(importance.size):
        value = importance[column]
        least = value if value < least else least
        greatest = value if value > greatest else greatest
    for column in range(importance.size):
        share = importance[column] / greatest
        guide[column] = share if share > _LEAST_IMPORTANCE else _LEAST_IMPORTANCE
    for column in range(importance.size, guide.size):
        guide[column] = guide[column - importance.size]
    return bool(least == greatest)
