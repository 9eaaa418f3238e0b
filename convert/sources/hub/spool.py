"""Spans of remote files, fetched ahead of the reads and held in a temporary file until their last use.

A shard interleaves each expert's gate, up and down, and the output wants all gates first. So a span that is fetched
for a gate waits for the ups and downs, and a layer's worth of such spans would not fit in memory.
"""

import io
import threading
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from convert import fileio
from convert.containers.stored import StoredTensor, WeightFile
from convert.remarks import logger
from convert.sources.hub.waiting import POLL_SECONDS, Sink, Stop, in_background

SPAN_BYTES = 2**25
_GAPS_PER_SPAN = 4  # fetching an unwanted quarter of a span beats another request

_SPANS_AHEAD = 5
_RECENT_SPANS = 8  # these may yet be read again, by a slower thread or a second pass over a tensor
_BYTES_BETWEEN_WAKINGS = 2**20


@dataclass(eq=False, slots=True)
class Span:
    """Neighbouring tensors, or a part of a large one. A *stage* of the work is one output tensor, say."""

    file: WeightFile
    start: int
    stop: int
    rank: int  # in the order of first use
    first_stage: int
    last_stage: int

    @property
    def size(self) -> int:
        return self.stop - self.start


def plan_spans(uses: Iterable[tuple[int, StoredTensor]], *, joins_gaps: bool = True) -> list[Span]:
    """Spans that cover the tensors, in the order of first use. `uses` are stages and tensors as they are read."""
    parts: dict[WeightFile, list[Span]] = {}
    for rank, (stage, tensor) in enumerate(uses):
        end = tensor.offset + tensor.size
        for start in range(tensor.offset, end, SPAN_BYTES):
            part = Span(tensor.file, start, min(start + SPAN_BYTES, end), rank, stage, stage)
            parts.setdefault(tensor.file, []).append(part)
    longest_gap = SPAN_BYTES // _GAPS_PER_SPAN if joins_gaps else 0
    spans = [span for of_file in parts.values() for span in _joined(of_file, longest_gap)]
    return sorted(spans, key=lambda span: (span.rank, span.start))


def _joined(parts: list[Span], longest_gap: int) -> Iterator[Span]:
    span, *others = sorted(parts, key=lambda part: part.start)
    for part in others:
        if part.stop - span.start > SPAN_BYTES or part.start - span.stop > longest_gap:
            yield span
            span = part
        else:
            span.stop = max(span.stop, part.stop)
            span.rank = min(span.rank, part.rank)
            span.first_stage = min(span.first_stage, part.first_stage)
            span.last_stage = max(span.last_stage, part.last_stage)
    yield span


class Holder(Protocol):
    """A cache of remote files' ranges on disk: a `Spool` or `HeldTensors`."""

    def read_into(self, file: "SpooledFile", buffer: memoryview, offset: int) -> None: ...


class SpooledFile(ABC):
    """A file that costs a request for each range. While it has a spool, it reads through that."""

    name: str
    size: int
    stamp: str
    spool: "Holder | None" = None

    @abstractmethod
    def fetch(self, wanted: range, sink: Sink, stop: Stop) -> None:
        """Pass these bytes to `sink`, in order."""

    def fetch_into(self, buffer: memoryview, offset: int, stop: Stop) -> None:
        """Fill the buffer by a request of its own."""
        data = io.BytesIO()
        self.fetch(range(offset, offset + len(buffer)), data.write, stop)
        buffer[:] = data.getbuffer()


@dataclass(slots=True)
class _Slot:
    """The place of one span in the temporary file."""

    offset: int
    filled: int = 0
    read: int = 0
    failure: Exception | None = None


