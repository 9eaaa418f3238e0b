"""Reads files as people keep them, and turns every way of being malformed into a TokenizerError."""

import codecs
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tokenizer.findings import TokenizerError, quote
from tokenizer.jsonfile import Limits, parse_object, read_limited, refuse_lfs_pointer

MAX_VOCABULARY_SIZE = 1 << 22  # Sixteen times the largest published vocabulary.
MAX_FILE_BYTES = 256 << 20  # The largest published tokenizer.json files are under 40 MB.
JSON_LIMITS = Limits(values=8 * MAX_VOCABULARY_SIZE, depth=200, allows_lone_surrogates=False)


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
