"""manifest.json: what a release holds and how it was made. A later run reads it to see what is missing.

Release 0.1.0 wrote only the fields that have no default, and those of `Manifest` down to `card_sha256`.
"""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, field_validator

from convert.containers.jsonfile import read_object
from convert.errors import InputError, UsageError
from convert.write.partial_folder import write_if_changed

NAME = "manifest.json"
VERSION = 1
DRAFT_PREFIX = "mtp-"  # of the keys of `types`


class _Record(BaseModel):
    model_config = ConfigDict(defer_build=True, protected_namespaces=())


class FileRecord(_Record):
    path: str  # within the release, with forward slashes
    size: int
    sha256: str | None = None  # None until the file is verified

    @field_validator("path")
    @classmethod
    def _lies_within(cls, path: str) -> str:
        if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts or not path.isprintable():
            raise ValueError(path)
        return path


class KeyChanges(_Record):
    """The options that change keys, with the contents of their files, so that later runs need no file."""

    model_name: str | None = None
    metadata: dict[str, Any] = {}
    chat_template: dict[str, str] = {}  # by name
    override_kv: dict[str, bool | int | float | str] = {}
    remove_key: list[str] = []

    @property
    def new_name(self) -> str | None:
        """The value that they give general.name, if any."""
        name = self.override_kv.get("general.name") or self.model_name or self.metadata.get("general.name")
        return name if isinstance(name, str) else None


class QualityRecord(_Record):
    """The figures are those of `convert.Quality`."""

    texts: list[str]
    text_digest: str  # with the options that cut it
    scored_tokens: int
    kl_mean: float
    kl_mean_error: float
    kl_p99: float
    kl_p99_error: float
    top1_agreement: float
    top1_agreement_error: float
    perplexity: float
    perplexity_error: float
    source_perplexity: float


class TypeRecord(_Record):
    # Of the plan before any of the release's edits, with the sizes and times of the source's files.
    fingerprint: str
    plan: str | None = None  # the same without those sizes and times
    source_checksum: str | None = None  # of the source values
    options: dict[str, Any]
    bits_per_weight: float
    files: list[FileRecord] = Field(min_length=1)
    warnings: list[str]
    imatrix_digest: str | None = None  # of the matrix that guided it; empty if none did
    choice_digest: str | None = None  # for a size: of all that its types were chosen from, but the weights
    edit_count: NonNegativeInt = 0  # how many of the release's edits its files have
    edited_file: FileRecord | None = None  # its first file with all of them, while that is about to take its name
    quality: QualityRecord | None = None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_verified(self) -> bool:
        return all(file.sha256 for file in self.files)

    def paths(self, folder: Path) -> list[Path]:
        return [folder / file.path for file in self.files]


class Manifest(_Record):
    version: int = VERSION
    tool_version: str = ""
    source: str = ""
    source_revision: str | None = None
    source_digest: str = ""
    options: dict[str, Any] = {}
    warnings: list[str] = []
    types: dict[str, TypeRecord] = {}
    card_sha256: str | None = None  # tells our README.md from one that was edited
    model_digest: str | None = None  # `source_digest` without the sizes and times of the source's files
    projectors: dict[str, TypeRecord] = {}  # by type too
    imatrix: FileRecord | None = None
    keys: KeyChanges | None = None  # what each type is converted with
    edits: list[KeyChanges] = []  # what `edit` has done since, in order
    title: str | None = None
    base_model: str | None = None  # as the user gave it
    front_matter: dict[str, Any] | None = None  # what we put at the top of the card
    run_flags: list[str] = []  # that llama.cpp needs for this model
    text_digest: str | None = None  # of the latest evaluation

    @property
    def records(self) -> list[TypeRecord]:
        return [*self.types.values(), *self.projectors.values()]

    @property
    def files(self) -> list[FileRecord]:
        return [file for record in self.records for file in record.files] + ([self.imatrix] if self.imatrix else [])

    @property
    def name(self) -> str:
        names = (record.options.get("model_name") for record in self.types.values())
        return self.title or str(next(filter(None, names), self.source.rpartition("/")[2]))


def read_manifest(folder: Path) -> Manifest:
    path = folder / NAME
    if not path.exists():
        return Manifest()
    document = read_object(path)
    if document.get("version") != VERSION or "tool_version" not in document:
        raise UsageError(
            f"{path} is not a manifest of version {VERSION} from moe2gguf. Move it, or choose another --outdir."
        )
    try:
        manifest = Manifest.model_validate(document)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise UsageError(f"{path} is damaged at {field:.100}. Mend or restore it, or choose another folder.") from None
    return _with_edits_settled(manifest, folder)


def read_release(folder: Path) -> Manifest:
    if not (folder / NAME).exists():
        raise InputError(f"{folder} is a folder without {NAME}, so it is no release. Give a GGUF file, or a release.")
    return read_manifest(folder)


def release_that_lists(path: Path) -> Path | None:
    """The folder of the release that a file belongs to, if there is one."""
    path = path.absolute()
    for folder in path.parents[:2]:  # a type of several files lies one level down
        with suppress(UsageError, InputError, OSError):  # a manifest.json may be anybody's
            if any(folder / file.path == path for file in read_manifest(folder).files):
                return folder
    return None


def _with_edits_settled(manifest: Manifest, folder: Path) -> Manifest:
    """An edit may have been stopped just before its file took its name, or just after."""
    for record in manifest.records:
        edited, record.edited_file = record.edited_file, None
        if edited and (folder / edited.path).is_file() and sha256_of(folder / edited.path) == edited.sha256:
            record.files[0], record.edit_count = edited, len(manifest.edits)
    return manifest


def save_manifest(manifest: Manifest, folder: Path) -> None:
    manifest.warnings = list(dict.fromkeys(each for record in manifest.records for each in record.warnings))
    write_if_changed(folder / NAME, f"{json.dumps(manifest.model_dump(), indent=2)}\n".encode())


def absent_files(files: Iterable[FileRecord], folder: Path) -> list[FileRecord]:
    return [file for file in files if not (folder / file.path).exists()]


def damaged_files(files: Iterable[FileRecord], folder: Path, threads: int) -> list[FileRecord]:
    """Those that are there, and not as they were recorded."""
    present = {folder / file.path: file for file in files if (folder / file.path).exists()}
    if wrong := [file for path, file in present.items() if not path.is_file() or path.stat().st_size != file.size]:
        return wrong
    hashed = {path: file for path, file in present.items() if file.sha256}
    found = hashes_of(hashed, threads)
    return [file for file, digest in zip(hashed.values(), found, strict=True) if file.sha256 != digest]


def hashes_of(paths: Iterable[Path], threads: int) -> list[str]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(sha256_of, paths))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
