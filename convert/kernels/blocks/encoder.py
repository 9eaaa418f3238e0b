"""From float rows to blocks, by whichever search their type takes."""

import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import Array, Scratch
from convert.kernels import floats, mxfp4
from convert.kernels.blocks import codebooks, formats
from convert.kernels.blocks.batch import SOURCE_KINDS, Batch
from convert.kernels.blocks.importance import guide_from
from convert.kernels.blocks.packing import OVERRUN, moves_of
from convert.kernels.blocks.tile import BLOCK, LANES, TILE
from convert.tensor_types import row_size

_FORMATS: dict[Type, formats.Format | codebooks.Format] = {**formats.FORMATS, **codebooks.FORMATS}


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
