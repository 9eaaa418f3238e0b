"""Weight files, and the tensors in them as ranges of bytes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Protocol

import numpy as np

from arch.repack import Shape
from convert import fileio
from convert.arrays import BF16, F16, F32, Array, Scratch, as_bytes
from convert.containers.jsonfile import refuse_lfs_pointer, require_file
from convert.errors import SourceChangedError

_BYTE = np.dtype(np.uint8)
# By their safetensors names.
DTYPES: dict[str, np.dtype[np.generic]] = {
    "BF16": BF16,
    "F16": F16,
    "F32": F32,
    "F64": np.dtype(np.float64),
    "C64": np.dtype(np.complex64),
    **dict.fromkeys(("BOOL", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), _BYTE),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class WeightFile(Protocol):
    name: str  # for messages
    size: int
    stamp: str  # changes when the contents may have

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill the whole buffer. Any thread may call this."""

    def check_unchanged(self) -> None: ...


def read_bytes(file: WeightFile, offset: int, count: int) -> bytes:
    buffer = bytearray(count)
    file.read_into(memoryview(buffer), offset)
    return bytes(buffer)


def read_start(file: WeightFile) -> bytes:
    """Return the first bytes, which tell a file's format. A Git LFS pointer is refused."""
    start = read_bytes(file, 0, min(file.size, 64))
    refuse_lfs_pointer(file.name, start)
    return start


class LocalFile:
    """Opened anew for each read, so that any number of shards fits under the limit on open files."""

    def __init__(self, path: Path) -> None:
        require_file(path)
        status = path.stat()
        self.path = path.absolute()
        self.name = str(path)
        self.size = status.st_size
        self.stamp = _stamp(status)
        self._modified = status.st_mtime_ns

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self._present(), fileio.opened(self.path, os.O_RDONLY) as descriptor:
            is_complete = fileio.read_at(descriptor, buffer, offset) == len(buffer)
            # Not the whole stamp: chmod and links change st_ctime, and Windows gives fstat another than stat.
            status = os.fstat(descriptor)
            if not is_complete or (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
                raise self._changed()

    def check_unchanged(self) -> None:
        with self._present():
            if _stamp(self.path.stat()) != self.stamp:
                raise self._changed()

    @contextmanager
    def _present(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            if not self.path.parent.is_dir() or not any(self.path.parent.iterdir()):
                raise  # a lost mount
            raise self._changed() from None

    def _changed(self) -> SourceChangedError:
        return SourceChangedError(
            f"{self.name} changed during the run. Wait until nothing writes to it or moves it, then run again."
        )


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


@dataclass(slots=True, unsafe_hash=True)  # never changed; frozen ones take three times as long to make
class StoredTensor:
    name: str
    dtype: str
    shape: Shape
    file: WeightFile
    offset: int

    @property
    def size(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    def is_alias_of(self, other: "StoredTensor") -> bool:
        """Whether both name the same bytes, as the two of a tied pair do in a pickle."""
        return replace(self, name=other.name) == other

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        """Rows of the tensor seen as a matrix: all axes but the last count as rows."""
        out = scratch.empty((stop - start, self.columns), DTYPES[self.dtype])
        self.file.read_into(as_bytes(out), self.offset + start * self.columns * out.itemsize)
        return out
