"""From float rows and their row of the imatrix (ggml's `quant_weights`) to blocks, by the search of their type."""

import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import F32, Array, Scratch
from convert.errors import OverflowingValueError
from convert.kernels import floats
from convert.kernels.bits import kernel
from convert.kernels.blocks import i_quants, k_quants, mxfp4
from convert.kernels.blocks.feedback import Feedback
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
    batch, is_uniform = _batch_of(values, type_, imatrix_row, scratch)
    if type_ == Type.MXFP4:
        mxfp4.to_mxfp4(floats.widened(values, scratch), batch.imatrix[:-TILE], batch.out)
        peak = floats.peak(values)
    else:
        peak = _FORMATS[type_].quantise(batch, is_uniform=is_uniform)
    return batch.out[: row_size(type_, values.size)], peak


def encode_slab(
    slab: Array, type_: Type, importances: Array, feedback: Feedback, scratch: Scratch
) -> tuple[Array, Array]:
    """Rows of at most 256 F32 weights, with error feedback: their bytes and what those decode to."""
    rows, columns = slab.shape
    if columns < SUPER_BLOCK:
        slab = np.pad(slab, [(0, 0), (0, SUPER_BLOCK - columns)])
    batch, _ = _batch_of(slab.reshape(-1), type_, importances, scratch)
    decoded = scratch.empty((rows + LANES, SUPER_BLOCK), F32)
    if type_ == Type.MXFP4:
        peak = mxfp4.round_slab(batch, feedback, decoded)
        mxfp4.to_mxfp4(decoded[:rows].reshape(-1), _UNIFORM[:-TILE], batch.out)
    else:
        peak = _FORMATS[type_].quantise_slab(batch, feedback, decoded)
    if not peak < overflow_of(type_):
        raise OverflowingValueError(peak, type_.name)
    blocks = batch.out[: rows * batch.super_block_bytes].reshape(rows, -1)
    return blocks[:, : row_size(type_, columns)], decoded[:rows, :columns]


def _batch_of(values: Array, type_: Type, imatrix_row: Array | None, scratch: Scratch) -> tuple[Batch, bool]:
    """And whether all columns are equally important."""
    imatrix, is_uniform = _normalised_imatrix(imatrix_row, scratch)
    super_block_bytes = row_size(type_, SUPER_BLOCK)
    out = scratch.empty((row_size(type_, values.size) + LANES * super_block_bytes + OVERRUN,), np.uint8)
    source, kind = values.view(np.uint8), SOURCE_KINDS[values.dtype]
    return Batch(source, kind, values.size, imatrix, moves_of(type_), super_block_bytes, out), is_uniform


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
