"""Who runs the jobs of rounding: threads of this machine, or the workers of a Dask cluster."""

import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from convert.errors import public_errors
from convert.layerwise.rounding.covariance import bands_of
from convert.layerwise.rounding.jobs import Job, Rounded
from convert.threads import thread_count
from convert.version import __version__
from convert.write.cluster import RETRIES, check_worker

_CPU_BYTES = 4 * 10**8  # that the jobs under way may take together, unless there is only one
_BYTES_FOR_EACH_ENTRY = 16  # of a Hessian: itself, the copies that factorising makes, and tokens that wait
_JOBS_FOR_EACH_WORKER = 2


class Crew:
    """Jobs run beside the layer pass, which waits when too many are under way."""

    def __init__(self, threads: int, place: torch.device, client: Any, deliver: Callable[[Rounded], None]) -> None:
        """`client` is that of a cluster, or None. Any thread may `deliver`."""
        self._threads, self._client, self._deliver = threads, client, deliver
        self._most_jobs = _JOBS_FOR_EACH_WORKER * max(1, len(client.nthreads())) if client else threads + 1
        self._most_bytes = torch.cuda.mem_get_info(place)[0] // 4 if place.type == "cuda" else _CPU_BYTES
        self._leaders, self._pool = ThreadPoolExecutor(self._most_jobs, "leader"), _pool_of(threads)
        self._under_way: deque[tuple[Future[None], int]] = deque()
        self._has_ended = threading.Event()

    def start(self, job: Job) -> None:
        bands = bands_of(job.evidence.own.columns) if job.evidence else []
        size = sum(_BYTES_FOR_EACH_ENTRY * (band.stop - band.start) ** 2 for band in bands)
        if self._client:  # its workers hold the Hessians
            size = 0
        while self._under_way and not self._has_room(size):
            self._under_way.popleft()[0].result()
        self._under_way.append((self._leaders.submit(self._lead, job), size))

    def finish(self) -> None:
        while self._under_way:
            self._under_way.popleft()[0].result()

    def close(self) -> None:
        self._has_ended.set()
        self._pool.shutdown(cancel_futures=True)
        self._leaders.shutdown(cancel_futures=True)

    def _has_room(self, size: int) -> bool:
        taken = sum(own for _, own in self._under_way)
        return len(self._under_way) < self._most_jobs and taken + size <= self._most_bytes

    def _lead(self, job: Job) -> None:
        for rounded in self._on_a_worker(job) if self._client else job.run(self._pool):
            self._deliver(rounded)

    def _on_a_worker(self, job: Job) -> Iterator[Rounded]:
        # As bytes, so that Dask does not search a job for its own objects.
        future = self._client.submit(_run_job, __version__, pickle.dumps(job), pure=False, retries=RETRIES)
        while not future.done():
            if self._has_ended.wait(0.01):
                return
        yield from future.result()


@contextmanager
def crew_of(threads: int, place: torch.device, client: Any, deliver: Callable[[Rounded], None]) -> Iterator[Crew]:
    crew = Crew(threads, place, client, deliver)
    try:
        yield crew
    finally:
        crew.close()


def _pool_of(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "rounder", initializer=_use_one_core)


def _use_one_core() -> None:
    torch.get_num_threads()
    torch.set_num_threads(1)


def _run_job(version: str, pickled: bytes) -> list[Rounded]:
    """On a worker."""
    job: Job = pickle.loads(pickled)
    check_worker(version, [], job.weights)
    with public_errors(), _pool_of(thread_count(None, limit=None)) as pool:
        return list(job.run(pool))
