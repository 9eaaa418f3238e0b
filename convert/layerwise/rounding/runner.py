"""Runs the jobs of rounding on threads of this machine, or on the workers of a Dask cluster.

Each job has a thread of its own, which factorises its Hessian and hands its pieces to a pool with a thread for each
core. With a cluster, that thread only sends the job and waits for it.
"""

import pickle
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import torch

from convert.errors import public_errors
from convert.layerwise.device import return_freed_memory
from convert.layerwise.rounding.covariance import Covariance, InputStatistics, bands_of
from convert.layerwise.rounding.jobs import Job, Rounded
from convert.threads import thread_count
from convert.version import __version__
from convert.write.cluster import RETRIES, check_worker

_CPU_BYTES = 4 * 10**8  # that the jobs under way may take together, unless there is only one
_BYTES_FOR_EACH_ENTRY = 16  # of a Hessian: itself, the copies that factorising makes, and tokens that wait
_JOBS_FOR_EACH_WORKER, _MOST_CLUSTER_JOBS = 4, 256
_CLUSTER_BYTES = 2 * 10**9  # that the jobs sent to a cluster may take of this machine's memory
_POLL_SECONDS = 0.2


class JobRunner:
    """Jobs run beside the layer pass, which waits when too many are under way."""

    def __init__(self, threads: int, place: torch.device, client: Any, deliver: Callable[[Rounded], None]) -> None:
        """`client` is that of a cluster, or None. Any thread may `deliver`."""
        self._threads, self._client, self._deliver = threads, client, deliver
        self.place = torch.device("cpu") if client else place  # for the jobs' statistics
        self._most_jobs = self._job_limit()
        self._most_bytes = _CLUSTER_BYTES if client else _CPU_BYTES
        if self.place.type == "cuda":
            self._most_bytes = torch.cuda.mem_get_info(place)[0] // 4
        torch.linalg.cholesky_ex(torch.eye(1, device=self.place))  # CUDA loads its linear algebra unsafely for threads
        self._job_pool = ThreadPoolExecutor(_MOST_CLUSTER_JOBS if client else self._most_jobs, "job")
        self._piece_pool = _pool_of(threads)
        self._under_way: deque[tuple[Future[None], int]] = deque()  # each with its size
        self._bytes_since_trim = 0
        self._has_ended = threading.Event()
        self._sending = threading.Lock()
        self._prior: Covariance | None = None  # the last that was sent to the cluster
        self._sent_prior: Any = None  # its future there

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._piece_pool.shutdown(cancel_futures=True)
        self._job_pool.shutdown(cancel_futures=True)

    def start(self, job: Job) -> None:
        size = self._size_of(job.statistics) if job.statistics else 0
        while self._under_way and not self._has_room(size):
            self._wait_for_oldest()
        if self.place.type == "cpu":
            self._bytes_since_trim += size
        if self._bytes_since_trim > _CPU_BYTES:  # each thread's heap would else keep the most that it has ever held
            self._bytes_since_trim = 0
            return_freed_memory()
        self._under_way.append((self._job_pool.submit(self._run, job, size), size))

    def finish(self) -> None:
        while self._under_way:
            self._wait_for_oldest()
        self._most_jobs = self._job_limit()  # a cluster may have grown

    def _wait_for_oldest(self) -> None:
        future, _ = self._under_way.popleft()
        future.result()

    def _job_limit(self) -> int:
        return _JOBS_FOR_EACH_WORKER * max(1, len(self._client.nthreads())) if self._client else self._threads + 1

    def _size_of(self, statistics: InputStatistics) -> int:
        """What a job takes of this machine's memory."""
        if self._client:
            return 2 * statistics.own.size
        entries = sum((band.stop - band.start) ** 2 for band in bands_of(statistics.own.columns))
        return entries * _BYTES_FOR_EACH_ENTRY

    def _has_room(self, size: int) -> bool:
        taken = sum(own for _, own in self._under_way)
        return len(self._under_way) < self._most_jobs and taken + size <= self._most_bytes

    def _run(self, job: Job, size: int) -> None:
        # As many jobs as fit in memory share the cores.
        _use_cores(min(self._threads, max(1, self._threads * size // _CPU_BYTES)))
        results = self._on_a_worker(job) if self._client else job.run(self._piece_pool)
        for rounded in results:
            self._deliver(rounded)

    def _on_a_worker(self, job: Job) -> Iterable[Rounded]:
        prior = None
        if job.statistics:
            prior, job.statistics.prior = job.statistics.prior, None
        # As bytes, so that Dask does not search a job for its own objects.
        with self._sending, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            if prior and prior is not self._prior:  # all of a layer's experts share it, so it is sent once
                self._sent_prior = self._client.submit(bytes, pickle.dumps(prior), pure=False)
                self._prior = prior
            sent_prior = self._sent_prior if prior else None
            future = self._client.submit(
                _run_job, __version__, pickle.dumps(job), sent_prior, pure=False, retries=RETRIES
            )
        job.statistics = None
        is_done = threading.Event()  # Dask's own timeout can lose a result that arrives with it
        future.add_done_callback(lambda _: is_done.set())
        while not is_done.wait(_POLL_SECONDS):
            if self._has_ended.is_set():
                return []
        results: list[Rounded] = future.result()
        return results


def _pool_of(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "rounder", initializer=_use_cores, initargs=(1,))


def _use_cores(count: int) -> None:
    """For torch in this thread. A new one would otherwise take whatever number any thread has set last."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def _run_job(version: str, pickled: bytes, prior: bytes | None) -> list[Rounded]:
    """On a worker."""
    job: Job = pickle.loads(pickled)
    check_worker(version, [], job.weights)
    if job.statistics and prior:
        job.statistics.prior = pickle.loads(prior)
    cores = thread_count(None, limit=None)
    _use_cores(cores)
    with public_errors(), _pool_of(cores) as pool:
        return list(job.run(pool))
