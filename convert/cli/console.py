"""The terminal: progress and messages on standard error, and results on standard output.

A closed or full one cannot stop a conversion, and text from a checkpoint cannot steer it.
"""

import io
import json
import logging
import os
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import Any

from typer import Exit

from convert.errors import StorageError
from convert.remarks import DOWNLOADING, STATUS, logger
from convert.threads import OnProgress
from convert.units import format_size

_STANDARD_ERROR = 2
# Control characters, line separators, changes of direction, and the stand-ins for bytes that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STRAY_BYTES = range(0xDC80, 0xDD00)

_PREFIXES = {logging.WARNING: "warning: ", logging.INFO: "note: "}
# In seconds.
_LONGEST_SILENCE = 2.5
_REFRESH_PERIOD = 0.2
_WAIT_BEFORE_BAR = 1


@contextmanager
def reporting(*, verbose: bool = False) -> Iterator["Display"]:
    """Show what is logged, and yield what shows progress."""
    display = _TerminalDisplay() if sys.stderr.isatty() else Display()
    logger.addHandler(display)
    logger.setLevel(logging.DEBUG if verbose else STATUS)
    try:
        with display.running():
            yield display
    except KeyboardInterrupt as interrupt:
        print("interrupted: run the same command again to continue", file=sys.stderr)
        number = interrupt.args[0] if interrupt.args else signal.SIGINT
        raise Exit(128 + number) from None
    finally:
        logger.removeHandler(display)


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
    outlet = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    failure = outlet.failure if isinstance(outlet, _Outlet) else None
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
    """Keep a closed or full standard output or error from ending a run."""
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


@dataclass
class _Phase:
    """Work whose progress can be counted."""

    activity: str
    in_bytes: bool
    total: int
    done: int
    done_at_first: int
    began: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        share = f"{self.done / max(1, self.total):4.0%}"
        if self.done <= self.done_at_first:
            return share
        rate = (self.done - self.done_at_first) / max(time.monotonic() - self.began, 1e-3)
        amounts = f"  {format_size(self.done)}  {format_size(rate)}/s" if self.in_bytes else ""
        return f"{share}{amounts}  {timedelta(seconds=round((self.total - self.done) / rate))} left"


class Display(logging.Handler):
    """Messages, and between them what the job is doing and how far it has come. No wait is silent for long."""

    def __init__(self) -> None:
        super().__init__()
        self._phase: _Phase | None = None
        self._activities: list[str] = []  # that have begun, and not ended
        self._last_output = time.monotonic()

    def progress(self, activity: str = "writing", *, in_bytes: bool = True) -> OnProgress:
        has_ended = False

        def report(done: int, total: int) -> None:
            nonlocal has_ended
            if has_ended and done == total:
                return
            if not (phase := self._phase) or phase.activity != activity:
                phase = self._phase = _Phase(activity, in_bytes, total, done, done)
                self._begin(phase)
            phase.done, phase.total, has_ended = done, total, done == total
            if has_ended:
                self._phase = None
                self._end(phase)

        return report

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno != STATUS:
            self._print(f"{_PREFIXES.get(record.levelno, '')}{printable_lines(record.getMessage())}")
        elif not vars(record)["has_ended"]:
            self._activities = [*self._activities, record.getMessage()]
        else:
            self._activities = self._activities[:-1]

    @contextmanager
    def running(self) -> Iterator[None]:
        has_ended = threading.Event()

        def keep_showing() -> None:
            while not has_ended.wait(_REFRESH_PERIOD):
                self._refresh()

        thread = threading.Thread(target=keep_showing, name="display", daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()

    @property
    def _state(self) -> str:
        phase, activities = self._phase, self._activities
        if not phase:
            return activities[-1] if activities else "preparing"
        return f"{activities[-1] if activities else phase.activity}  {phase}"

    def _print(self, line: str) -> None:
        self._last_output = time.monotonic()
        sys.stderr.write(f"{line}\n")  # it is looked up each time, since the progress bar redirects it

    def _begin(self, phase: _Phase) -> None:
        self._print(f"{phase.activity} {format_size(phase.total)} of tensors" if phase.in_bytes else phase.activity)

    def _end(self, phase: _Phase) -> None:
        if phase.done > phase.done_at_first:
            self._print(str(phase))

    def _refresh(self) -> None:
        if time.monotonic() - self._last_output >= _LONGEST_SILENCE:
            self._print(f"working: {self._state}")


class _TerminalDisplay(Display):
    """One line that changes in place. It appears once there is a wait, and gives way to the Hub's own bars."""

    def __init__(self) -> None:
        super().__init__()
        self._live: Any = None
        self._showing = threading.Lock()

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with super().running():
                yield
        finally:
            self._hide()

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        if DOWNLOADING in self._activities:
            self._hide()

    def _begin(self, phase: _Phase) -> None:
        self._refresh()

    def _end(self, phase: _Phase) -> None:
        pass

    def _refresh(self) -> None:
        is_due = self._live or self._phase or time.monotonic() - self._last_output >= _WAIT_BEFORE_BAR
        if is_due and DOWNLOADING not in self._activities:
            self._show(self._phase)

    def _show(self, phase: _Phase | None) -> None:
        from rich import console, live, progress_bar, table, text

        row = table.Table.grid(padding=(0, 2))
        row.add_row(
            progress_bar.ProgressBar(phase.total if phase else None, phase.done if phase else 0, 30),
            text.Text(self._state),
        )
        with self._showing:
            if not self._live:
                terminal = console.Console(stderr=True, soft_wrap=True)
                self._live = live.Live(console=terminal, transient=True, redirect_stdout=False, auto_refresh=False)
                self._live.start()
            self._live.update(row, refresh=True)

    def _hide(self) -> None:
        with self._showing:
            if self._live:
                self._live.stop()
            self._live = None