class Spool:
    """Prefetches the planned spans into equal slots of a temporary file, and reuses each slot once it is read."""

    def __init__(self, planned: Sequence[Span], descriptor: int, room: int, stage: Callable[[], int]) -> None:
        """`room` is the most bytes that the file may take, and `stage` tells the earliest stage that is unfinished."""
        self._planned = planned
        self._descriptor = descriptor
        self._stage = stage
        self._numbers = {span: number for number, span in enumerate(planned)}
        self._by_file: dict[object, list[Span]] = {}
        for span in sorted(planned, key=lambda span: span.start):
            self._by_file.setdefault(span.file, []).append(span)
        self._slot_size = max((span.size for span in planned), default=1)
        self._unused = iter(range(0, room - self._slot_size + 1, self._slot_size))
        self._held: dict[Span, _Slot] = {}  # the one that was read last comes last
        self._begun: set[Span] = set()
        self._has_run_out = False
        self._stop = Stop()
        self._changed = threading.Condition()  # which also guards the descriptor

    def read_into(self, file: SpooledFile, buffer: memoryview, offset: int) -> None:
        while buffer:
            span = self._span_at(file, offset)
            part = buffer[: span.stop - offset] if span else buffer
            if not span or not self._read_held(span, part, offset - span.start):
                file.fetch_into(part, offset, self._stop)
            buffer, offset = buffer[len(part) :], offset + len(part)

    def close(self) -> None:
        """End every fetch and every wait for one. The descriptor is not used after this."""
        with self._changed:
            self._stop.set()
            self._changed.notify_all()

    def _span_at(self, file: SpooledFile, offset: int) -> Span | None:
        of_file = self._by_file.get(file, [])
        position = bisect_right(of_file, offset, key=lambda span: span.start)
        return of_file[position - 1] if position and offset < of_file[position - 1].stop else None

    def _read_held(self, span: Span, buffer: memoryview, offset: int) -> bool:
        """Wait for bytes of a span. False if there is no room for it."""
        with self._changed:
            while True:
                self._stop.check()
                if span not in self._held and not self._begin(span):
                    self._note_lack_of_room()
                    return False
                slot = self._held[span] = self._held.pop(span)
                self._begin_those_after(span)
                if span not in self._held:  # a following span has taken its slot
                    continue
                if slot.filled >= offset + len(buffer):
                    fileio.read_at(self._descriptor, buffer, slot.offset + offset)
                    slot.read += len(buffer)
                    return True
                if slot.failure:
                    raise slot.failure
                self._changed.wait(POLL_SECONDS)

    def _begin_those_after(self, span: Span) -> None:
        first = self._numbers[span] + 1
        for following in self._planned[first : first + _SPANS_AHEAD]:
            if following not in self._begun and not self._begin(following):
                return

    def _begin(self, span: Span) -> bool:
        spent = self._spent_span()
        offset = self._held.pop(spent).offset if spent else next(self._unused, None)
        if offset is None:
            return False
        slot = self._held[span] = _Slot(offset)
        self._begun.add(span)
        in_background(partial(self._fill, span, slot))
        return True

    def _spent_span(self) -> Span | None:
        """A span to evict: its last stage is finished, or it serves only one stage and has been read through."""
        stage = self._stage()
        recent = list(self._held)[-_RECENT_SPANS:]
        for span, slot in self._held.items():
            is_read = span.first_stage == span.last_stage and slot.read >= span.size and span not in recent
            if slot.filled == span.size and (span.last_stage < stage or is_read):
                return span
        return None

    def _fill(self, span: Span, slot: _Slot) -> None:
        assert isinstance(span.file, SpooledFile)
        try:
            span.file.fetch(range(span.start, span.stop), partial(self._append, slot), self._stop)
        except Exception as error:
            slot.failure = error
        with self._changed:
            self._changed.notify_all()

    def _append(self, slot: _Slot, part: bytes) -> None:
        with self._changed:
            self._stop.check()
            fileio.write_at(self._descriptor, memoryview(part), slot.offset + slot.filled)
            slot.filled += len(part)
            if slot.filled % _BYTES_BETWEEN_WAKINGS < len(part):
                self._changed.notify_all()

    def _note_lack_of_room(self) -> None:
        if not self._has_run_out:
            self._has_run_out = True
            logger.info("the output's disk cannot also hold a layer of the source, so reading takes many more requests")
