"""The writer: threads take chunks in file order, compute them, and write each at its planned offset."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from importlib import import_module
from itertools import groupby

from convert import fileio
from convert.arrays import Scratch, as_bytes
from convert.errors import UsageError
from convert.plan.model import Plan
from convert.remarks import Remarks, logger
from convert.write.queue import Queue, Task
from convert.write.staging import Staging, require_space, staged

OnProgress = Callable[[int, int], None]  # bytes of tensor data done, and in all

_SECONDS_BETWEEN_RECORDS = 0.25
_MAX_DEFAULT_THREADS = 16
_THREADS_TO_HIDE_LATENCY = 8
_RESERVE_STEP = 32 * 2**20


def thread_count(given: int | None, *, remote: bool = False) -> int:
    if given is not None and given < 1:
        raise UsageError("--threads must be at least 1.")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return given or min(max(cores or 1, _THREADS_TO_HIDE_LATENCY * remote), _MAX_DEFAULT_THREADS)


def write(plan: Plan, threads: int, progress: OnProgress | None, remarks: Remarks) -> None:
    write_together([plan], threads, progress, remarks)


def write_together(plans: Sequence[Plan], threads: int, progress: OnProgress | None, remarks: Remarks) -> None:
    """Write plans that share their weights, and read each row once for all."""
    with ExitStack() as stack:
        stagings = [stack.enter_context(staged(plan, remarks)) for plan in plans]
        if len(plans) > 1:
            require_space(stagings[0].folder, plans[0].path.parent, sum(each.missing_space() for each in stagings))
        _Run(stagings, progress).fill(threads)
        for file in plans[0].source_files:
            file.check_unchanged()
        for staging in stagings:
            staging.publish()


class _Run:
    def __init__(self, stagings: Sequence[Staging], progress: OnProgress | None) -> None:
        self._stagings = stagings
        self._progress = progress
        self._queue = Queue([each.plan for each in stagings], [each.progress.done for each in stagings])

    def fill(self, threads: int) -> None:
        self._record()
        if all(staging.progress.done == staging.total for staging in self._stagings):
            return
        with ThreadPoolExecutor(threads, "writer") as pool:
            try:
                self._reserve_space_until(pool.submit(import_module, "convert.write.compute"))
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
            with suppress(OSError):
                self._record()
            raise failure
        self._record()

    def _record(self) -> None:
        positions = self._queue.done()
        for staging, done in zip(self._stagings, positions, strict=True):
            staging.record(done)
        if self._progress:
            self._progress(sum(positions), sum(staging.total for staging in self._stagings))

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
                        self._carry_out(task, descriptors, scratch)
        finally:
            self._queue.close()

    def _carry_out(self, task: Task, descriptors: Sequence[int], scratch: Scratch) -> None:
        from convert.write.compute import compute

        staging = self._stagings[next(iter(task))]
        results = compute(list(task.values()), staging.plan.weights, scratch, staging.warn)
        for (number, chunk), descriptor, data in zip(task.items(), descriptors, results, strict=True):
            if not chunk.rows.start:
                logger.debug("%s %s %s", chunk.tensor.name, chunk.tensor.type.name, list(chunk.tensor.shape))
            fileio.write_at(descriptor, as_bytes(data), chunk.offset)
            self._queue.finish(number, chunk)


def _files_of(task: Task) -> list[tuple[int, int]]:
    return [(number, chunk.file) for number, chunk in task.items()]
