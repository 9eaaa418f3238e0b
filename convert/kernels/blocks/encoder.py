"""From float rows and their row of the imatrix (ggml's `quant_weights`) to blocks, by the search of their type."""

import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import F32, Array, Scratch
from convert.kernels import floats, mxfp4
from convert.kernels.bits import kernel
from convert.kernels.blocks import i_quants, k_quants
from convert.kernels.blocks.record import OVERRUN, moves_of
from convert.kernels.blocks.tile import LANES, SOURCE_KINDS, SUPER_BLOCK, TILE, Batch
from convert.tensor_types import row_size

_FORMATS: dict[Type, k_quants.Format | i_quants.Format] = {**k_quants.FORMATS, **i_quants.FORMATS}

_LEAST_SHARE = np.float32(1e-10)  # of the greatest: a column that the text never used still gets a sensible value
_UNIFORM = np.ones(SUPER_BLOCK + TILE, F32)


def overflow_of(type_: Type) -> float:
    """The least magnitude that the type cannot be sure to reach."""
    return mxfp4.OVERFLOW if type_ == Type.MXFP4 else _FORMATS[type_].overflow


def encode_blocks(values: Array, type_: Type, imatrix_row: Array | None, scratch: Scratch) -> tuple[Array, float]:
    """The bytes, and the largest magnitude. They mean nothing if that is not below the type's overflow."""
    imatrix, is_uniform = _normalised_imatrix(imatrix_row, scratch)
    size, super_block_bytes = row_size(type_, values.size), row_size(type_, SUPER_BLOCK)
    out = scratch.empty((size + LANES * super_block_bytes + OVERRUN,), np.uint8)
    if type_ == Type.MXFP4:
        mxfp4.to_mxfp4(floats.widened(values, scratch), imatrix[:-TILE], out)
        return out[:size], floats.peak(values)
    source, kind = values.view(np.uint8), SOURCE_KINDS[values.dtype]
    batch = Batch(source, kind, values.size, imatrix, moves_of(type_), super_block_bytes, out)
    return out[:size], _FORMATS[type_].quantise(batch, is_uniform=is_uniform)


def _normalised_imatrix(row: Array | None, scratch: Scratch) -> tuple[Array, bool]:
    """A row of the imatrix as positive shares of at most 1, going on for one more tile, and whether all are alike."""
    if row is None:
        return _UNIFORM, True
    imatrix = scratch.empty((row.size + TILE,), F32)
    return imatrix, _normalise(row, imatrix)


@kernel
def _normalise(row: Array, imatrix: Array) -> bool:
    least = greatest = row[0]
    for column in range(row.size):
        value = row[column]
        least = value if value < least else least
        greatest = value if value > greatest else greatest
    for column in range(row.size):
        share = row[column] / greatest
        imatrix[column] = share if share > _LEAST_SHARE else _LEAST_SHARE
    for column in range(row.size, imatrix.size):
        imatrix[column] = imatrix[column - row.size]
    return bool(least == greatest)
