"""Float rows to the bytes of any ggml type. Q8_0 (`block_q8_0`) needs no search, and is encoded here."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from convert.arrays import BF16, F16, F32, Array, Scratch
from convert.errors import OverflowingValueError, UnwritableValueError
from convert.kernels import floats
from convert.kernels.bits import MAGNITUDE, float_from_bits, inline, kernel, to_half
from convert.kernels.blocks.encoder import encode_blocks, overflow_of
from convert.kernels.simd import astype, largest_lane, load, on_stack, store, view
from convert.tensor_types import Encoder, facts_of

# Q8_0: an F16 scale and 32 signed bytes for each block.
_BLOCK = 32
_BLOCK_BYTES = 34
_TILE = 64
_SIGN = np.uint32(0x80000000)
_JUST_UNDER_HALF = np.float32(0.49999997).view(np.uint32)

_F16_OVERFLOW = 65520.0  # the least magnitude that rounds to infinity
_BF16_OVERFLOW = 2.0**128 - 2.0**119


def encode(rows: Array, type_: Type, scratch: Scratch, imatrix_row: Array | None = None) -> Array:
    """`imatrix_row` has a value for each column. Types of 8 bits and more have no use for it."""
    if facts_of(type_).encoder is Encoder.BLOCKS:
        out, peak = encode_blocks(rows.reshape(-1), type_, imatrix_row, scratch)
        _check(peak, overflow_of(type_), type_)
        return out
    encoder = _KERNELS[type_]
    values = out = rows.reshape(-1)
    if values.dtype == encoder.dtype:
        peak = floats.peak(values)
    else:
        block, block_bytes = GGML_QUANT_SIZES[type_]
        if block > 1 and values.dtype == F16:  # block kernels take BF16 or F32
            values = floats.widened(values, scratch)
        out = scratch.empty((values.size // block * block_bytes // encoder.dtype.itemsize,), encoder.dtype)
        peak = encoder.kernel(values, out)
    _check(peak, encoder.overflow, type_)
    return out


def _check(peak: float, overflow: float, type_: Type) -> None:
    if not math.isfinite(peak):
        kind = "NaN" if math.isnan(peak) else "infinity"
        raise UnwritableValueError(f"holds {kind}. The checkpoint is damaged: download or save it again")
    if peak >= overflow:
        raise OverflowingValueError(peak, type_.name)


@inline
def _block_peak(values: Array, start: int) -> Any:
    """As F32 bits. On bit patterns the order is that of the magnitudes, with NaN on top."""
    block = load(values, start, _BLOCK)
    if values.itemsize == 2:
        return np.uint32(largest_lane(view(block, np.uint16) & 0x7FFF) << 16)
    return largest_lane(view(block, np.uint32) & MAGNITUDE)


@inline
def _store_rounded(out: Array, start: int, scaled: Any) -> None:
    """Halves round away from zero."""
    nudge = view((view(scaled, np.uint32) & _SIGN) | _JUST_UNDER_HALF, np.float32)
    store(out, start, astype(scaled + nudge, np.int8))


@kernel
def to_q8_0(values: Array, out: Array) -> Any:
    """Encode BF16 or F32 with the bytes of ggml's `quantize_row_q8_0_ref`, and return the largest magnitude."""
    largest = np.uint32(0)
    peaks = on_stack(_TILE, np.uint32)
    inverses = on_stack(_TILE, np.float32)
    scales = on_stack(_TILE, np.uint16)
    blocks = values.size // _BLOCK
    # Working by tiles lets the divisions of many blocks share an instruction.
    for first in range(0, blocks, _TILE):
        count = min(_TILE, blocks - first)
        for block in range(count):
            peaks[block] = _block_peak(values, (first + block) * _BLOCK)
        for block in range(count):
            largest = max(largest, peaks[block])
            scale = float_from_bits(peaks[block]) / np.float32(127)
            inverse = np.float32(1) / scale
            inverses[block] = inverse if inverse < np.float32(np.inf) else np.float32(0)
            scales[block] = to_half(scale)
        for block in range(count):
            source, target = (first + block) * _BLOCK, (first + block) * _BLOCK_BYTES
            store(out, target, load(scales, block, 1))
            if values.itemsize == 2:
                wide = astype(view(load(values, source, _BLOCK), np.uint16), np.uint32) << 16
                _store_rounded(out, target + 2, view(wide, np.float32) * inverses[block])
            else:
                _store_rounded(out, target + 2, view(load(values, source, _BLOCK), np.float32) * inverses[block])
    return float_from_bits(largest)


@dataclass(frozen=True)
class _Kernel:
    kernel: Callable[[Array, Array], float]
    dtype: np.dtype[np.generic]
    overflow: float


_KERNELS = {
    Type.F32: _Kernel(floats.to_f32, F32, math.inf),
    Type.F16: _Kernel(floats.to_f16, F16, _F16_OVERFLOW),
    Type.BF16: _Kernel(floats.to_bf16, BF16, _BF16_OVERFLOW),
    Type.Q8_0: _Kernel(to_q8_0, np.dtype(np.uint8), 127 * _F16_OVERFLOW),
}
