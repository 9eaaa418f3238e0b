"""The terminal: progress and messages on standard error, and results on standard output.

A closed or full one cannot stop a conversion, and text from a checkpoint cannot steer it.
"""

import io
import json
import logging
import math
import os
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from typer import Exit

from convert.errors import StorageError
from convert.remarks import logger
from convert.threads import OnProgress
from convert.units import format_size

_STANDARD_ERROR = 2
# Control characters, line separators, changes of direction, and the stand-ins for bytes that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STRAY_BYTES = range(0xDC80, 0xDD00)

_PREFIXES = {logging.WARNING: "warning: ", logging.INFO: "note: "}
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def reporting(*, verbose: bool = False, activity: str = "writing", in_bytes: bool = True) -> Iterator[OnProgress]:
    """Show what is logged, and yield the function that shows progress."""
    handler = _Handler()
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    try:
        with progress_of(activity, in_bytes=in_bytes) as progress:
            yield progress
    except KeyboardInterrupt as interrupt:
        print("interrupted: run the same command again to continue", file=sys.stderr)
        number = interrupt.args[0] if interrupt.args else signal.SIGINT
        raise Exit(128 + number) from None
    finally:
        logger.removeHandler(handler)


@contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """A scheduler's SIGTERM or a closed terminal ends a run as Ctrl-C does, so that its scratch files go."""

    def interrupt(number: int, _: object) -> None:
        raise KeyboardInterrupt(number)

    with ExitStack() as handlers:
        for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
            is_ours_to_set = threading.current_thread() is threading.main_thread()
            if is_ours_to_set and signal.getsignal(number) == signal.SIG_DFL:  # under nohup it is ignored
                signal.signal(number, interrupt)
                handlers.callback(signal.signal, number, signal.SIG_DFL)
        yield


@contextmanager
def progress_of(activity: str, *, in_bytes: bool) -> Iterator[OnProgress]:
    with ExitStack() as stack:
        yield _Bar(stack, activity, in_bytes) if sys.stderr.isatty() else _Lines(activity, in_bytes)


def print_json(result: Any) -> None:
    print(json.dumps(asdict(result), default=str))
    require_output()


def print_table(rows: Sequence[Sequence[str]], *, right_aligned: bool = False) -> None:
    """The first column is as wide as its widest cell. The others are as they come, unless they are `right_aligned`."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for name, *rest in cells:
        print(name.ljust(widths[0]), *(map(str.rjust, rest, widths[1:]) if right_aligned else rest), sep="  ")


def require_output() -> None:
    """For output that is the result itself. A summary that cannot be printed is no failure."""
    sys.stdout.flush()
    failure: OSError | None = getattr(getattr(getattr(sys.stdout, "buffer", None), "raw", None), "failure", None)
    if failure and not isinstance(failure, BrokenPipeError):  # a reader may leave early
        raise StorageError(f"standard output could not be written ({failure.strerror}); all else is done.")


class _Outlet(io.FileIO):
    """Drops what cannot be written."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)  # None is a full pipe that does not block
        except OSError as error:
            self.failure = error
            return len(data)


def protect_output() -> None:
    # A closed descriptor would go to the next file that is opened, and a library's messages with it.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= _STANDARD_ERROR:
        pass
    os.close(spare)
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        file = getattr(sys, name)
        # Windows' console is no plain file, and cannot fill up.
        if file is getattr(sys, f"__{name}__") and not (sys.platform == "win32" and file and file.isatty()):
            outlet = io.BufferedWriter(_Outlet(descriptor, "w", closefd=False))
            encoding = file.encoding if file else "utf-8"
            setattr(sys, name, io.TextIOWrapper(outlet, encoding, "backslashreplace", line_buffering=True))


def printable(text: object) -> str:
    """On one line, with escapes for what a terminal would act on or cannot show."""
    return _UNPRINTABLE.sub(_escape, str(text))


def printable_lines(text: object) -> str:
    """Lines after the first are indented, so that a name with a line break cannot pass for a message."""
    first, *rest = map(printable, str(text).split("\n"))
    return "\n".join([first, *(line if line.startswith(" ") else f"  {line}" for line in rest)])


def printable_command(command: str) -> str:
    """Words that need escapes are quoted as bash and zsh read them."""
    return " ".join(
        _dollar_quoted(word) if printable(word) != word else shlex.quote(word) for word in shlex.split(command)
    )


def _dollar_quoted(word: str) -> str:
    escaped = re.sub(rb"[^\w./-]", lambda match: b"\\x%02x" % ord(match[0]), os.fsencode(word))
    return f"$'{escaped.decode()}'"


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code & 0xFF:02x}" if code in _STRAY_BYTES else match[0].encode("unicode_escape").decode()


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, since the progress bar redirects it.
        sys.stderr.write(f"{_PREFIXES.get(record.levelno, '')}{printable_lines(record.getMessage())}\n")


class _Bar:
    def __init__(self, stack: ExitStack, activity: str, in_bytes: bool) -> None:
        from rich import console, progress

        self._stack, self._in_bytes = stack, in_bytes
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            *((progress.DownloadColumn(), progress.TransferSpeedColumn()) if in_bytes else (activity,)),
            progress.TimeRemainingColumn(),
            speed_estimate_period=30 if in_bytes else math.inf,  # minutes can pass between two reports of a layer
            console=console.Console(stderr=True, soft_wrap=True),
            transient=True,
            redirect_stdout=False,
        )

    def __call__(self, done: int, total: int) -> None:
        if not self._bar.tasks:
            self._stack.enter_context(self._bar).add_task("", total=total, completed=done)
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        if done == total:  # another bar may follow
            self._bar.stop()


class _Lines:
    def __init__(self, activity: str, in_bytes: bool) -> None:
        self._activity, self._in_bytes = activity, in_bytes
        self._first: tuple[float, int] | None = None
        self._last_time = 0.0

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if self._first is None:
            self._first, self._last_time = (now, done), now
            print(
                f"{self._activity} {format_size(total)} of tensors" if self._in_bytes else self._activity,
                file=sys.stderr,
            )
        elif done > self._first[1] and (done == total or now - self._last_time >= _SECONDS_BETWEEN_LINES):
            self._last_time = now
            rate = (done - self._first[1]) / max(now - self._first[0], 1e-3)
            left = timedelta(seconds=round((total - done) / rate))
            amounts = f"  {format_size(done)}  {format_size(rate)}/s" if self._in_bytes else ""
            print(f"{done / total:4.0%}{amounts}  {left} left", file=sys.stderr)
