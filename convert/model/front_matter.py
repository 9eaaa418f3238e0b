"""Model cards: the YAML at their top, and telling a public name in it from a path on the trainer's disk."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from convert.remarks import Remarks

MAX_FRONT_MATTER = 1_000_000  # characters, as written and with its aliases spelled out
# The fields that a GGUF file has keys for.
CARD_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
    "language": "general.languages",
}

_FRONT_MATTER = re.compile(r"\ufeff?---[ \t]*\r?\n(.*?)(?:\r?\n)?^---[ \t]*(?:\r?\n)?", re.DOTALL | re.MULTILINE)
_WEB_ADDRESS = re.compile(r"https?://[^/\s]+(?!/(?:~|\.\.?)?/)(?:/\S*)?(?!\S)")
# From the root, a home, the current folder, a drive or a share.
_LOCAL_PATH = re.compile(r"(?<![\w/)])(~[\w.-]*|\.\.?|\$\w+)?/+[\w.]|\b[A-Za-z]:[\\/]|\\\\\w|\w//")
_RELATIVE_PATH = re.compile(r"/.*/|/$|\\|/checkpoint-\d+$|\.(jsonl?|parquet|csv|txt|arrow|gz|zst|safetensors|gguf)$")
# The scanner raises the first two on an escape that is no character.
_UNREADABLE = (OverflowError, ValueError, RecursionError, yaml.YAMLError)


def split_front_matter(text: str, loader: Any = yaml.SafeLoader) -> tuple[dict[str, Any] | None, str]:
    """A card's fields, or None if they cannot be read, and the text after them."""
    match = _FRONT_MATTER.match(text)
    if not match:
        return {}, text
    try:
        fields = yaml.load(match[1], loader) if match[1] else {}
    except _UNREADABLE:
        fields = None
    return (fields if isinstance(fields, dict) else None), text[match.end() :]


def join_front_matter(fields: Mapping[str, Any], text: str, newline: str = "\n") -> str:
    dumped = yaml.safe_dump(dict(fields), sort_keys=False, allow_unicode=True)
    return f"---\n{dumped}---\n".replace("\n", newline) + text


def read_front_matter(path: Path, remarks: Remarks) -> dict[str, Any]:
    """The fields of a source's card that may be published."""
    if not path.is_file():
        return {}
    problem = f"the front matter of {path} cannot be read, so the file carries nothing from the model card"
    with suppress(OSError, RecursionError), path.open(encoding="utf-8", errors="replace") as file:
        # BaseLoader keeps every scalar a string: Norwegian, `no`, is not False.
        card, _ = split_front_matter(file.read(MAX_FRONT_MATTER), yaml.BaseLoader)
        if card is not None and _is_small(card):
            public = _public(card, path.parent)
            return {key: value for key, value in public.items() if value not in ("", "~", "null", [])}
        if card is not None:
            limit = f"{MAX_FRONT_MATTER:,} characters"
            problem = f"the aliases in {path} expand past {limit}, so its front matter is ignored"
    remarks.note(problem)
    return {}


def names_a_local_path(text: str) -> bool:
    return bool(_LOCAL_PATH.search(_WEB_ADDRESS.sub("", text)))


def _public(value: Any, folder: Path, field: str = "") -> Any:
    """The value without local paths: trainers fill in whichever path they were given."""
    if isinstance(value, dict):
        return {key: _public(each, folder, field or key) for key, each in value.items() if _is_kept(each, folder, "")}
    if isinstance(value, list):
        return [_public(each, folder, field) for each in value if _is_kept(each, folder, field)]
    return value if _is_kept(value, folder, field) else ""


def _is_kept(value: object, folder: Path, field: str) -> bool:
    if not isinstance(value, str):
        return True
    if field == "tags" and value.startswith("base_model:"):  # as in base_model:adapter:ID, which PEFT writes
        value, field = value.split(":", 2)[-1], "base_model"
    if field.startswith(("base_model", "dataset")):
        return is_public_name(value, (folder, folder.parent))
    return not names_a_local_path(value)


def is_public_name(name: str, folders: Iterable[Path] = ()) -> bool:
    """Whether a model or data set is named by its id or address, and not by a path from here or one of `folders`."""
    if names_a_local_path(name):
        return False
    # A relative path can only be told from an id on the Hub by its form, or by being there.
    is_there = "/" in name and any(os.path.lexists(base / name) for base in (Path(), *folders))
    return bool(_WEB_ADDRESS.match(name)) or not (is_there or _RELATIVE_PATH.search(name))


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


def front_matter_in_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """What a file's keys hold of its model card."""
    urls = (str(url) for key, url in keys.items() if re.fullmatch(r"general\.base_model\.\d+\.repo_url", key))
    bases = [url.removeprefix("https://huggingface.co/") for url in urls]
    return {field: keys[key] for field, key in CARD_KEYS.items() if key in keys} | {"base_model": bases}
