"""The three ways to say that llama.cpp will not match the source: refuse, warn or note."""

from collections.abc import Sequence
from dataclasses import dataclass, field


class TokenizerError(Exception):
    """The tokenizer files cannot be converted. The message names the file and the fix."""


@dataclass
class Findings:
    """A warning is a difference caused by this checkpoint; a note, one shared by all of its kind."""

    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def quote(value: object, limit: int = 60) -> str:
    """Show a value from a file on one short line."""
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."


def examples(values: Sequence[object], limit: int = 3) -> str:
    shown = ", ".join(map(quote, values[:limit]))
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit} more"
