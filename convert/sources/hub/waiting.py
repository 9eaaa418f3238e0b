"""Waits for the network that have a deadline, and that Ctrl-C or another thread can end at once.

A blocked socket cannot be interrupted, so each request runs on a thread that may be left behind.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import TypeVar

T = TypeVar("T")
Sink = Callable[[bytes], object]

POLL_SECONDS = 0.1  # Windows delivers Ctrl-C only between waits
_LEAST_PROGRESS = 2**18  # the bytes that earn a reply a new deadline


class StoppedError(Exception):
    """Nobody waits for this work any longer."""


class DeadlineError(Exception):
    """A reply stalls or trickles."""


class Stop(threading.Event):
    """Once set, it ends every wait that was given it."""

    def check(self) -> None:
        if self.is_set():
            raise StoppedError

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0 and not self.wait(min(left, POLL_SECONDS)):
            pass
        self.check()


class Watch:
    """One try of a request, with the time by which it must next make progress."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._received = 0
        self._is_abandoned = False
        self._lock = threading.Lock()

    def run(self, work: Callable[[], T], stop: Stop) -> T:
        stop.check()
        future = in_background(work)
        try:
            while wait([future], POLL_SECONDS).not_done:
                stop.check()
                with self._lock:
                    if time.monotonic() > self._deadline:
                        raise DeadlineError
            return future.result()
        finally:
            with self._lock:
                self._is_abandoned = True

    def deliver(self, piece: bytes, sink: Sink) -> None:
        """Pass on a piece of the reply, unless this try has been given up."""
        with self._lock:
            if self._is_abandoned:
                raise StoppedError
            sink(piece)
            self._received += len(piece)
            if self._received >= _LEAST_PROGRESS:
                self._received, self._deadline = 0, time.monotonic() + self._seconds


def in_background(work: Callable[[], T]) -> Future[T]:
    """Start work on a thread that, unlike a pool's, does not hold up the exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="network", daemon=True).start()
    return future


def in_batches(work: Callable[[str, Stop], T], names: Sequence[str], at_once: int) -> list[T]:
    """The result for each name. A failure or an interruption stops the work on the others."""
    stop = Stop()
    results = []
    try:
        for start in range(0, len(names), at_once):
            for future in [in_background(partial(work, name, stop)) for name in names[start : start + at_once]]:
                while wait([future], POLL_SECONDS).not_done:
                    pass
                results.append(future.result())
    finally:
        stop.set()
    return results
