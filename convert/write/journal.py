"""The journal: how much of a plan is safely on disk.

It is JSON lines. The first names the format's version and the plan; each later one records progress.
Lines are only appended, so a kill can tear the last one at worst.
"""

import json
import os
import zlib
from dataclasses import asdict, dataclass

from convert import fileio

VERSION = 1
_TAIL_BYTES = 16384


@dataclass(frozen=True)
class Progress:
    done: int = 0  # bytes of tensor data, counted through all files
    complete: bool = False  # the headers are written too, and only renaming remains
    warning: str = ""  # one that the weights written so far have raised


class Journal:
    def __init__(self, descriptor: int, fingerprint: str) -> None:
        self._descriptor = descriptor
        self._opening = json.dumps({"version": VERSION, "plan": fingerprint}).encode()

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self) -> Progress | None:
        """The last intact record, or None if this is not the journal of this plan."""
        if self._read(0, len(self._opening)) != self._opening:
            return None
        for line in reversed(self._read(max(0, self.size - _TAIL_BYTES), _TAIL_BYTES).splitlines()):
            try:
                record = json.loads(line)
                progress = Progress(int(record["done"]), bool(record["complete"]), str(record["warning"]))
            except (ArithmeticError, KeyError, RecursionError, TypeError, ValueError):
                continue
            if line == self._line(progress):
                return progress
        return Progress()

    def clear(self) -> None:
        os.ftruncate(self._descriptor, 0)
        os.fsync(self._descriptor)

    def begin(self) -> None:
        self._append(self._opening)

    def record(self, progress: Progress) -> None:
        self._append(b"\n" + self._line(progress))

    def _line(self, progress: Progress) -> bytes:
        record = asdict(progress)
        return json.dumps({**record, "check": zlib.crc32(self._opening + json.dumps(record).encode())}).encode()

    def _append(self, data: bytes) -> None:
        fileio.write_at(self._descriptor, memoryview(data), self.size)
        os.fsync(self._descriptor)

    def _read(self, offset: int, count: int) -> bytes:
        buffer = bytearray(count)
        return bytes(buffer[: fileio.read_at(self._descriptor, memoryview(buffer), offset)])
