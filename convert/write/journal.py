"""The journal: how much of a plan is safely on disk, and what it was made from.

It is JSON lines, each a whole record with a checksum, and the last intact one counts. Lines are only appended, so a
kill can tear the last one at worst.
"""

import json
import os
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from convert import fileio
from convert.plan.fingerprint import Fingerprint

_VERSION = 2
_TAIL_BYTES = 16384
_NOT_A_RECORD = (ArithmeticError, KeyError, RecursionError, TypeError, ValueError)


@dataclass(frozen=True)
class Progress:
    done: int = 0  # bytes of tensor data, counted through all files
    complete: bool = False  # the headers are written too, and only renaming remains
    warning: str = ""  # one that the weights written so far have raised
    checksum: int | None = 0  # of the source values behind what is done; version 1 kept none


@dataclass(frozen=True)
class Record:
    progress: Progress
    has_same_stamps: bool  # if not, only the checksum can tell whether the source is the same


class Journal:
    def __init__(self, descriptor: int, fingerprint: Fingerprint) -> None:
        self._descriptor = descriptor
        self._fingerprint = fingerprint

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self) -> Record | None:
        """The last intact record, or None if this is not the journal of this plan."""
        for line, fields in self._last_lines():
            try:
                progress = Progress(
                    int(fields["done"]), bool(fields["complete"]), str(fields["warning"]), int(fields["checksum"])
                )
                fingerprint = Fingerprint(str(fields["plan"]), str(fields["stamped"]))
            except _NOT_A_RECORD:
                continue
            if line == _line(fingerprint, progress):
                is_this_plan = fingerprint.plan == self._fingerprint.plan
                return Record(progress, fingerprint.stamped == self._fingerprint.stamped) if is_this_plan else None
        return self._read_version_1()

    def clear(self) -> None:
        os.ftruncate(self._descriptor, 0)
        fileio.sync(self._descriptor)

    def record(self, progress: Progress) -> None:
        size = self.size
        line = _line(self._fingerprint, progress)
        fileio.write_at(self._descriptor, memoryview(b"\n" + line if size else line), size)
        fileio.sync(self._descriptor)

    def _read_version_1(self) -> Record | None:
        """Its first line names the plan with its stamps, and each later one holds only progress."""
        opening = json.dumps({"version": 1, "plan": self._fingerprint.stamped_v1}).encode()
        if self._read(0, len(opening)) != opening:
            return None
        for _, fields in self._last_lines():
            try:
                check = fields.pop("check")
                if check == zlib.crc32(opening + json.dumps(fields).encode()):
                    return Record(Progress(**fields, checksum=None), has_same_stamps=True)
            except _NOT_A_RECORD:
                continue
        return Record(Progress(), has_same_stamps=True)

    def _last_lines(self) -> Iterator[tuple[bytes, dict[str, Any]]]:
        """Those that hold a JSON object, the latest first."""
        for line in reversed(self._read(max(0, self.size - _TAIL_BYTES), _TAIL_BYTES).splitlines()):
            try:
                fields = json.loads(line)
            except _NOT_A_RECORD:
                continue
            if isinstance(fields, dict):
                yield line, fields

    def _read(self, offset: int, count: int) -> bytes:
        buffer = bytearray(count)
        return bytes(buffer[: fileio.read_at(self._descriptor, memoryview(buffer), offset)])


def _line(fingerprint: Fingerprint, progress: Progress) -> bytes:
    fields = {"version": _VERSION, "plan": fingerprint.plan, "stamped": fingerprint.stamped, **asdict(progress)}
    return json.dumps({**fields, "check": zlib.crc32(json.dumps(fields).encode())}).encode()
