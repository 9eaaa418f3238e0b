"""The YAML at the top of a model card."""

import re
from pathlib import Path
from typing import Any

import yaml

from convert.remarks import Remarks

MAX_FRONT_MATTER = 1_000_000  # characters, as written and with its aliases spelled out
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)\n---", re.DOTALL)
# The scanner raises the first two on an escape that is no character.
_UNREADABLE = (OverflowError, ValueError, OSError, RecursionError, yaml.YAMLError)


def read_front_matter(path: Path, remarks: Remarks) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            match = _FRONT_MATTER.match(file.read(MAX_FRONT_MATTER))
        # BaseLoader keeps every scalar a string: Norwegian, `no`, is not False.
        card = yaml.load(match[1], yaml.BaseLoader) if match else {}
    except _UNREADABLE:
        card = None
    if not isinstance(card, dict):
        remarks.note(f"the front matter of {path} cannot be read, so the file carries nothing from the model card")
        return {}
    if not _is_small(card):
        remarks.note(
            f"the aliases in {path} expand past {MAX_FRONT_MATTER:,} characters, so its front matter is ignored"
        )
        return {}
    return {key: value for key, value in card.items() if value not in ("", "~", "null")}


def _is_small(card: dict[str, Any]) -> bool:
    """A few nested aliases can stand for billions of items, so the count stops at the limit."""
    size = 0
    pending: list[Any] = [card]
    while pending and size <= MAX_FRONT_MATTER:
        value = pending.pop()
        size += len(value)
        if not isinstance(value, str):
            pending += [*value, *value.values()] if isinstance(value, dict) else value
    return size <= MAX_FRONT_MATTER
