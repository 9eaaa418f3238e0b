"""From float rows to blocks, by whichever search their type takes."""

import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import F32, Array, Scratch
from convert.kernels import floats, mxfp4
from convert.kernels.bits import kernel
from convert.kernels.blocks import i_quants, k_quants
from convert.kernels.blocks.batch import SOURCE_KINDS, Batch
from convert.kernels.blocks.packing import OVERRUN, moves_of
from convert.kernels.blocks.tile import BLOCK, LANES, TILE
from convert.tensor_types import row_size

_FORMATS: dict[Type, k_quants.Format | i_quants.Format] = {**k_quants.FORMATS, **i_quants.FORMATS}


def overflow_of(type_: Type) -> float:
    """The least magnitude that the type cannot be sure to reach."""
    return mxfp4.OVERFLOW if type_ == Type.MXFP4 else _FORMATS[type_].overflow


def encode_blocks(values: Array, type_: Type, importance: Array | None, scratch: Scratch) -> tuple[Array, float]:
    """The bytes, and the largest magnitude. They mean nothing if that is not below the type's overflow."""
    guide, is_uniform = guide_from(importance, scratch)
    size, block_bytes = row_size(type_, values.size), row_size(type_, BLOCK)
    out = scratch.empty((size + LANES * block_bytes + OVERRUN,), np.uint8)
    if type_ == Type.MXFP4:
        mxfp4.to_mxfp4(floats.widened(values, scratch), guide[:-TILE], out)
        return out[:size], floats.peak(values)
    source, kind = values.view(np.uint8), SOURCE_KINDS[values.dtype]
    batch = Batch(source, kind, values.size, guide, moves_of(type_), block_bytes, out)
    return out[:size], _FORMATS[type_].quantise(batch, is_uniform=is_uniform)


# An importance matrix's row, as the searches take it.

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
