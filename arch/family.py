"""The base classes of a model family and of the parts that it is composed from."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from arch.config import DecoderConfig, unsupported
from arch.output import Metadata, Output, Remark
from arch.repack import Source
from arch.scope import Replacements, Scope, merge

ConfigT = TypeVar("ConfigT", bound=DecoderConfig, covariant=True)


class Part:
    """One mechanism, such as an attention or a set of experts. It raises ArchError to refuse a config."""

    replacements: ClassVar[Replacements] = {}

    def metadata(self) -> Metadata:
        """Keys, without the architecture's prefix."""
        return {}

    def mtp_metadata(self) -> Metadata:
        """The keys that change when a multi-token-prediction layer follows the others."""
        return {}

    def remarks(self) -> Iterable[Remark]:
        return ()

    def model_tensors(self, model: Scope) -> Iterable[Output]:
        return ()

    def layer_tensors(self, layer: Scope, index: int) -> Iterable[Output]:
        return ()

    def stored_keys(self, layer: Scope, index: int) -> Mapping[str, Source]:
        """Keys whose values the checkpoint holds as vectors of integers. They are written as UINT64."""
        return {}


@dataclass(frozen=True)
class Keys(Part):
    """A part that is nothing but metadata."""

    keys: Metadata

    def metadata(self) -> Metadata:
        return self.keys


@dataclass(frozen=True)
class MtpLayout:
    """Where a checkpoint keeps its first multi-token-prediction module. `{}` is num_hidden_layers."""

    prefixes: tuple[str, ...]
    layer: str  # the decoder layer within the module
    replacements: Replacements  # the module's other tensors


class Family(ABC, Generic[ConfigT]):
    """A model family: its KV metadata, its replacement table and its repackers, most of them from parts."""

    architectures: ClassVar[Sequence[str]]  # as in config.json
    model_types: ClassVar[Sequence[str]] = ()  # for configs whose class name is absent or odd
    gguf_architecture: ClassVar[str]
    config_type: ClassVar[type[DecoderConfig]]

    layer_prefix: ClassVar[str] = "model.layers.{}."
    # Names to try before those in the parts' own tables.
    replacements: ClassVar[Replacements] = {}
    # Config keys that llama.cpp can run with only this value. Any other is refused, unless it changes nothing.
    required_settings: ClassVar[Mapping[str, object]] = {}
    # Config keys that the transformers class does not read, with the value that it behaves by.
    unread_settings: ClassVar[Mapping[str, object]] = {}
    # What reading config.json gave cause to say, such as that its class name is an odd one.
    config_remarks: tuple[Remark, ...] = ()

    def __init__(self, config: ConfigT) -> None:
        self.config = config
        for key, required in {"is_causal": True, **self.required_settings}.items():
            # Null, false and an empty list all mean "off".
            if ((value := getattr(config, key, required)) or None) == (required or None):
                continue
            if not (why := config.why_no_effect(key)):
                reason = f"llama.cpp's {self.gguf_architecture} runs only with {required!r}"
                raise unsupported(config.spellings(key), value, reason)
            text = f"{config.spellings(key)} is {value!r:.60}, which changes nothing: {why}"
            self.config_remarks += (Remark(text, is_warning=False),)

    @abstractmethod
    def parts(self) -> Sequence[Part]: ...

    def replacement_table(self) -> Replacements:
        return merge(self.replacements, *(part.replacements for part in self.parts()))

    def metadata(self) -> Metadata:
        """Keys beyond those of the parts, or in place of them."""
        return {}

    def remarks(self) -> Iterable[Remark]:
        return ()

    def repack(self, output: Output) -> Output:
        """A last change to each of the parts' tensors."""
        return output

    def ignored(self) -> Mapping[str, str]:
        """Pattern of whole source names -> why such tensors are left out."""
        return {}

    def mtp_layout(self) -> MtpLayout | None:
        """None where the module cannot be written."""
        return None


FamilyType = type[Family[DecoderConfig]]
