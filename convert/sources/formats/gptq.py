"""4-bit GPTQ and AWQ. Both store a matrix as [in, out], so each of our rows is a column of theirs."""

import threading
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from arch.repack import Shape
from convert.arrays import F32, Array, Scratch
from convert.errors import InputError
from convert.sources.formats.companions import SCALE_DTYPES, Companions, expect, mismatch
from convert.sources.formats.int4 import dequantise, group_size, unpack_rows
from convert.sources.formats.settings import Settings
from convert.sources.stored import DTYPES, StoredTensor
from convert.sources.weights import Weight

_BAND_WEIGHTS = 2**25
_READ_BYTES = 2**21
_NATURAL_SHIFTS = 4 * np.arange(8)
_AWQ_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7])  # where each of eight outputs lies in its word


@dataclass(frozen=True, slots=True)
class ColumnarWeight(Weight):
    scales: StoredTensor  # [groups, out]
    zeros: StoredTensor  # [groups, out / 8]
    column_groups: StoredTensor | None
    group: int
    settings: Settings

    @property
    def is_awq(self) -> bool:
        return self.settings.method == "awq"

    @property
    def shape(self) -> Shape:
        rows, columns = self.stored.shape
        return (8 * columns, rows) if self.is_awq else (columns, 8 * rows)

    @property
    def format(self) -> str:
        return self.settings.method.upper()

    @property
    def prefers_f16(self) -> bool:
        return self.scales.dtype == "F16"

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        height = 8 * max(1, _BAND_WEIGHTS // self.shape[1] // 8)
        pieces = []
        for first in range(start - start % height, stop, height):
            band = _shared_band(self, first, min(first + height, self.shape[0]))
            pieces.append(band.rows(max(start, first) - first, min(stop, first + height) - first, scratch))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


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
            codes, scales, zeros = self._arrays = self._arrays or self._load()
        shifts = _AWQ_SHIFTS if weight.is_awq else _NATURAL_SHIFTS
        values = (
            _lanes(codes, start, stop, shifts, scratch) if weight.is_awq else unpack_rows(codes[start:stop], scratch)
        )
        zeros = _lanes(zeros, start, stop, shifts, scratch)
        return dequantise(
            values, widened(scales[start:stop], scratch), zeros, weight.group, weight.column_groups, scratch
        )

    def _load(self) -> tuple[Array, Array, Array]:
        weight, outputs = self._weight, slice(self._start, self._stop)
        words = slice(self._start // 8, self._stop // 8)
        zeros = _columns(weight.zeros, words).view(np.uint32)
        if weight.settings.zeros_are_decremented and weight.settings.zeros_borrow:
            zeros += 0x11111111
        elif weight.settings.zeros_are_decremented:
            zeros = ((zeros & 0x77777777) + 0x11111111) ^ (zeros & 0x88888888)
        codes = _columns(weight.stored, words if weight.is_awq else outputs).view(np.uint32)
        return codes, _columns(weight.scales, outputs), zeros


_shared_band = lru_cache(maxsize=4)(_Band)


def _columns(tensor: StoredTensor, wanted: slice) -> Array:
    """Columns of a stored matrix, as rows."""
    dtype, height = DTYPES[tensor.dtype], tensor.shape[0]
    out = np.empty((wanted.stop - wanted.start, height), dtype)
    scratch, step = Scratch(), max(1, _READ_BYTES // (tensor.columns * dtype.itemsize))
    for start in range(0, height, step):
        scratch.release()
        out[:, start : start + step] = tensor.rows(start, min(start + step, height), scratch)[:, wanted].T
    return out


def _lanes(words: Array, start: int, stop: int, shifts: Array, scratch: Scratch) -> Array:
    """Rows of a matrix that packs eight rows into each row of words."""
    from convert.kernels.decode import from_uint4_lanes

    rows = np.arange(start, stop)
    out = scratch.empty((len(rows), words.shape[1]), F32)
    from_uint4_lanes(words, rows // 8, shifts[rows % 8], out)
    return out


def assemble(name: str, codes: StoredTensor, companions: Companions, settings: Settings) -> ColumnarWeight:
    if settings.method not in ("gptq", "awq"):
        raise InputError(
            f"{codes.name} is packed, but the config names neither GPTQ nor AWQ. Restore quantization_config."
        )
    module = name.removesuffix(".qweight")
    scales, zeros = (companions.require(codes, f"{module}.{part}") for part in ("scales", "qzeros"))
    expect(codes, ("I32",), codes.shape[-2:], codes)
    height, width = codes.shape
    rows, columns = (8 * width, height) if settings.method == "awq" else (width, 8 * height)
    count = scales.shape[0] if scales.shape else 0
    group = group_size(columns, count, settings)
    if group is None or rows % 8:
        raise mismatch(scales, codes, "one scale per output and group of group_size inputs")
    expect(scales, SCALE_DTYPES, (count, rows), codes)
    expect(zeros, ("I32",), (count, rows // 8), codes)
    if column_groups := companions.take(f"{module}.g_idx"):
        expect(column_groups, ("I32", "I64"), (columns,), codes)
    return ColumnarWeight(codes, scales, zeros, column_groups, group, settings)
