"""4-bit codes from checkpoints' order into ggml's blocks, without passing through floats.

Checkpoints put codes 2j and 2j+1 in byte j. In a group of n, ggml puts codes j and j + n/2 there.
"""

from typing import Any

import numpy as np

from convert.arrays import Array
from convert.kernels.bits import inline, kernel
from convert.kernels.simd import astype, load, store, view


@inline
def _zipped(low_half: Any, high_half: Any) -> Any:
    low, high = astype(low_half, np.uint16), astype(high_half, np.uint16)
    even = (low & 0x0F) | ((high & 0x0F) << 4)
    odd = (low >> 4) | (high & 0xF0)
    return view(even | (odd << 8), np.uint8)


@kernel
def to_blocks_of_32(pairs: Array, scales: Array, out: Array) -> None:
    """Each block is one element of `scales`, then 16 bytes: Q4_0 for F16 scales and MXFP4 for bytes."""
    size = scales.itemsize + 16
    for block in range(scales.size):
        store(out, block * size, load(scales, block, 1))
        codes = _zipped(load(pairs, 16 * block, 8), load(pairs, 16 * block + 8, 8))
        store(out, block * size + scales.itemsize, codes)


@kernel
def to_nvfp4(pairs: Array, scales: Array, out: Array) -> None:
    """Each block is four scale bytes, then four groups of 8 bytes."""
    for block in range(scales.size // 4):
        store(out, 36 * block, load(scales, 4 * block, 4))
        for group in range(4):
            start = 32 * block + 8 * group
            store(out, 36 * block + 4 + 8 * group, _zipped(load(pairs, start, 4), load(pairs, start + 4, 4)))
