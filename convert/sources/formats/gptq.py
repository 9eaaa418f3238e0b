"""GPTQ, AWQ and AutoRound. All store a matrix as [in, out], so each of our rows is a column of theirs."""

import mmap
import threading
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from arch.repack import Shape
from convert.arrays import F32, Array, Scratch
from convert.containers.stored import DTYPES, StoredTensor
from convert.errors import InputError
from convert.sources.formats.companions import SCALE_DTYPES, Companions, apply_group_scales, expect, mismatch
from convert.sources.formats.packed import group_size, unpack_rows
from convert.sources.formats.settings import Settings, unreadable
from convert.sources.weights import Weight

_BAND_WEIGHTS = 2**25  # of up to 4 bits
_READ_BYTES = 2**21
_MAPPED_BYTES = 2**22
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # where each of eight outputs lies in its word
_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "auto-round": "AutoRound"}
# GPTQModel spreads 5 to 7 bits over planes, where AutoRound packs them end to end.
_WIDTHS = {"gptq": (2, 3, 4, 8), "awq": (4,), "auto-round": (2, 3, 4, 5, 6, 7, 8)}


@dataclass(frozen=True, slots=True)
class ColumnarWeight(Weight):
    bits: int
    scales: StoredTensor  # [groups, out]
    zeros: StoredTensor  # [groups, out * bits / 32]
    column_groups: StoredTensor | None
    group: int
    settings: Settings

    @property
    def shape(self) -> Shape:
        return _unpacked_shape(self.stored, self.bits, self.settings)

    @property
    def format(self) -> str:
        return _NAMES[self.settings.method]

    @property
    def prefers_f16(self) -> bool:
        return self.scales.dtype == "F16"

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        band_weights = _BAND_WEIGHTS * 4 // max(4, self.bits)
        height = 32 * max(1, band_weights // self.shape[1] // 32)  # so that a band holds whole words at any width
        parts = []
        for first in range(start - start % height, stop, height):
            band = _shared_band(self, first, min(first + height, self.shape[0]))
            parts.append(band.rows(max(start, first) - first, min(stop, first + height) - first, scratch))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class _Band:
    """A range of a weight's rows, still packed. Gathering them takes a pass over the tensor, so threads share it."""

    def __init__(self, weight: ColumnarWeight, start: int, stop: int) -> None:
        self._weight, self._start, self._stop = weight, start, stop
        self._lock = threading.Lock()
        self._arrays: tuple[Array, Array, Array] | None = None

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        from convert.kernels.floats import widened

        weight = self._weight
        with self._lock:
            if self._arrays is None:
                self._arrays = self._load()
            codes, scales, zeros = self._arrays
        if weight.settings.is_awq:
            values = _awq_rows(codes, start, stop, scratch)
        else:
            values = unpack_rows(codes[start:stop], weight.bits, weight.shape[1], scratch)
        scales = widened(scales[start:stop], scratch)
        return apply_group_scales(values, scales, zeros[start:stop], weight.group, weight.column_groups, scratch)

    def _load(self) -> tuple[Array, Array, Array]:
        weight, outputs = self._weight, slice(self._start, self._stop)
        words = slice(self._start * weight.bits // 32, self._stop * weight.bits // 32)
        codes = _columns(weight.stored, words if weight.settings.is_awq else outputs).view(np.uint32)
        return codes, _columns(weight.scales, outputs), self._zeros(_columns(weight.zeros, words).view(np.uint32))

    def _zeros(self, words: Array) -> Array:
        """A row for each output, from words that pack the outputs down each column."""
        settings, bits, count = self._weight.settings, self._weight.bits, self._stop - self._start
        if settings.is_awq:
            return _awq_rows(words, 0, count, Scratch()).astype(np.int16)
        if settings.zeros_are_decremented and settings.zeros_borrow:
            words += 0xFFFFFFFF // (2**bits - 1)  # a one in each code
        zeros = unpack_rows(words.T.copy(), bits, count, Scratch()).T.astype(np.int16, order="C")
        if settings.zeros_are_decremented and not settings.zeros_borrow:
            zeros += 1
            if settings.method == "gptq":  # AutoRound does not wrap
                zeros &= 2**bits - 1
        return zeros


_shared_band = lru_cache(maxsize=2)(_Band)  # pieces start in order, so few bands are in demand at once


def _columns(tensor: StoredTensor, wanted: slice) -> Array:
    """Columns of a stored matrix, as rows."""
    dtype, height = DTYPES[tensor.dtype], tensor.shape[0]
    shape = (wanted.stop - wanted.start, height)
    size = prod(shape) * dtype.itemsize
    # malloc would keep freed bands in each thread's arena, whereas a mapping goes back to the system.
    out = np.ndarray(shape, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY) if size >= _MAPPED_BYTES else None)
    scratch, stride = Scratch(), max(1, _READ_BYTES // (tensor.columns * dtype.itemsize))
    for start in range(0, height, stride):
        scratch.release()
        out[:, start : start + stride] = tensor.rows(start, min(start + stride, height), scratch)[:, wanted].T
    return out


def _awq_rows(words: Array, start: int, stop: int, scratch: Scratch) -> Array:
    """Rows of a matrix that packs eight rows into each row of words."""
    from convert.kernels.decode import from_uint4_lanes

    rows = np.arange(start, stop)
    out = scratch.empty((len(rows), words.shape[1]), F32)
    from_uint4_lanes(words, rows // 8, 4 * _AWQ_PLACES[rows % 8], out)
    return out


def assemble(name: str, codes: StoredTensor, companions: Companions, settings: Settings) -> ColumnarWeight:
    if settings.method not in _NAMES:
        raise InputError(
            f"{codes.name} is packed, but the config names no GPTQ, AWQ or AutoRound. Restore quantization_config."
        )
    module = name.removesuffix(".qweight")
    scales, zeros = (companions.require(codes, f"{module}.{part}") for part in ("scales", "qzeros"))
    expect(codes, ("I32",), codes.shape[-2:], codes)
    bits = _bits(codes, scales, zeros, settings)
    rows, columns = _unpacked_shape(codes, bits, settings)
    count = scales.shape[0] if scales.shape else 0
    group = group_size(columns, count, settings)
    if group is None or rows * bits % 32:
        raise mismatch(scales, codes, "one scale per output and group of group_size inputs")
    expect(scales, SCALE_DTYPES, (count, rows), codes)
    expect(zeros, ("I32",), (count, rows * bits // 32), codes)
    column_groups = companions.take_column_groups(f"{module}.g_idx", columns, codes)
    return ColumnarWeight(codes, bits, scales, zeros, column_groups, group, settings)


def _unpacked_shape(codes: StoredTensor, bits: int, settings: Settings) -> tuple[int, int]:
    """AWQ packs outputs into a word, and GPTQ inputs."""
    height, width = codes.shape
    return (8 * width, height) if settings.is_awq else (width, 32 * height // bits)


def _bits(codes: StoredTensor, scales: StoredTensor, zeros: StoredTensor, settings: Settings) -> int:
    """Each output has a scale and a packed zero, so their shapes give the width, whatever the config sets by module."""
    bits, remainder = divmod(32 * zeros.columns, max(1, scales.columns))
    if remainder or not 0 < bits <= 8 or zeros.shape[:-1] != scales.shape[:-1]:
        raise mismatch(zeros, codes, f"a packed zero for each of {scales.name} {list(scales.shape)}")
    method = "awq" if settings.is_awq else settings.method
    if bits not in _WIDTHS[method]:
        raise InputError(f"{codes.name}: {unreadable(f'{bits}-bit {method}')}")
    if bits == 3 and settings.zeros_are_decremented and settings.zeros_borrow:
        raise InputError(
            f"{codes.name} is GPTQModel's 3-bit GPTQ, whose zero points mean different things in its versions. "
            "Convert the original checkpoint, or save this one in the gptq_v2 format."
        )
    return bits
