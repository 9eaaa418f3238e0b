"""The writer: threads take chunks in file order, compute them, and write each at its planned offset."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from importlib import import_module
from itertools import groupby

from convert import fileio
from convert.arrays import Scratch, as_bytes
from convert.errors import UsageError
from convert.plan.model import Plan
from convert.remarks import Remarks, logger
from convert.write.chunks import Chunk, chunks_of
from convert.write.staging import Staging, staged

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
    on_progress = progress or (lambda done, total: None)
    with staged(plan, remarks) as staging:
        on_progress(staging.progress.done, staging.total)
        if staging.progress.done < staging.total:
            _write_tensors(staging, threads, on_progress)
        for file in plan.source_files:
            file.check_unchanged()
        staging.publish()


class _Queue:
    """Hands out chunks, and knows how far all are finished."""

    def __init__(self, chunks: Iterator[Chunk], position: int) -> None:
        self._chunks = chunks
        self._handed_out = position
        self._unfinished: set[int] = set()
        self._lock = threading.Lock()

    def take(self) -> Chunk | None:
        with self._lock:
            if chunk := next(self._chunks, None):
                self._unfinished.add(chunk.position)
                self._handed_out = chunk.position + chunk.size
            return chunk

    def finish(self, chunk: Chunk) -> None:
        with self._lock:
            self._unfinished.remove(chunk.position)

    def close(self) -> None:
        with self._lock:
            self._chunks = iter(())

    @property
    def done(self) -> int:
        with self._lock:
            return min(self._unfinished, default=self._handed_out)


def _write_tensors(staging: Staging, threads: int, on_progress: OnProgress) -> None:
    queue = _Queue(chunks_of(staging.plan, skip=staging.progress.done), staging.progress.done)
    with ThreadPoolExecutor(threads, "writer") as pool:
        try:
            _reserve_space_until(pool.submit(import_module, "convert.write.compute"), staging)
            workers = [pool.submit(_work, staging, queue) for _ in range(threads)]
            while wait(workers, _SECONDS_BETWEEN_RECORDS).not_done:
                staging.record(queue.done)
                on_progress(queue.done, staging.total)
        except KeyboardInterrupt:
            queue.close()
            staging.record(queue.done)
            raise
        finally:
            queue.close()
    for failure in filter(None, (worker.exception() for worker in workers)):
        with suppress(OSError):
            staging.record(queue.done)
        raise failure
    staging.record(queue.done)
    on_progress(queue.done, staging.total)


def _reserve_space_until(loading: Future[object], staging: Staging) -> None:
    """Use the wait for numba to allocate the output, which on a fast disk is most of the cost of writing."""
    for part, file in zip(staging.parts, staging.plan.files, strict=True):
        with fileio.opened(part, os.O_RDWR) as descriptor:
            for offset in range(part.stat().st_size, file.size, _RESERVE_STEP):
                if loading.done() or not fileio.reserve(descriptor, offset, min(_RESERVE_STEP, file.size - offset)):
                    return


def _work(staging: Staging, queue: _Queue) -> None:
    try:
        from convert.write.compute import compute

        scratch = Scratch()
        for file, chunks in groupby(iter(queue.take, None), key=lambda chunk: chunk.file):
            with fileio.opened(staging.parts[file], os.O_WRONLY) as descriptor:
                for chunk in chunks:
                    if not chunk.rows.start:
                        logger.debug("%s %s %s", chunk.tensor.name, chunk.tensor.type.name, list(chunk.tensor.shape))
                    data = compute(chunk, staging.plan.weights, scratch, staging.warn)
                    fileio.write_at(descriptor, as_bytes(data), chunk.offset)
                    queue.finish(chunk)
    finally:
        queue.close()
