"""The contents of manifest.json: a release's settings, and what each of its files was made from. No path is local."""

from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from convert.containers.gguf_model import ModelFiles, read_model
from convert.errors import InputError

VERSION = 2
DRAFT_PREFIX, PROJECTOR_PREFIX = "mtp-", "mmproj-"  # of the keys of `Manifest.records`

Options = dict[str, Any]  # as keywords of hf2gguf, with the contents of a file in place of its path
PROJECTOR: Options = {"type": "auto", "mmproj": True}


def is_companion(key: str) -> bool:
    """Whether a key of `Manifest.records` is that of a draft or a projector."""
    return key.startswith((DRAFT_PREFIX, PROJECTOR_PREFIX))


class _Record(BaseModel):
    model_config = ConfigDict(defer_build=True, protected_namespaces=())


class FileRecord(_Record):
    path: str  # within the release, with forward slashes
    size: int
    sha256: str

    @field_validator("path")
    @classmethod
    def _lies_within(cls, path: str) -> str:
        if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts or not path.isprintable():
            raise ValueError(path)
        return path


class ImatrixRecord(FileRecord):
    digest: str  # of its entries
    texts: list[str] = []
    tokens: int = 0
    text_digests: list[str] = []  # of each text, if this release measured it
    stamp: str = ""  # see `Source.stamp_of`


class AdapterRecord(_Record):
    name: str
    scale: float
    sha256: str | None = None  # of its weights


class KeyChange(_Record):
    """What one option does to one GGUF key. `retype` is --remove-key and --override-kv together."""

    option: Literal["model_name", "metadata", "chat_template", "override_kv", "remove_key", "retype"]
    value: Any = None


Changes = dict[str, KeyChange]  # by the GGUF key


class QualityRecord(_Record):
    """The figures of `convert.Quality`."""

    kl_mean: float
    kl_mean_error: float
    kl_p99: float
    kl_p99_error: float
    top1_agreement: float
    top1_agreement_error: float
    perplexity: float
    perplexity_error: float


class EvaluationRecord(_Record):
    """How all of the release's figures were measured."""

    key: str  # of the tokens, the reference and the run flags
    texts: list[str]
    scored_tokens: int
    source_perplexity: float
    reference: str = "the source"
    config: str = ""  # the digest of the checkpoint's
    is_calibration_text: bool = False
    stamp: str = ""  # see `Source.stamp_of`


class TypeRecord(_Record):
    options: Options  # with its `type`
    files: list[FileRecord] = Field(min_length=1)
    bits_per_weight: float
    weights: int  # their number

    # What its tensors were made from.
    source_checksum: str | None = None  # of the values. None if they came from another file of the release
    is_requantised: bool = False  # that file was quantised
    imatrix: str = ""  # the digest of the matrix, if one was used
    used_sensitivities: bool = False
    feedback: int = 0  # the revision of rounding with error feedback, or 0 for plain rounding
    encoders: dict[str, int] = {}  # the revision of each type's encoder, unless it is 0
    is_outdated: bool = False  # moe2gguf now gets other values from the same source

    # What its keys were made from.
    source_keys: str | None = None  # the digest of those that the source gave
    has_old_keys: bool = False  # the release's keys have changed since

    # What a downloader should know.
    warnings: list[str] = []  # about the model
    findings: list[str] = []  # about this file
    runs_in_b9222: bool = False
    has_nvfp4: bool = False
    modelfile: str | None = None
    quality: QualityRecord | None = None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def first_path(self) -> str:
        """Of the file that holds the keys, and through which the others are loaded."""
        return self.files[0].path

    def paths(self, folder: Path) -> list[Path]:
        return [folder / file.path for file in self.files]


class Manifest(_Record):
    version: int = VERSION
    tool_version: str = ""

    source: str = ""  # a Hub id, or else a plain name
    source_revision: str | None = None
    adapters: list[AdapterRecord] = []
    # While these two digests stay as they are, the weights need not be read to know that they give the same values.
    source_stamp: str = ""  # of the config, the tokenizer, and the sizes and times of the files
    code_stamp: str = ""  # of moe2gguf

    stem: str = ""  # of the files' names
    options: Options = {}  # for the release, and for the types that are yet to come
    keys: Changes = {}  # what each type is converted with
    edits: Changes = {}  # what is done to its keys afterwards

    types: dict[str, TypeRecord] = {}
    projectors: dict[str, TypeRecord] = {}
    pending: dict[str, TypeRecord] = {}  # whose files are taking their names
    imatrix: ImatrixRecord | None = None
    earlier_imatrices: list[ImatrixRecord] = []  # that some type still rests on
    evaluation: EvaluationRecord | None = None
    retired: list[str] = []  # the paths of files that were ours, and are no longer listed

    source_card: dict[str, Any] = {}  # the front matter that comes from the source
    run_flags: list[str] = []  # that llama.cpp needs for this model
    caveats: list[str] = []
    warnings: list[str] = []  # of all types
    front_matter: dict[str, Any] = {}  # as we last wrote it
    side_files: dict[str, str] = {}  # the SHA-256 of those that we wrote and that the publisher may have changed since

    # For the run that has read it.
    unfinished: dict[str, TypeRecord] = Field(default={}, exclude=True)  # what was pending when a run was stopped
    outside_imatrix: Path | None = Field(default=None, exclude=True)  # one that the folder is yet to get a copy of

    @property
    def records(self) -> dict[str, TypeRecord]:
        return self.types | {PROJECTOR_PREFIX + key: record for key, record in self.projectors.items()}

    @property
    def models(self) -> dict[str, TypeRecord]:
        """The types without the drafts."""
        return {key: record for key, record in self.types.items() if not is_companion(key)}

    @property
    def changes(self) -> Changes:
        return self.keys | self.edits

    @property
    def imatrices(self) -> list[ImatrixRecord]:
        return [*self.earlier_imatrices, *filter(None, [self.imatrix])]

    @property
    def files(self) -> list[FileRecord]:
        return [*(file for record in self.records.values() for file in record.files), *self.imatrices]

    @property
    def title(self) -> str:
        change = self.changes.get("general.name")
        return change.value if change and isinstance(change.value, str) else self.source.rpartition("/")[2]

    def put(self, key: str, record: TypeRecord | None) -> None:
        """List a type, or with None no longer. Files that it has no more use for are retired."""
        table = self.projectors if key.startswith(PROJECTOR_PREFIX) else self.types
        key = key.removeprefix(PROJECTOR_PREFIX)
        self.retired += [file.path for file in table[key].files] if key in table else []
        if record:
            table[key] = record
        else:
            table.pop(key, None)

    def drop_imatrix(self) -> None:
        """It stays listed for as long as a type rests on it."""
        self.earlier_imatrices, self.imatrix = self.imatrices, None


def model_at(path: Path) -> ModelFiles | None:
    """None for a type that was uploaded and deleted, or is damaged."""
    with suppress(InputError):
        return read_model(path)
    return None
