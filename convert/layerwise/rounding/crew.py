"""Who runs the jobs of rounding: threads of this machine, or the workers of a Dask cluster.

Each job has a leader, which factorises its Hessian and hands its pieces to a pool with a thread for each core.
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
from convert.layerwise.rounding.covariance import Covariance, Evidence, bands_of
from convert.layerwise.rounding.jobs import Job, Rounded
from convert.threads import thread_count
from convert.version import __version__
from convert.write.cluster import RETRIES, check_worker

_CPU_BYTES = 4 * 10**8  # that the jobs under way may take together, unless there is only one
_BYTES_FOR_EACH_ENTRY = 16  # of a Hessian: itself, the copies that factorising makes, and tokens that wait
_JOBS_FOR_EACH_WORKER, _MOST_JOBS, _BYTES_ON_THEIR_WAY = 4, 256, 2 * 10**9
_SECONDS_BETWEEN_LOOKS = 0.2


class Crew:
    """Jobs run beside the layer pass, which waits when too many are under way."""

    def __init__(self, threads: int, place: torch.device, client: Any, deliver: Callable[[Rounded], None]) -> None:
        """`client` is that of a cluster, or None. Any thread may `deliver`."""
        self._threads, self._client, self._deliver = threads, client, deliver
        self.place = torch.device("cpu") if client else place  # for the jobs' evidence
        self._most_jobs, self._most_bytes = self._job_limit(), _BYTES_ON_THEIR_WAY if client else _CPU_BYTES
        if self.place.type == "cuda":
            self._most_bytes = torch.cuda.mem_get_info(place)[0] // 4
        torch.linalg.cholesky_ex(torch.eye(1, device=self.place))  # CUDA loads its linear algebra unsafely for threads
        self._leaders, self._pool = (
            ThreadPoolExecutor(_MOST_JOBS if client else self._most_jobs, "leader"),
            _pool_of(threads),
        )
        self._under_way: deque[tuple[Future[None], int]] = deque()  # each with its size
        self._has_ended, self._sending = threading.Event(), threading.Lock()
        self._prior: Covariance | None = None
        self._sent_prior, self._used_bytes = None, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._pool.shutdown(cancel_futures=True)
        self._leaders.shutdown(cancel_futures=True)

    def start(self, job: Job) -> None:
        size = self._size_of(job.evidence) if job.evidence else 0
        while self._under_way and not self._has_room(size):
            self._under_way.popleft()[0].result()
        self._used_bytes += size * (self.place.type == "cpu")
        if self._used_bytes > _CPU_BYTES:  # each thread's heap would else keep the most that it has ever held
            self._used_bytes = 0
            return_freed_memory()
        self._under_way.append((self._leaders.submit(self._lead, job, size), size))

    def finish(self) -> None:
        while self._under_way:
            self._under_way.popleft()[0].result()
        self._most_jobs = self._job_limit()  # a cluster may have grown

    def _job_limit(self) -> int:
        return _JOBS_FOR_EACH_WORKER * max(1, len(self._client.nthreads())) if self._client else self._threads + 1

    def _size_of(self, evidence: Evidence) -> int:
        """What a job takes of this machine's memory."""
        if self._client:
            return 2 * evidence.own.size
        return sum(_BYTES_FOR_EACH_ENTRY * (band.stop - band.start) ** 2 for band in bands_of(evidence.own.columns))

    def _has_room(self, size: int) -> bool:
        taken = sum(own for _, own in self._under_way)
        return len(self._under_way) < self._most_jobs and taken + size <= self._most_bytes

    def _lead(self, job: Job, size: int) -> None:
        # As many leaders as fit in memory share the cores.
        _use_cores(min(self._threads, max(1, self._threads * size // _CPU_BYTES)))
        for rounded in self._on_a_worker(job) if self._client else job.run(self._pool):
            self._deliver(rounded)

    def _on_a_worker(self, job: Job) -> Iterable[Rounded]:
        prior = job.evidence.prior if job.evidence else None
        if job.evidence:
            job.evidence.prior = None
        # As bytes, so that Dask does not search a job for its own objects.
        with self._sending, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            if prior and prior is not self._prior:  # all of a layer's experts share it, so it is sent once
                self._prior, self._sent_prior = prior, self._client.submit(bytes, pickle.dumps(prior), pure=False)
            sent_prior = self._sent_prior if prior else None
            future = self._client.submit(
                _run_job, __version__, pickle.dumps(job), sent_prior, pure=False, retries=RETRIES
            )
        job.evidence = None
        is_done = threading.Event()  # Dask's own timeout can lose a result that arrives with it
        future.add_done_callback(lambda _: is_done.set())
        while not is_done.wait(_SECONDS_BETWEEN_LOOKS):
            if self._has_ended.is_set():
                return []
        results: list[Rounded] = future.result()
        return results


def _pool_of(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "rounder", _use_cores, (1,))


def _use_cores(count: int) -> None:
    """For torch in this thread. A new one would otherwise take whatever number any thread has set last."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def _run_job(version: str, pickled: bytes, prior: bytes | None) -> list[Rounded]:
    """On a worker."""
    job: Job = pickle.loads(pickled)
    check_worker(version, [], job.weights)
    if job.evidence and prior:
        job.evidence.prior = pickle.loads(prior)
    cores = thread_count(None, limit=None)
    _use_cores(cores)
    with public_errors(), _pool_of(cores) as pool:
        return list(job.run(pool))
