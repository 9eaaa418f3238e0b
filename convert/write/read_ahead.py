"""Telling remote files what the writer will read, and in which order."""

import os
import shutil
import tempfile
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import accumulate
from math import prod
from typing import NamedTuple

from convert import fileio
from convert.containers.stored import LocalFile, StoredTensor
from convert.plan.plan import Plan, PlannedTensor
from convert.sources.hub.spool import Spool, SpooledFile, plan_spans
from convert.sources.weights import tensors_of
from convert.write.chunks import module_of, module_order

# Asking the system for a local checkpoint's bytes shortly before they are needed.
#
# Its own guesses fail, since the output takes tensors in another order than the shards hold them.

PIECE_BYTES = 2**22
PIECES_AHEAD = 64
_SECONDS_BETWEEN_LOOKS = 0.02


class _Piece(NamedTuple):
    position: int  # about this much of the output is done once the piece has been read
    file: LocalFile
    offset: int
    size: int


@contextmanager
def prefetching(plan: Plan, done: Callable[[], int]) -> Iterator[None]:
    """`done` tells how many bytes of the plan's tensor data are finished."""
    has_ended = threading.Event()

    def run() -> None:
        ahead: deque[int] = deque()
        for piece in _pieces(plan, done()):
            if len(ahead) == PIECES_AHEAD:
                oldest = ahead.popleft()
                while done() < oldest and not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
                    pass
            if has_ended.is_set():
                return
            ahead.append(piece.position)
            with suppress(OSError), fileio.opened(piece.file.path, os.O_RDONLY) as descriptor:  # the reader reports it
                fileio.will_need(descriptor, piece.offset, piece.size)

    threading.Thread(target=run, name="prefetcher", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _pieces(plan: Plan, skip: int) -> Iterator[_Piece]:
    position = 0
    for tensor in plan.tensors:
        if position + tensor.size > skip:
            yield from (piece for piece in _pieces_of(tensor, plan, position) if piece.position > skip)
        position += tensor.size


def _pieces_of(tensor: PlannedTensor, plan: Plan, position: int) -> Iterator[_Piece]:
    weights = tuple(plan.weights[name] for name in dict.fromkeys(each.name for each in tensor.repacker.sources()))
    if sum(prod(weight.shape) for weight in weights) > prod(tensor.shape):  # it reads only parts of them
        return
    stored = list(dict.fromkeys(tensors_of(weights)))
    total, read = sum(each.size for each in stored), 0
    for each in stored:
        for start in range(0, each.size, PIECE_BYTES):
            size = min(PIECE_BYTES, each.size - start)
            read += size
            if isinstance(each.file, LocalFile):
                yield _Piece(position + tensor.size * read // total, each.file, each.offset + start, size)


# Telling remote files what the writer will read, and in which order.

_DISK_RESERVE = 2**26  # for journals, side files and the file system's own needs


@contextmanager
def reading_ahead(plans: Sequence[Plan], done: Callable[[], Sequence[int]], missing_space: int = 0) -> Iterator[None]:
    """Spool remote sources beside the output. Leaving the block ends every wait for them.

    `done` tells how many bytes of each plan are finished, and `missing_space` how many they have yet to take.
    """
    files = [file for plan in plans[:1] for file in plan.source_files if isinstance(file, SpooledFile)]
    if not files:
        yield
        return
    steps, folder = _Steps(plans), plans[0].path.parent
    spans = plan_spans(steps.uses(done()))
    room = shutil.disk_usage(folder).free - missing_space - _DISK_RESERVE
    with (
        tempfile.TemporaryFile(dir=folder, buffering=0) as temporary,
        closing(Spool(spans, temporary.fileno(), room, lambda: steps.current(done()))) as spool,
    ):
        for file in files:
            file.spool = spool
        yield
    # After a failure they keep the closed spool, which stops a thread that is still at work.
    for file in files:
        file.spool = None


class _Steps:
    """Each of the output's modules is one step of the work."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self._plans = plans
        numbers = module_order(plans)
        self._steps = [[numbers[module_of(tensor.name)] for tensor in plan.tensors] for plan in plans]
        self._ends = [list(accumulate(tensor.size for tensor in plan.tensors)) for plan in plans]
        self._count = len(numbers)

    def current(self, done: Sequence[int]) -> int:
        return min((steps[first] for steps, first in self._unfinished(done) if first < len(steps)), default=self._count)

    def uses(self, done: Sequence[int]) -> Iterator[tuple[int, StoredTensor]]:
        """Each remote tensor that is still to be read, with its step."""
        by_step: dict[int, list[tuple[Plan, PlannedTensor]]] = {}
        for plan, (steps, first) in zip(self._plans, self._unfinished(done), strict=True):
            for step, tensor in zip(steps[first:], plan.tensors[first:], strict=True):
                by_step.setdefault(step, []).append((plan, tensor))
        for step in sorted(by_step):
            weights = (plan.weights[each.name] for plan, tensor in by_step[step] for each in tensor.repacker.sources())
            stored = dict.fromkeys(tensors_of(tuple(weights)))
            yield from ((step, tensor) for tensor in stored if isinstance(tensor.file, SpooledFile))

    def _unfinished(self, done: Sequence[int]) -> list[tuple[list[int], int]]:
        """For each plan, its tensors' steps and the index of the first tensor that is not finished."""
        return [
            (steps, bisect_right(ends, count)) for steps, ends, count in zip(self._steps, self._ends, done, strict=True)
        ]
