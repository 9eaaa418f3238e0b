"""The writer: threads take chunks in file order, compute them, and write each at its planned offset."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby

from convert import fileio
from convert.arrays import Scratch, as_bytes
from convert.errors import InputError, UsageError
from convert.plan.plan import Plan
from convert.remarks import Remarks, logger
from convert.tensor_types import block_size
from convert.write.compute import ChunkRows, kernels, needs_kernels
from convert.write.prefetch import prefetching
from convert.write.queue import Queue, Task
from convert.write.read_ahead import reading_ahead
from convert.write.staging import Staging, require_space, staged

OnProgress = Callable[[int, int], None]  # bytes of tensor data done, and in all

_SECONDS_BETWEEN_RECORDS = 0.25
_MAX_DEFAULT_THREADS = 16  # for copying, where the storage sets the pace
_MAX_DEFAULT_REMOTE_THREADS = 4  # the network sets the pace, and reading ahead hides its latency
_THREADS_TO_HIDE_LATENCY = 8
_RESERVE_STEP = 32 * 2**20


def thread_count(given: int | None, *, remote: bool = False, limit: int | None = _MAX_DEFAULT_THREADS) -> int:
    """Each thread costs memory, so there are never more than can be of use."""
    if given is not None and given < 1:
        raise UsageError("--threads must be at least 1.")
    cores = (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) or 1
    if given:
        return min(given, max(cores, _THREADS_TO_HIDE_LATENCY))
    if remote:
        return min(cores, _MAX_DEFAULT_REMOTE_THREADS)
    return min(cores, limit or cores)


def threads_for(plans: Sequence[Plan], given: int | None, *, remote: bool = False) -> int:
    """Quantising has work for every core."""
    encoded = (tensor.type for plan in plans for tensor in plan.tensors if not tensor.is_lossless)
    is_quantising = any(block_size(type_) > 1 for type_ in encoded)
    return thread_count(given, remote=remote, limit=None if is_quantising else _MAX_DEFAULT_THREADS)


def write(plan: Plan, threads: int, progress: OnProgress | None, remarks: Remarks) -> int:
    """Return the checksum of the source values."""
    with finished([plan], threads, progress, remarks) as (staging,):
        return staging.done.checksum


@contextmanager
def finished(
    plans: Sequence[Plan], threads: int, progress: OnProgress | None, remarks: Remarks
) -> Iterator[list[Staging]]:
    """Write plans that share their weights, reading each row once. They are published if the block ends well."""
    with ExitStack() as stack:
        stagings = [stack.enter_context(staged(plan, threads, remarks)) for plan in plans]
        if len(plans) > 1:
            require_space(stagings[0].folder, plans[0].path.parent, sum(each.missing_space() for each in stagings))
        if stagings:
            _Run(stagings, progress).fill(threads)
        yield stagings
        for staging in stagings:
            staging.publish()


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
                    self._reserve_space_until(pool.submit(kernels))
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

    def _reserve_space_until(self, loading: Future[object]) -> None:
        """Use the wait for numba to allocate the output, which on a fast disk is most of the cost of writing."""
        for part, file in zip(self._stagings[0].parts, self._stagings[0].plan.files, strict=True):
            if loading.done() or not part.exists():
                return
            with fileio.opened(part, os.O_RDWR) as descriptor:
                for offset in range(part.stat().st_size, file.size, _RESERVE_STEP):
                    if loading.done() or not fileio.reserve(descriptor, offset, min(_RESERVE_STEP, file.size - offset)):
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
                        self._write_chunks(task, descriptors, scratch)
        finally:
            self._queue.close()

    def _write_chunks(self, task: Task, descriptors: Sequence[int], scratch: Scratch) -> None:
        first = next(iter(task))
        rows = ChunkRows(task[first], self._stagings[first].plan.weights, scratch, self._stagings[first].warn)
        for (number, chunk), descriptor in zip(task.items(), descriptors, strict=True):
            if not chunk.rows.start:
                logger.debug("%s %s %s", chunk.tensor.name, chunk.tensor.type.name, list(chunk.tensor.shape))
            fileio.write_at(descriptor, as_bytes(rows.encoded(chunk)), chunk.offset)
            self._queue.finish(number, chunk, rows.checksum)


def _files_of(task: Task) -> list[tuple[int, int]]:
    return [(number, chunk.file) for number, chunk in task.items()]
