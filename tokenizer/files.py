"""Reads files as people keep them, and turns every way of being malformed into a TokenizerError.

The product's one JSON reader is here, with limits that bound time and memory.
"""

import codecs
import gc
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tokenizer.findings import TokenizerError, quote

MAX_VOCABULARY_SIZE = 1 << 22  # Sixteen times the largest published vocabulary.
MAX_FILE_BYTES = 256 << 20  # The largest published tokenizer.json files are under 40 MB.

MAX_DEPTH = 64
_CONTAINERS = {dict, list}
_CHECK_THE_FILE = "Check that it is the right file."
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_BACKSLASH_OR_SURROGATE_PAIR = re.compile(r"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]")


@dataclass(frozen=True)
class Limits:
    values: int
    depth: int = MAX_DEPTH
    allows_lone_surrogates: bool = True
    """Python writes them for a path that is not UTF-8, but GGUF cannot store them."""


JSON_LIMITS = Limits(values=8 * MAX_VOCABULARY_SIZE, depth=200, allows_lone_surrogates=False)


def refuse_lfs_pointer(name: str, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise TokenizerError(
            f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download it again."
        )


def require_file(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise TokenizerError(f"{path} is a link to a missing file. Download it again, or copy the folder with `cp -L`.")
    if not path.exists():
        raise TokenizerError(f"{path} is missing. Download it, or correct a path that does not exist.")
    if not path.is_file():
        raise TokenizerError(f"{path} is not a regular file. Put the real file there.")


def read_limited(path: Path, max_bytes: int) -> bytes:
    require_file(path)
    if path.stat().st_size > max_bytes:
        raise TokenizerError(f"{path} is larger than the limit of {max_bytes:,} bytes. {_CHECK_THE_FILE}")
    return path.read_bytes()


def parse_object(data: bytes, name: str, limits: Limits) -> dict[str, Any]:
    """Parse a JSON object in UTF-8, UTF-16 or UTF-32. It may have a BOM, NaN and Infinity."""
    refuse_lfs_pointer(name, data)
    # Counted on the bytes: parsing is what takes the memory.
    if len(data) > limits.values and sum(map(data.count, b",[{")) > limits.values:
        raise TokenizerError(f"{name} is past the limit of {limits.values:,} JSON values. {_CHECK_THE_FILE}")
    too_deep = TokenizerError(f"{name} is nested past the depth limit of {limits.depth}. {_CHECK_THE_FILE}")
    try:
        text = data.decode(json.detect_encoding(data))
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise TokenizerError(f"{name} is not valid JSON ({error}). Correct it, or download it again.") from None
    if not isinstance(value, dict):
        raise TokenizerError(f"{name} must hold a JSON object. Correct it, or download it again.")
    if _is_deeper(value, limits.depth):
        raise too_deep
    if not limits.allows_lone_surrogates and _has_lone_surrogate(text):
        raise TokenizerError(f"{name} has half of a surrogate pair, which is no character. Correct its \\u escapes.")
    return value


def _is_deeper(value: dict[str, Any], depth: int) -> bool:
    level: list[Any] = [value]
    for _ in range(depth):
        level = gc.get_referents(*level)  # all items of these lists and values of these dicts, in one call
    return not _CONTAINERS.isdisjoint(map(type, level))


def _has_lone_surrogate(text: str) -> bool:
    # The first search spares most files the copy.
    return bool(_SURROGATE.search(text) and _SURROGATE.search(_BACKSLASH_OR_SURROGATE_PAIR.sub("", text)))


def damaged(path: Path, problem: str) -> TokenizerError:
    return TokenizerError(f"{path}: {problem}. Correct the file, or download it again.")


def is_present(path: Path) -> bool:
    """A dangling link counts: skipping it would silently lose a template or a stop id."""
    return path.is_symlink() or path.exists()


def read_bytes(path: Path) -> bytes:
    data = read_limited(path, MAX_FILE_BYTES).removeprefix(codecs.BOM_UTF8)
    refuse_lfs_pointer(str(path), data)
    return data


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode().replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise TokenizerError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_bytes(path), path)


def parse_json(data: bytes, path: Path) -> dict[str, Any]:
    return parse_object(data, str(path), JSON_LIMITS)


class Schema(BaseModel):
    """The keys that we use from a JSON object. A null means the same as an absent key."""

    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: object) -> object:
        if isinstance(value, dict):
            return {key: item for key, item in value.items() if item is not None}
        return value

    @classmethod
    def parse(cls, document: object, path: Path) -> Self:
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            found = "" if first["type"] == "missing" else f", not {quote(first['input'])}"
            raise damaged(path, f"{quote(key, 100)}: {first['msg']}{found}") from None

    @classmethod
    def read_optional(cls, path: Path) -> Self:
        return cls.parse(read_json(path) if is_present(path) else {}, path)
