"""How many threads a job gets, and how it reports its progress."""

import os
from collections.abc import Callable

from convert.errors import UsageError

OnProgress = Callable[[int, int], None]  # the work done, and in all. For the writer that is bytes of tensor data

COPYING_THREADS = 16  # the most by default, since the storage sets the pace
_REMOTE_THREADS = 4  # the network sets the pace, and reading ahead hides its latency
_THREADS_TO_HIDE_LATENCY = 8


def thread_count(given: int | None, *, remote: bool = False, limit: int | None = COPYING_THREADS) -> int:
    """Each thread costs memory, so there are never more than can be of use."""
    if given is not None and given < 1:
        raise UsageError("--threads must be at least 1.")
    cores = (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) or 1
    if given:
        return min(given, max(cores, _THREADS_TO_HIDE_LATENCY))
    if remote:
        return min(cores, _REMOTE_THREADS)
    return min(cores, limit or cores)
