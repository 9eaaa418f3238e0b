"""The arrays of the hot path, and the reused memory behind them."""

from collections.abc import Callable, Hashable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]

# numpy has no BF16 and numba no F16, so both travel as bit patterns, told apart by signedness.
BF16 = np.dtype(np.uint16)
F16 = np.dtype(np.int16)
F32 = np.dtype(np.float32)


def as_bytes(array: Array) -> memoryview:
    if array.size and array.flags.c_contiguous:  # the usual case, in a third of the time
        return array.data.cast("B")
    return array.reshape(-1).view(np.uint8).data


def as_f32(values: Array) -> Array:
    """For a few values, which are not worth importing the kernels for."""
    if values.dtype == BF16:
        return (values.astype(np.uint32) << 16).view(F32)
    return (values.view(np.float16) if values.dtype == F16 else values).astype(F32)


class Scratch:
    """One thread's buffers. Reusing them spares the page faults of fresh memory."""

    def __init__(self) -> None:
        self._buffers: list[Array] = []
        self._taken = 0
        self._kept: dict[Hashable, tuple[object, Array]] = {}

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """An uninitialised array that is valid until `release`."""
        dtype = np.dtype(dtype)
        size = prod(shape) * dtype.itemsize
        if self._taken == len(self._buffers):
            self._buffers.append(np.empty(size, np.uint8))
        elif self._buffers[self._taken].size < size:
            self._buffers[self._taken] = np.empty(size, np.uint8)
        self._taken += 1
        return np.ndarray(shape, dtype, self._buffers[self._taken - 1])

    def release(self) -> None:
        self._taken = 0

    def keep(self, owner: object, part: Hashable, load: Callable[[], Array]) -> Array:
        """`load()`, unless one of the last two calls was for this part of this very owner.

        It is for data that successive pieces share.
        """
        key = (id(owner), part)
        if key not in self._kept:
            self._kept = dict(list(self._kept.items())[-1:])
            loaded = load()
            self._kept[key] = (owner, loaded)  # while the owner is held, no other object can have its id
        return self._kept[key][1]
