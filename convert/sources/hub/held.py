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
    """Tensors that share a temporary file, and are dropped together."""

    def __init__(self, tensors: Sequence[StoredTensor], folder: Path | None) -> None:
        self.ranges = list(_ranges_of(tensors))
        self._by_file: dict[object, list[_Range]] = {}
        for each in self.ranges:
            self._by_file.setdefault(each.file, []).append(each)
        self._temporary = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115  # until `close`
        self._stop = Stop()
        self._lock = threading.Lock()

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
    """A cache of groups of remote tensors on disk. Until it is closed, all reads of their files go through it."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self._groups: dict[Hashable, _Group] = {}
        self._files: set[SpooledFile] = set()
        self._waiting: SimpleQueue[tuple[_Group, _Range] | None] = SimpleQueue()
        self._stop = Stop()

    def hold(self, groups: Mapping[Any, Sequence[StoredTensor]]) -> None:
        """Drop all other groups, and begin to fetch those that are new, in this order."""
        for key in self._groups.keys() - groups.keys():
            self._groups.pop(key).close()
        for key, tensors in groups.items():
            if tensors and key not in self._groups:
                self._begin(key, _Group(tensors, self.folder))

    def read_into(self, file: SpooledFile, buffer: memoryview, offset: int) -> None:
        while buffer:
            found = self._find(file, offset)
            if not found:
                file.fetch_into(buffer, offset, self._stop)
                return
            group, held = found
            count = min(len(buffer), held.stop - offset)
            group.read_into(buffer[:count], held, offset)
            buffer, offset = buffer[count:], offset + count

    def close(self) -> None:
        self._stop.set()
        self.hold({})
        self._waiting.put(None)
        for file in self._files:
            file.spool = None

    def _find(self, file: SpooledFile, offset: int) -> tuple[_Group, _Range] | None:
        for group in list(self._groups.values()):  # a copy, since `hold` may run on another thread
            if held := group.range_at(file, offset):
                return group, held
        return None

    def _begin(self, key: Hashable, group: _Group) -> None:
        if not self._files:  # the first group starts the threads
            for _ in range(_REQUESTS_AT_ONCE):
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
    """Ranges that cover these tensors, and no byte of any other."""
    runs: dict[WeightFile, list[range]] = {}
    for tensor in sorted(tensors, key=lambda each: (each.file.name, each.offset)):
        of_file = runs.setdefault(tensor.file, [])
        end = tensor.offset + tensor.size
        if of_file and tensor.offset <= of_file[-1].stop:
            of_file[-1] = range(of_file[-1].start, max(of_file[-1].stop, end))
        else:
            of_file.append(range(tensor.offset, end))
    place = 0
    for file, of_file in runs.items():
        assert isinstance(file, SpooledFile)
        for run in of_file:
            for start in run[:: spool.SPAN_BYTES]:
                stop = min(start + spool.SPAN_BYTES, run.stop)
                yield _Range(file, start, stop, place)
                place += stop - start
