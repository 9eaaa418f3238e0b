"""A component is what one GGUF file holds, such as a text model or a projector. It is composed from parts."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from arch.base.config import DecoderConfig
from arch.base.output import Metadata, Output, Remark
from arch.base.scope import Inventory, Replacements, Scope, merge
from arch.repack import Repacker, Shape, Source


class Part:
    """One mechanism, such as an attention or a set of experts. It raises ArchError to refuse a config."""

    replacements: ClassVar[Replacements] = {}
    # The modules to which llama.cpp applies an adapter (through `build_lora_mm`), and a `.scale` tensor.
    adapted: ClassVar[Sequence[str]] = ()
    scaled: ClassVar[Sequence[str]] = ()
    # Whether a draft file has its keys. llama.cpp would demand the tensors that some keys speak of.
    is_in_draft: ClassVar[bool] = True

    def metadata(self) -> Metadata:
        """Keys, without the architecture's prefix."""
        return {}

    def mtp_metadata(self) -> Metadata:
        """The keys that change when a multi-token-prediction layer follows the others."""
        return {}

    def mtp_settings(self) -> Mapping[str, object]:
        """Keys of the config with which one more layer of the model is of the same kind as that one."""
        return {}

    def mtp_fillers(self, layer: Scope) -> Iterable[Output]:
        """Constants without effect, for what such a layer of the model has and a module may lack."""
        return ()

    def remarks(self) -> Iterable[Remark]:
        return ()

    def image_remarks(self) -> Iterable[Remark]:
        """The remarks that matter only where a projector brings images into the text."""
        return ()

    def model_tensors(self, model: Scope) -> Iterable[Output]:
        return ()

    def layer_tensors(self, layer: Scope, index: int) -> Iterable[Output]:
        return ()

    def vocabulary_keys(self, tokenizer: Metadata) -> Metadata:
        """Keys whose values follow from the `tokenizer.*` keys."""
        return {}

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
class UnreadKeys(Part):
    """Keys that a publisher's code reads, where transformers takes the value from elsewhere."""

    config: DecoderConfig
    # The key -> the value that transformers behaves by, and the key that it takes that from.
    keys: Mapping[str, tuple[object, str]]

    def remarks(self) -> Iterator[Remark]:
        for key, (used, source) in self.keys.items():
            value = getattr(self.config, key, None)
            if value not in (None, used):
                yield Remark(
                    f"{key} is {value!r:.60}, but transformers goes by {source}, and so does the file: "
                    f"they behave as if it were {used!r:.60}"
                )


@dataclass(frozen=True)
class Stack:
    """Layers that are made of the same parts. In a prefix, `{}` is a layer's number."""

    parts: Sequence[Part]
    layers: Sequence[int]
    source_prefix: str
    output_prefix: str


class Component(ABC):
    """KV metadata, a replacement table and repackers, most of them from parts."""

    # Names to try before those in the parts' own tables.
    replacements: ClassVar[Replacements] = {}

    @property
    @abstractmethod
    def key_prefix(self) -> str:
        """What comes before the dot in each of its keys."""

    @abstractmethod
    def parts(self) -> Sequence[Part]: ...

    @abstractmethod
    def stacks(self) -> Sequence[Stack]: ...

    def replacement_table(self) -> Replacements:
        return merge(self.replacements, *(part.replacements for part in self.parts()))

    def metadata(self) -> Metadata:
        """Keys beyond those of the parts, or in place of them."""
        return {}

    def remarks(self) -> Iterable[Remark]:
        return ()

    def restore(self, inventory: Inventory) -> Mapping[str, Repacker]:
        """How to make tensors as transformers holds them in memory, where a publisher arranges them otherwise."""
        return {}

    def repack(self, output: Output) -> Output:
        """A last change to each of the parts' tensors."""
        return output

    def ignored(self) -> Mapping[str, str]:
        """Pattern of whole source names -> why such tensors are left out."""
        return {}


def keys_of(component: Component) -> Metadata:
    keys: Metadata = {}
    for part in component.parts():
        keys |= part.metadata()
    keys |= component.metadata()
    return {f"{component.key_prefix}.{key}": value for key, value in keys.items()}


def tensors_of(component: Component, stacks: Sequence[Stack], inventory: Inventory) -> list[Output]:
    """The tensors outside the layers, and then those of these stacks, whether or not the inventory has them all."""
    table = component.replacement_table()
    model = Scope(inventory, table)
    outputs = [_marked(output, part) for part in component.parts() for output in part.model_tensors(model)]
    for stack in stacks:
        for index in stack.layers:
            layer = Scope(inventory, table, stack.source_prefix.format(index), stack.output_prefix.format(index))
            outputs += (_marked(output, part) for part in stack.parts for output in part.layer_tensors(layer, index))
    return [component.repack(output) for output in outputs]


def source_shapes(outputs: Iterable[Output]) -> dict[str, Shape]:
    """The tensors that these are made from, with the shapes that the config implies."""
    return {source.name: source.shape for output in outputs for source in output.repacker.sources()}


def layer_numbers(layer_prefix: str, names: Iterable[str]) -> set[int]:
    """The numbers that these names have in place of the prefix's `{}`."""
    pattern = re.compile(r"(\d{1,9})".join(map(re.escape, layer_prefix.split("{}"))))
    return {int(match[1]) for match in map(pattern.match, names) if match}


def _marked(output: Output, part: Part) -> Output:
    module = output.module
    return replace(output, takes_adapter=module in part.adapted, takes_scale=module in part.scaled)
