"""A model as a value, and beside it what is known of where it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any

from gguf import GGUFValue

from arch.base.output import Output
from convert.containers.stored import WeightFile
from convert.sources.weights import Weight

TypedKeys = Mapping[str, GGUFValue]


def plain_keys(keys: TypedKeys) -> dict[str, Any]:
    return {key: typed.value for key, typed in keys.items()}


class Kind(Enum):
    """One checkpoint can give a model of each kind."""

    TEXT = auto()
    DRAFT = auto()  # the multi-token-prediction layers alone
    SPECULATOR = auto()  # an EAGLE-3, DFlash or DSpark draft
    VOCABULARY = auto()
    PROJECTOR = auto()  # the vision tower


@dataclass(frozen=True)
class Model:
    """All that goes into a GGUF file, before any tensor's type is chosen."""

    typed_keys: TypedKeys  # in the file's order
    outputs: tuple[Output, ...]
    weights: Mapping[str, Weight]  # by the names that the outputs' repackers use
    kind: Kind = Kind.TEXT
    has_types: bool = False  # its weights are tensors of a GGUF file, which can be kept as they are
    pinned_keys: frozenset[str] = frozenset()  # those that the user has set or removed, whatever the types

    @cached_property
    def keys(self) -> dict[str, Any]:
        return plain_keys(self.typed_keys)

    @property
    def architecture(self) -> str:
        return str(self.keys.get("general.architecture"))

    @property
    def own_keys(self) -> dict[str, Any]:
        """The architecture's keys, without their prefix."""
        prefix = f"{self.architecture}."
        return {key.removeprefix(prefix): value for key, value in self.keys.items() if key.startswith(prefix)}

    @property
    def tokenizer(self) -> dict[str, Any]:
        return {key: value for key, value in self.keys.items() if key.startswith("tokenizer.")}


@dataclass(frozen=True)
class Origin:
    """What is needed to name and place a model's files, and to know its source again."""

    model_id: str  # a Hub id, or else a plain name
    revision: str | None
    title: str  # what a release calls the model
    stem: str  # of the default file name, which adds the type
    folder: Path  # with the model card, if there is one
    output_folder: Path  # the default
    files: tuple[WeightFile, ...]
    inputs: tuple[Path, ...]  # which no output may overwrite
    settings_digest: str  # of what decides the tensors' values, other than those files
    stamp: str  # the same with their sizes and times
    file_name: str | None = None  # of a GGUF source, without its place in a split
    adapters: tuple[tuple[Path, float], ...] = ()  # the folders and scales of those merged, whether given or found
    # The keys by which a checkpoint tokenises text, whatever --override-kv makes of the file's.
    tokenizer: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    origin: Origin
    modelfile_settings: str | None = None  # if the target imports a model through a Modelfile
    has_unused_mtp: bool = False  # the checkpoint has a module that could be written as a draft
