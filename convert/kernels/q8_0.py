"""Q8_0: an F16 scale and 32 signed bytes per block."""

from typing import Any

import numpy as np

from convert.arrays import Array
from convert.kernels.bits import MAGNITUDE, float_from_bits, inline, kernel, to_half
from convert.kernels.simd import astype, largest_lane, load, on_stack, store, view

_BLOCK = 32
_BLOCK_BYTES = 34
_TILE = 64
_SIGN = np.uint32(0x80000000)
_JUST_UNDER_HALF = np.float32(0.49999997).view(np.uint32)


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
    """Encode BF16 or F32 with the bytes of ggml's reference, and return the largest magnitude."""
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
