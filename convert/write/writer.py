"""The writer: threads take pieces in file order, compute them, and write each at its planned offset."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby

from convert import fileio
from convert.arrays import Scratch, as_bytes
from convert.errors import InputError
from convert.partial import require_space
from convert.plan.plan import Plan
from convert.remarks import Remarks, logger
from convert.tensor_types import block_size
from convert.threads import COPYING_THREADS, OnProgress, thread_count
from convert.write.pieces import Piece, PieceRows, Tally, add_checksums, load_kernels, needs_kernels, pieces_of
from convert.write.read_ahead import module_of, module_order, prefetching, reading_ahead
from convert.write.staging import Staging, open_staging

Task = dict[int, Piece]  # the same rows of the same tensor, by the number of each plan that still needs them
# The layer pass. It puts and records the tensors that get error feedback, which come first in a plan's work.
Rounder = Callable[[Sequence[Staging], OnProgress | None], None]

_SECONDS_BETWEEN_RECORDS = 0.25
_RESERVED_AT_ONCE = 32 * 2**20


def write(plan: Plan, threads: int, progress: OnProgress | None, remarks: Remarks) -> int:
    """Return the checksum of the source values."""
    with write_plans([plan], threads, progress, remarks) as (staging,):
        return staging.done.checksum


@contextmanager
def write_plans(
    plans: Sequence[Plan], threads: int, progress: OnProgress | None, remarks: Remarks, rounder: Rounder | None = None
) -> Iterator[list[Staging]]:
    """Write plans that share their weights, reading each row once. They are published if the block ends well."""
    with ExitStack() as stack:
        stagings = [stack.enter_context(open_staging(plan, threads, remarks)) for plan in plans]
        if len(plans) > 1:
            require_space(stagings[0].folder, plans[0].path.parent, sum(each.missing_space() for each in stagings))
        if any(each.awaits_rounding for each in stagings):
            assert rounder
            rounder(stagings, progress)
        if stagings:
            _Run(stagings, progress).fill(threads)
        yield stagings
        for staging in stagings:
            staging.publish()


def threads_for(plans: Sequence[Plan], given: int | None, *, remote: bool = False) -> int:
    """Quantising has work for every core."""
    encoded = (tensor.type for plan in plans for tensor in plan.tensors if not tensor.is_lossless)
    is_quantising = any(block_size(type_) > 1 for type_ in encoded)
    return thread_count(given, remote=remote, limit=None if is_quantising else COPYING_THREADS)


class Queue:
    """Hands out tasks, and knows how far each plan is finished without a gap."""

    def __init__(self, plans: Sequence[Plan], done: Sequence[Tally]) -> None:
        self._pieces = [pieces_of(plan, each.size) for plan, each in zip(plans, done, strict=True)]
        self._next = {number: piece for number, pieces in enumerate(self._pieces) if (piece := next(pieces, None))}
        self._order = module_order(plans)
        self._done = list(done)
        # For each plan: the pieces that are finished beyond a gap, by their position.
        self._ahead: list[dict[int, Tally]] = [{} for _ in plans]
        self._lock = threading.Lock()

    def take(self) -> Task:
        """Empty when nothing is left."""
        with self._lock:
            places = {number: self._place(piece) for number, piece in self._next.items()}
            earliest = min(places.values(), default=None)
            task = {number: self._next.pop(number) for number, place in places.items() if place == earliest}
            for number in task:
                if following := next(self._pieces[number], None):
                    self._next[number] = following
            return task

    def finish(self, number: int, piece: Piece, checksum: int) -> None:
        with self._lock:
            done, ahead = self._done[number], self._ahead[number]
            # A resumed run may begin within a piece.
            ahead[max(piece.position, done.size)] = Tally(piece.position + piece.size, checksum)
            while following := ahead.pop(done.size, None):
                done = Tally(following.size, add_checksums(done.checksum, following.checksum))
            self._done[number] = done

    def close(self) -> None:
        with self._lock:
            self._next.clear()

    def done(self) -> list[Tally]:
        with self._lock:
            return list(self._done)

    def _place(self, piece: Piece) -> tuple[int, str, int, bool]:
        return self._order[module_of(piece.tensor.name)], piece.tensor.name, piece.rows.start, piece.tensor.is_lossless


class _Run:
    def __init__(self, stagings: Sequence[Staging], progress: OnProgress | None) -> None:
        self._stagings = stagings
        self._progress = progress
        self._queue = Queue([each.plan for each in stagings], [each.done for each in stagings])

    def fill(self, threads: int) -> None:
        self._record()
        if any(staging.progress.done < staging.total for staging in self._stagings):
            self._run_workers(threads)
        for staging, done in zip(self._stagings, self._queue.done(), strict=True):
            staging.confirm_source(done, threads)
        self._record()

    def _run_workers(self, threads: int) -> None:
        plans = [each.plan for each in self._stagings]
        missing_space = sum(each.missing_space() for each in self._stagings)
        with (
            ThreadPoolExecutor(threads, "writer") as pool,
            reading_ahead(plans, lambda: [done.size for done in self._queue.done()], missing_space),
            prefetching(plans[0], lambda: self._queue.done()[0].size),
        ):
            try:
                if any(map(needs_kernels, plans)):
                    loading = pool.submit(load_kernels, plans, threads)
                    self._reserve_space_until(loading)
                    wait([loading])
                workers = [pool.submit(self._work) for _ in range(threads)]
                while wait(workers, _SECONDS_BETWEEN_RECORDS).not_done:
                    self._record()
            except KeyboardInterrupt:
                self._queue.close()
                self._record()
                raise
            finally:
                self._queue.close()
        for failure in filter(None, (worker.exception() for worker in workers)):
            if not isinstance(failure, InputError):  # what was read last of a bad source is not worth keeping
                with suppress(OSError):
                    self._record()
            raise failure

    def _record(self) -> None:
        every_done = self._queue.done()
        for staging, done in zip(self._stagings, every_done, strict=True):
            staging.record(done)
        if self._progress:
            self._progress(sum(done.size for done in every_done), sum(staging.total for staging in self._stagings))

    def _reserve_space_until(self, loading: Future[None]) -> None:
        """Use the wait for numba to allocate the output, which on a fast disk is most of the cost of writing."""
        for part, file in zip(self._stagings[0].parts, self._stagings[0].plan.files, strict=True):
            if loading.done() or not part.exists():
                return
            with fileio.opened(part, os.O_RDWR) as descriptor:
                for offset in range(part.stat().st_size, file.size, _RESERVED_AT_ONCE):
                    length = min(_RESERVED_AT_ONCE, file.size - offset)
                    if loading.done() or not fileio.reserve(descriptor, offset, length):
                        return

    def _work(self) -> None:
        try:
            scratch = Scratch()
            # A thread keeps its files open for as long as its tasks go to the same ones.
            for files, tasks in groupby(iter(self._queue.take, {}), key=_files_of):
                with ExitStack() as stack:
                    parts = [self._stagings[number].parts[file] for number, file in files]
                    descriptors = [stack.enter_context(fileio.opened(part, os.O_WRONLY)) for part in parts]
                    for task in tasks:
                        self._write_pieces(task, descriptors, scratch)
        finally:
            self._queue.close()

    def _write_pieces(self, task: Task, descriptors: Sequence[int], scratch: Scratch) -> None:
        first = next(iter(task))
        rows = PieceRows(task[first], self._stagings[first].plan.weights, scratch, self._stagings[first].warn)
        for (number, piece), descriptor in zip(task.items(), descriptors, strict=True):
            if not piece.rows.start:
                logger.debug("%s %s %s", piece.tensor.name, piece.tensor.type.name, list(piece.tensor.shape))
            fileio.write_at(descriptor, as_bytes(rows.encoded(piece)), piece.offset)
            self._queue.finish(number, piece, rows.checksum)


def _files_of(task: Task) -> list[tuple[int, int]]:
    return [(number, piece.file) for number, piece in task.items()]
