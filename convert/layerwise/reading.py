"""Rows of repackers, decoded by a pool of threads, which take the weights' checksums from the same reading."""

import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cache
from itertools import groupby

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from arch.repack import Combine, Constant, Map, Repacker, Shape
from convert.arrays import F32, Array, Scratch, as_bytes
from convert.containers.stored import DTYPES
from convert.rows import RowReader, row_ranges, source_run
from convert.sources.weights import PlainWeight, Weight

_RANGES_IN_A_TASK = 4


@dataclass(frozen=True)
class Reading:
    """Rows that are on their way."""

    rows: Array
    tasks: list[Future[None]]

    def result(self) -> Array:
        _finish(self.tasks)
        return self.rows


class _Scratch(Scratch):
    """It hands out the place where the rows are wanted, which spares a copy."""

    destination: Array | None = None

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        wanted = self.destination
        if wanted is None or (wanted.shape, wanted.dtype) != (shape, dtype):
            return super().empty(shape, dtype)
        self.destination = None
        return wanted


class WeightReader:
    """A weight's checksum is made of a digest for each of its `row_ranges`, so it is read in whole ranges."""

    def __init__(self, weights: Mapping[str, Weight], pool: Executor) -> None:
        self._weights, self._pool, self._local = weights, pool, threading.local()
        self._ranges_of_shape = cache(_listed_ranges)
        self._digests: dict[tuple[str, int], bytes] = {}  # by the weight and the first row

    def dtype_of(self, repacker: Repacker) -> np.dtype[np.generic]:
        """One that holds its values exactly: the stored one where they are only moved."""
        weights = [self._weights[source.name] for source in repacker.sources()]
        formats = {each.format if isinstance(each, PlainWeight) else "F32" for each in weights}
        if len(formats) != 1 or formats == {"F64"} or _computes(repacker):
            return F32
        return DTYPES[formats.pop()]

    def start(self, repacker: Repacker, rows: range, out: Array | None = None) -> Reading:
        if out is None:
            out = np.empty((len(rows), repacker.shape[-1]), self.dtype_of(repacker))
        tasks, done = [], 0
        while done < len(rows) and out.size:
            name, ranges = self._ranges_at(repacker, rows[done:])
            if not ranges:
                tasks.append(self._pool.submit(self._repack, repacker, rows[done:], out[done:]))
                break
            count = ranges[-1].stop - ranges[0].start
            tasks.append(self._pool.submit(self._copy, name, ranges, out[done : done + count]))
            done += count
        return Reading(out, tasks)

    def pick(self, repacker: Repacker, rows: Array) -> Array:
        """A few rows of a large table. They count for no checksum."""
        out = np.empty((len(rows), repacker.shape[-1]), self.dtype_of(repacker))

        def fill(part: range) -> None:
            scratch = self._scratch()
            reader = RowReader(lambda name, start, stop: self._weights[name].rows(start, stop, scratch), scratch)
            _store(reader.rows(repacker, rows[part.start : part.stop]), out[part.start : part.stop], scratch)

        list(self._pool.map(fill, row_ranges(out.shape)))
        return out

    def checksum(self, repackers: Iterable[Repacker]) -> str:
        """Of every value of the weights that these are made from. It reads only what has not been read."""
        names = [name for each in repackers for name in dict.fromkeys(source.name for source in each.sources())]
        tasks = [
            self._pool.submit(self._digest, name, run) for name in dict.fromkeys(names) for run in self._unread(name)
        ]
        _finish(tasks)
        digests = (self._digests[name, rows.start] for name in names for rows in self._ranges(name))
        return xxhash.xxh3_128_hexdigest(b"".join(digests))

    def forget_digests(self) -> None:
        self._digests.clear()

    def _ranges(self, name: str) -> list[range]:
        return self._ranges_of_shape(self._weights[name].shape)

    def _ranges_at(self, repacker: Repacker, rows: range) -> tuple[str, list[range]]:
        """The ranges of one weight that are the first of these rows as they stand. There may be none."""
        if not (found := source_run(repacker, rows.start, 1)):
            return "", []
        name, first = found
        every = self._ranges(name)
        position = bisect_right(every, first, key=lambda each: each.start) - 1
        ranges = every[position : position + _RANGES_IN_A_TASK] if every[position].start == first else []
        fitting = (each for each in ranges if each.stop - first <= len(rows))
        return name, [each for each in fitting if source_run(repacker, rows.start, each.stop - first)]

    def _copy(self, name: str, ranges: list[range], out: Array) -> None:
        scratch = self._scratch(out)
        _store(self._read(name, ranges, scratch), out, scratch)

    def _repack(self, repacker: Repacker, rows: range, out: Array) -> None:
        @cache
        def whole(name: str, each: range) -> Array:
            return self._read(name, [each], self._scratch()).copy()

        def load(name: str, start: int, stop: int) -> Array:
            every = self._ranges(name)
            first, last = (bisect_right(every, row, key=lambda each: each.start) for row in (start, stop - 1))
            parts = [
                whole(name, each)[max(0, start - each.start) : stop - each.start] for each in every[first - 1 : last]
            ]
            return np.concatenate(parts)

        scratch = Scratch()
        _store(RowReader(load, scratch).run(repacker, rows), out, scratch)

    def _unread(self, name: str) -> Iterator[list[range]]:
        """Runs of neighbouring ranges."""
        for is_read, group in groupby(self._ranges(name), key=lambda rows: (name, rows.start) in self._digests):
            ranges = [] if is_read else list(group)
            yield from (ranges[start : start + _RANGES_IN_A_TASK] for start in range(0, len(ranges), _RANGES_IN_A_TASK))

    def _digest(self, name: str, ranges: list[range]) -> None:
        self._read(name, ranges, self._scratch())

    def _read(self, name: str, ranges: list[range], scratch: Scratch) -> Array:
        first = ranges[0].start
        values = self._weights[name].rows(first, ranges[-1].stop, scratch)
        for each in ranges:
            part = values[each.start - first : each.stop - first]
            self._digests[name, each.start] = xxhash.xxh3_64(as_bytes(part)).digest()  # this form lets go of the GIL
        return values

    def _scratch(self, destination: Array | None = None) -> Scratch:
        scratch: _Scratch = vars(self._local).setdefault("scratch", _Scratch())
        scratch.release()
        scratch.destination = destination
        return scratch


def _finish(tasks: list[Future[None]]) -> None:
    try:
        for task in tasks:
            task.result()
    finally:  # after a failure or Ctrl-C, nobody waits for the rest
        for task in tasks:
            task.cancel()


def _listed_ranges(shape: Shape) -> list[range]:
    return list(row_ranges(shape))


def _computes(repacker: Repacker) -> bool:
    return isinstance(repacker, Constant | Map | Combine) or any(map(_computes, repacker.inputs))


def _store(values: Array, out: Array, scratch: Scratch) -> None:
    if values.dtype != out.dtype:
        from convert.kernels.floats import widened  # here, since copying needs no numba

        values = widened(values, scratch)
    if values is not out:
        out[...] = values
