"""Groups of remote tensors, such as layers, fetched into temporary files for work that reads them in any order."""

import tempfile
import threading
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from convert import fileio
from convert.containers.stored import StoredTensor, WeightFile
from convert.sources.hub import spool
from convert.sources.hub.spool import SpooledFile
from convert.sources.hub.waiting import POLL_SECONDS, Stop, in_background

_REQUESTS_AT_ONCE = 6


def is_remote(file: WeightFile) -> bool:
    return isinstance(file, SpooledFile)


@dataclass(eq=False)
class _Range:
    """Neighbouring tensors, or a part of a large one, which one request fetches."""

    file: SpooledFile
    start: int
    stop: int
    place: int  # in the temporary file
    filled: int = 0
    failure: Exception | None = None
    has_ended: threading.Event = field(default_factory=threading.Event)


class _Group:
    def __init__(self, tensors: Sequence[StoredTensor], folder: Path | None) -> None:
        self.ranges = list(_ranges_of(tensors))
        self._by_file: dict[object, list[_Range]] = {}
        for each in self.ranges:
            self._by_file.setdefault(each.file, []).append(each)
        self._temporary = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115  # until `close`
        self._stop, self._lock = Stop(), threading.Lock()

    def range_at(self, file: SpooledFile, offset: int) -> _Range | None:
        of_file = self._by_file.get(file, [])
        position = bisect_right(of_file, offset, key=lambda each: each.start)
        return of_file[position - 1] if position and offset < of_file[position - 1].stop else None

    def fetch(self, wanted: _Range) -> None:
        def append(data: bytes) -> None:
            with self._lock:
                self._stop.check()
                fileio.write_at(self._temporary.fileno(), memoryview(data), wanted.place + wanted.filled)
            wanted.filled += len(data)

        try:
            self._stop.check()
            wanted.file.fetch(range(wanted.start, wanted.stop), append, self._stop)
        except Exception as error:
            wanted.failure = error
        wanted.has_ended.set()

    def read_into(self, buffer: memoryview, held: _Range, offset: int) -> None:
        while not held.has_ended.wait(POLL_SECONDS):
            self._stop.check()
        if held.failure:
            raise held.failure
        with self._lock:
            self._stop.check()
            fileio.read_at(self._temporary.fileno(), buffer, held.place + offset - held.start)

    def close(self) -> None:
        with self._lock:
            self._stop.set()
            self._temporary.close()


class HeldTensors:
    """Until it is closed, the files of the tensors that it holds read through it."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self._groups: dict[Hashable, _Group] = {}
        self._files: set[SpooledFile] = set()
        self._waiting: SimpleQueue[tuple[_Group, _Range] | None] = SimpleQueue()
        self._stop = Stop()

    def hold(self, groups: Mapping[Any, Sequence[StoredTensor]]) -> None:
        """Drop all others, and begin to fetch those that are new, in this order."""
        for key in self._groups.keys() - groups.keys():
            self._groups.pop(key).close()
        for key, tensors in groups.items():
            if tensors and key not in self._groups:
                self._begin(key, _Group(tensors, self.folder))

    def read_into(self, file: SpooledFile, buffer: memoryview, offset: int) -> None:
        while buffer:
            found = ((group, group.range_at(file, offset)) for group in list(self._groups.values()))
            group, held = next(((group, held) for group, held in found if held), (None, None))
            if not (group and held):
                data = bytearray()
                file.fetch(range(offset, offset + len(buffer)), data.extend, self._stop)
                buffer[:] = data
                return
            count = min(len(buffer), held.stop - offset)
            group.read_into(buffer[:count], held, offset)
            buffer, offset = buffer[count:], offset + count

    def close(self) -> None:
        self._stop.set()
        self.hold({})
        self._waiting.put(None)
        for file in self._files:
            file.spool = None

    def _begin(self, key: Hashable, group: _Group) -> None:
        for _ in range(0 if self._files else _REQUESTS_AT_ONCE):
            in_background(self._fetch_until_closed)
        self._groups[key] = group
        for each in group.ranges:
            each.file.spool = self
            self._files.add(each.file)
            self._waiting.put((group, each))

    def _fetch_until_closed(self) -> None:
        for group, wanted in iter(self._waiting.get, None):
            group.fetch(wanted)
        self._waiting.put(None)  # for the next thread


def _ranges_of(tensors: Sequence[StoredTensor]) -> Iterator[_Range]:
    """They hold no byte of any other tensor."""
    runs: list[tuple[WeightFile, int, int]] = []
    for tensor in sorted(tensors, key=lambda each: (each.file.name, each.offset)):
        if runs and runs[-1][0] is tensor.file and tensor.offset <= runs[-1][2]:
            runs[-1] = tensor.file, runs[-1][1], max(runs[-1][2], tensor.offset + tensor.size)
        else:
            runs.append((tensor.file, tensor.offset, tensor.offset + tensor.size))
    place = 0
    for file, first, end in runs:
        assert isinstance(file, SpooledFile)
        for start in range(first, end, spool.SPAN_BYTES):
            stop = min(start + spool.SPAN_BYTES, end)
            yield _Range(file, start, stop, place)
            place += stop - start
