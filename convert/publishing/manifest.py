"""manifest.json: what a release holds and how it was made. A later run reads it to see what is missing."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from convert.containers.jsonfile import read_object
from convert.errors import UsageError

NAME = "manifest.json"
VERSION = 1


class _Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


class FileRecord(_Record):
    path: str  # within the release, with forward slashes
    size: int
    sha256: str | None = None  # None until the file is verified


class TypeRecord(_Record):
    fingerprint: str  # of the plan, with the sizes and times of the source's files
    # The first release wrote neither of these two.
    plan: str | None = None  # its fingerprint without them
    source_checksum: str | None = None  # of the source values
    options: dict[str, Any]
    bits_per_weight: float
    files: list[FileRecord]
    warnings: list[str]


class Manifest(_Record):
    version: int = VERSION
    tool_version: str = ""
    source: str = ""
    source_revision: str | None = None
    source_digest: str = ""
    model_digest: str | None = None  # the same without the sizes and times of the source's files
    options: dict[str, Any] = {}
    warnings: list[str] = []
    types: dict[str, TypeRecord] = {}
    projectors: dict[str, TypeRecord] = {}  # by type too
    card_sha256: str | None = None  # tells our README.md from one that was edited

    @property
    def files(self) -> list[FileRecord]:
        return [file for record in (*self.types.values(), *self.projectors.values()) for file in record.files]


def read_manifest(folder: Path) -> Manifest:
    path = folder / NAME
    if not path.exists():
        return Manifest()
    document = read_object(path)
    try:
        if document.get("version") == VERSION and "tool_version" in document:
            return Manifest.model_validate(document)
    except ValidationError:
        pass
    raise UsageError(
        f"{path} is not a manifest of version {VERSION} from moe2gguf. Move it, or choose another --outdir."
    )


def hashes_of(paths: Iterable[Path], threads: int) -> list[str]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(sha256_of, paths))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
