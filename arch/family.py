"""The base classes of a model family and of the parts that it is composed from."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Generic, TypeVar

from arch.config import DecoderConfig
from arch.output import Metadata, Output, Remark
from arch.scope import Replacements, Scope

ConfigT = TypeVar("ConfigT", bound=DecoderConfig, covariant=True)


class Part:
    """One mechanism, such as an attention or a set of experts. It raises ArchError to refuse a config."""

    replacements: ClassVar[Replacements] = {}

    def metadata(self) -> Metadata:
        """Keys, without the architecture's prefix."""
        return {}

    def remarks(self) -> Iterable[Remark]:
        return ()

    def model_tensors(self, model: Scope) -> Iterable[Output]:
        return ()

    def layer_tensors(self, layer: Scope, index: int) -> Iterable[Output]:
        return ()


class Family(ABC, Generic[ConfigT]):
    """A model family: its KV metadata, its replacement table and its repackers, most of them from parts."""

    architectures: ClassVar[Sequence[str]]  # as in config.json
    model_types: ClassVar[Sequence[str]]  # for configs that name no architecture
    gguf_architecture: ClassVar[str]
    config_type: ClassVar[type[DecoderConfig]]

    layer_prefix: ClassVar[str] = "model.layers.{}."
    # Names to try before those in the parts' own tables.
    replacements: ClassVar[Replacements] = {}
    # Pattern of whole source names -> why such tensors are left out.
    ignored: ClassVar[Mapping[str, str]] = {}

    def __init__(self, config: ConfigT) -> None:
        self.config = config

    @abstractmethod
    def parts(self) -> Sequence[Part]: ...

    def metadata(self) -> Metadata:
        """Keys beyond those of the parts, or in place of them."""
        return {}

    def remarks(self) -> Iterable[Remark]:
        return ()

    def repack(self, output: Output) -> Output:
        """A last change to each of the parts' tensors."""
        return output
