"""The journal: how much of a plan is safely on disk.

It is JSON lines. The first names the format's version and the plan; each later one records progress.
Lines are only appended, so a kill can tear the last one at worst.
"""

import json
import os
import zlib
from dataclasses import dataclass

from convert import fileio

VERSION = 1
_TAIL_BYTES = 4096


@dataclass(frozen=True)
class Progress:
    done: int = 0  # bytes of tensor data, counted through all files
    complete: bool = False  # the headers are written too, and only renaming remains


class Journal:
    def __init__(self, descriptor: int, fingerprint: str) -> None:
        self._descriptor = descriptor
        self._fingerprint = fingerprint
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
                progress = Progress(int(record["done"]), bool(record["complete"]))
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
        check = zlib.crc32(f"{self._fingerprint} {progress.done} {progress.complete}".encode())
        return json.dumps({"done": progress.done, "complete": progress.complete, "check": check}).encode()

    def _append(self, data: bytes) -> None:
        fileio.write_at(self._descriptor, memoryview(data), self.size)
        os.fsync(self._descriptor)

    def _read(self, offset: int, count: int) -> bytes:
        buffer = bytearray(count)
        return bytes(buffer[: fileio.read_at(self._descriptor, memoryview(buffer), offset)])
