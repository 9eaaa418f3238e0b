"""Reading ahead of the writer, in the order of the output: into the page cache, or from remote files into a spool."""

import os
import shutil
import tempfile
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from math import prod
from typing import NamedTuple

from convert import fileio
from convert.containers.stored import LocalFile, StoredTensor
from convert.plan.plan import Plan, PlannedTensor
from convert.sources.hub.spool import Spool, SpooledFile, plan_spans
from convert.sources.weights import tensors_of

_EXTENT_BYTES = 2**22
_EXTENTS_AHEAD = 64
_SECONDS_BETWEEN_LOOKS = 0.02

_DISK_RESERVE = 2**26  # for journals, side files and the file system's own needs


@contextmanager
def prefetching(plan: Plan, done: Callable[[], int]) -> Iterator[None]:
    """Ask the system for a local checkpoint's bytes shortly before they are needed.

    Its own guesses fail, since the output takes tensors in another order than the shards hold them. `done` tells how
    many bytes of the plan's tensor data are finished.
    """
    has_ended = threading.Event()

    def run() -> None:
        ahead: deque[int] = deque()
        for extent in _extents(plan, done()):
            if len(ahead) == _EXTENTS_AHEAD:
                oldest = ahead.popleft()
                while done() < oldest and not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
                    pass
            if has_ended.is_set():
                return
            ahead.append(extent.position)
            with suppress(OSError), fileio.opened(extent.file.path, os.O_RDONLY) as descriptor:  # the reader reports it
                fileio.will_need(descriptor, extent.offset, extent.size)

    threading.Thread(target=run, name="prefetcher", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


@contextmanager
def reading_ahead(plans: Sequence[Plan], done: Callable[[], Sequence[int]], missing_space: int = 0) -> Iterator[None]:
    """Spool remote sources beside the output. Leaving the block ends every wait for them.

    `done` tells how many bytes of each plan are finished, and `missing_space` how many they have yet to take.
    """
    files = [file for plan in plans[:1] for file in plan.source_files if isinstance(file, SpooledFile)]
    if not files:
        yield
        return
    order, folder = _ModuleOrder(plans), plans[0].path.parent
    # What the layer pass leaves lies between matrices that it has fetched already.
    spans = plan_spans(order.uses(done()), joins_gaps=not all(plan.feedback_digest for plan in plans))
    room = shutil.disk_usage(folder).free - missing_space - _DISK_RESERVE
    with (
        tempfile.TemporaryFile(dir=folder, buffering=0) as temporary,
        closing(Spool(spans, temporary.fileno(), room, lambda: order.current(done()))) as spool,
    ):
        for file in files:
            file.spool = spool
        yield
    # After a failure they keep the closed spool, which stops a thread that is still at work.
    for file in files:
        file.spool = None


def module_order(plans: Sequence[Plan]) -> dict[str, int]:
    """Number the output's modules. Plans that are written together go through them side by side."""
    modules = dict.fromkeys(module_of(tensor.name) for plan in plans for tensor in plan.tensors)
    return {module: number for number, module in enumerate(modules)}


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


class _Extent(NamedTuple):
    position: int  # about this much of the output is done once the extent has been read
    file: LocalFile
    offset: int
    size: int


def _extents(plan: Plan, skip: int) -> Iterator[_Extent]:
    for tensor, _, _, position in plan.work:
        if position + tensor.size > skip:
            yield from (extent for extent in _extents_of(tensor, plan, position) if extent.position > skip)


def _extents_of(tensor: PlannedTensor, plan: Plan, position: int) -> Iterator[_Extent]:
    weights = tuple(plan.weights[name] for name in dict.fromkeys(each.name for each in tensor.repacker.sources()))
    if sum(prod(weight.shape) for weight in weights) > prod(tensor.shape):  # it reads only parts of them
        return
    stored = list(dict.fromkeys(tensors_of(weights)))
    total, read = sum(each.size for each in stored), 0
    for each in stored:
        for start in range(0, each.size, _EXTENT_BYTES):
            size = min(_EXTENT_BYTES, each.size - start)
            read += size
            if isinstance(each.file, LocalFile):
                yield _Extent(position + tensor.size * read // total, each.file, each.offset + start, size)


class _ModuleOrder:
    """The output's modules take turns. The spool fetches and frees by their numbers."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self._plans = plans
        numbers = module_order(plans)
        self._turns = [[numbers[module_of(each.tensor.name)] for each in plan.work] for plan in plans]
        self._ends = [[each.position + each.tensor.size for each in plan.work] for plan in plans]
        self._count = len(numbers)

    def current(self, done: Sequence[int]) -> int:
        return min((turns[first] for turns, first in self._unfinished(done) if first < len(turns)), default=self._count)

    def uses(self, done: Sequence[int]) -> Iterator[tuple[int, StoredTensor]]:
        """Each remote tensor that is still to be read, with its turn."""
        by_turn: dict[int, list[tuple[Plan, PlannedTensor]]] = {}
        for plan, (turns, first) in zip(self._plans, self._unfinished(done), strict=True):
            for turn, placed in zip(turns[first:], plan.work[first:], strict=True):
                by_turn.setdefault(turn, []).append((plan, placed.tensor))
        for turn in sorted(by_turn):
            weights = (plan.weights[each.name] for plan, tensor in by_turn[turn] for each in tensor.repacker.sources())
            stored = dict.fromkeys(tensors_of(tuple(weights)))
            yield from ((turn, tensor) for tensor in stored if isinstance(tensor.file, SpooledFile))

    def _unfinished(self, done: Sequence[int]) -> list[tuple[list[int], int]]:
        """For each plan, its tensors' turns and the index of the first tensor that is not finished."""
        return [
            (turns, bisect_right(ends, count)) for turns, ends, count in zip(self._turns, self._ends, done, strict=True)
        ]
