"""README.md: our block and our front matter, among the publisher's own words."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

BEGIN = "<!-- moe2gguf:begin -->"
END = "<!-- moe2gguf:end -->"
_ADVICE = "<!-- moe2gguf writes this block again on each run. Put your own words above or below it. -->"
# A first line whose last line was deleted begins no block: the publisher's words may follow it.
_BLOCK = re.compile(rf"^{BEGIN}[ \t]*\r?$(?:(?!^{BEGIN}).)*?^{END}", re.DOTALL | re.MULTILINE)
_FRONT_MATTER = re.compile(r"\ufeff?---[ \t]*\r?\n(.*?)^---[ \t]*(\r?\n|\Z)", re.DOTALL | re.MULTILINE)


def new_readme(front_matter: Mapping[str, Any], card: str) -> str:
    return f"{_dumped(front_matter)}\n{_block(card)}\n"


def updated_readme(text: str, earlier: Mapping[str, Any], front_matter: Mapping[str, Any], card: str) -> str | None:
    """None if there is no block. `earlier` is the front matter that we wrote last: what differs from it stays."""
    block = _BLOCK.search(text)
    if not block:
        return None
    newline = "\r\n" if "\r\n" in block[0] else "\n"
    text = text[: block.start()] + _block(card).replace("\n", newline) + text[block.end() :]
    found = _FRONT_MATTER.match(text)
    if found is None:
        is_deleted_or_empty = bool(earlier) or not front_matter
        return text if is_deleted_or_empty else _dumped(front_matter).replace("\n", newline) + text
    present = front_matter_in(text)
    if present is None:
        return text
    merged = _merged(present, earlier, front_matter)
    return text if merged == present else _dumped(merged).replace("\n", newline) + text[found.end() :]


def _merged(present: Mapping[str, Any], earlier: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(present)
    untouched = [key for key in {**earlier, **wanted} if present.get(key) == earlier.get(key)]
    for key in untouched:
        if key in wanted:
            merged[key] = wanted[key]
        else:
            merged.pop(key, None)
    return merged


def front_matter_in(text: str) -> dict[str, Any] | None:
    found = _FRONT_MATTER.match(text)
    try:
        value = yaml.safe_load(found[1]) if found else None
    except (yaml.YAMLError, ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _block(card: str) -> str:
    return f"{BEGIN}\n{_ADVICE}\n\n{card}\n\n{END}"


def _dumped(front_matter: Mapping[str, Any]) -> str:
    return f"---\n{yaml.safe_dump(dict(front_matter), sort_keys=False, allow_unicode=True)}---\n"
