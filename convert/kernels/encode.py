"""Float rows to the bytes of a ggml type."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from convert.arrays import BF16, F16, F32, Array, Scratch
from convert.errors import OverflowingValueError, UnwritableValueError
from convert.kernels import floats
from convert.kernels.blocks.encoder import encode_blocks, overflow_of
from convert.kernels.q8_0 import to_q8_0
from convert.tensor_types import Encoder, facts_of

F16_OVERFLOW = 65520.0  # the least magnitude that rounds to infinity
_BF16_OVERFLOW = 2.0**128 - 2.0**119


@dataclass(frozen=True)
class _Kernel:
    kernel: Callable[[Array, Array], float]
    dtype: np.dtype[np.generic]
    overflow: float


_KERNELS = {
    Type.F32: _Kernel(floats.to_f32, F32, math.inf),
    Type.F16: _Kernel(floats.to_f16, F16, F16_OVERFLOW),
    Type.BF16: _Kernel(floats.to_bf16, BF16, _BF16_OVERFLOW),
    Type.Q8_0: _Kernel(to_q8_0, np.dtype(np.uint8), 127 * F16_OVERFLOW),
}


def encode(rows: Array, type_: Type, scratch: Scratch, importance: Array | None = None) -> Array:
    """`importance` has a value for each column. Types of 8 bits and more have no use for it."""
    if facts_of(type_).encoder is Encoder.BLOCKS:
        return _encode_by_search(rows, type_, scratch, importance)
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


def _encode_by_search(rows: Array, type_: Type, scratch: Scratch, importance: Array | None) -> Array:
    out, peak = encode_blocks(rows.reshape(-1), type_, importance, scratch)
    _check(peak, overflow_of(type_), type_)
    return out


def _check(peak: float, overflow: float, type_: Type) -> None:
    if not math.isfinite(peak):
        kind = "NaN" if math.isnan(peak) else "infinity"
        raise UnwritableValueError(f"holds {kind}. The checkpoint is damaged: download or save it again")
    if peak >= overflow:
        raise OverflowingValueError(peak, type_.name)
