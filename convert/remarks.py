"""Warnings and notes: logged as they arise, and kept for the result."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from arch.base.output import Remark
from convert.errors import StrictError

logger = logging.getLogger("moe2gguf")
STATUS = logging.DEBUG + 5  # the level of what a job is doing just now
DOWNLOADING = "downloading"
_MOST_NAMED = 5


def first_few(names: Iterable[str]) -> str:
    """For a message: `a, b and 7 more`."""
    listed = list(names)
    shown, rest = ", ".join(listed[:_MOST_NAMED]), len(listed) - _MOST_NAMED
    return f"{shown} and {rest:,} more" if rest > 0 else shown


@contextmanager
def doing(activity: str) -> Iterator[None]:
    """Name the work of a block, for whoever waits for it."""
    logger.log(STATUS, "%s", activity, extra={"has_ended": False})
    try:
        yield
    finally:
        logger.log(STATUS, "finished %s", activity, extra={"has_ended": True})


@dataclass
class Remarks:
    """A warning says that the file may not compute what the checkpoint does. A note is all else."""

    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    quiet: bool = False
    strict: bool = False  # whether warnings are refused
    run_flags: tuple[str, ...] = ()  # that they advise for llama.cpp

    def warn(self, text: str) -> None:
        self._add(self.warnings, logging.WARNING, text)

    def note(self, text: str) -> None:
        self._add(self.notes, logging.INFO, text)

    def add(self, remarks: Iterable[Remark]) -> None:
        for remark in remarks:
            (self.warn if remark.is_warning else self.note)(remark.text)
            self._add_flags(remark.run_flags)

    def take_over(self, other: "Remarks") -> None:
        for warning in other.warnings:
            self.warn(warning)
        for note in other.notes:
            self.note(note)
        self._add_flags(other.run_flags)

    def refuse_if_strict(self) -> None:
        if self.strict and self.warnings:
            listed = "".join(f"  {warning}\n" for warning in self.warnings)
            raise StrictError(f"--strict refuses these warnings:\n{listed}Leave out --strict to accept them.")

    def _add_flags(self, flags: tuple[str, ...]) -> None:
        if flags and flags[0] not in self.run_flags:
            self.run_flags += flags
        elif flags[:1] == ("--ctx-size",):  # each cause has a longest exact context, so the shortest of them holds
            place = self.run_flags.index(flags[0]) + 1
            shortest = min(self.run_flags[place], flags[1], key=int)
            self.run_flags = (*self.run_flags[:place], shortest, *self.run_flags[place + 1 :])

    def _add(self, kept: list[str], level: int, text: str) -> None:
        if text not in kept:
            kept.append(text)
            if not self.quiet:
                logger.log(level, "%s", text)
