"""Reads files as people keep them, and turns every way of being malformed into a TokenizerError."""

import codecs
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from tokenizer.findings import TokenizerError, quote

MAX_FILE_BYTES = 256 << 20  # The largest published tokenizer.json files are under 40 MB.
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def damaged(path: Path, problem: str) -> TokenizerError:
    return TokenizerError(f"{path}: {problem}. Correct the file, or download it again.")


def is_present(path: Path) -> bool:
    """A dangling link counts: skipping it would silently lose a template or a stop id."""
    return path.is_symlink() or path.exists()


def read_bytes(path: Path) -> bytes:
    if not path.is_file():
        if path.exists():
            raise TokenizerError(f"{path} is not a regular file. Put the file itself there.")
        if path.is_symlink():
            raise TokenizerError(f"{path} is a link to a missing file. Download the file again.")
        raise TokenizerError(f"{path} does not exist. Check the path, or download the file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise damaged(path, f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    if data.startswith(_LFS_POINTER):
        raise TokenizerError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return data


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode().replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise TokenizerError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_bytes(path), path)


def parse_json(data: bytes, path: Path) -> dict[str, Any]:
    # Unlike the standard library's, this parser needs no decoded copy of the file, limits
    # nesting to 200 levels, and rejects the lone surrogates that GGUF could not store.
    try:
        document = from_json(data, cache_strings=False)
    except ValueError as error:
        raise damaged(path, f"it is not valid UTF-8 JSON ({error})") from None
    if not isinstance(document, dict):
        raise damaged(path, "it does not hold a JSON object")
    return document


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
