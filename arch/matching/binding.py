"""Binding: a family and the names and shapes in a checkpoint give the tensors and keys of the GGUF file.

`describe` needs only the config, and `bind` accounts for every tensor.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar

from arch.base.component import Stack, keys_of, layer_numbers, source_shapes, tensors_of
from arch.base.config import DecoderConfig, differing_settings
from arch.base.family import Family
from arch.base.mtp import find_module, module_remarks
from arch.base.output import Metadata, Output, Remark
from arch.base.scope import Inventory, Scope
from arch.errors import ArchError
from arch.matching.mismatches import Mismatches
from arch.matching.naming import EXTRA_HEAD
from arch.repack import Shape, Source

T = TypeVar("T")

MTP_REASON = "multi-token prediction"
_NOT_IN_DRAFT = "no part of a draft file"
_ALWAYS_IGNORED = {
    r".*\.rotary_emb\.(original_)?(inv_freq|cos_cached|sin_cached)": "RoPE buffers",
    r"(model\.)?mtp[._].*": MTP_REASON,
    EXTRA_HEAD: "a value head or another head from training",
    r".*\.original_module\..*": "the untrained twins of modules that PEFT saves whole",
}
_MTP_MARKERS = ("eh_proj.weight", "enorm.weight", "hnorm.weight", "shared_head.norm.weight")


class Mtp(Enum):
    """What becomes of the multi-token-prediction layers."""

    OMIT = "omit"
    KEEP = "keep"  # after the model's own layers
    ONLY = "only"  # as a draft file, without the model's own layers


@dataclass(frozen=True)
class ConfigSummary:
    """What follows from the config alone."""

    metadata: Metadata
    remarks: tuple[Remark, ...]


@dataclass(frozen=True)
class Binding:
    outputs: tuple[Output, ...]
    ignored: Mapping[str, list[str]]  # reason -> source names
    metadata: Metadata  # full keys, beyond those of describe() or in place of them
    stored_keys: Mapping[str, Source] = field(default_factory=dict)  # full keys, to be read from the checkpoint


def describe(family: Family[DecoderConfig], mtp: Mtp = Mtp.OMIT) -> ConfigSummary:
    keys = keys_of(family)  # first, since it refuses what remarks cannot describe
    of_parts = [remark for part in family.parts() for remark in part.remarks()]
    if mtp is not Mtp.OMIT:
        of_parts += module_remarks(family, is_draft=mtp is Mtp.ONLY)
    if mtp is Mtp.ONLY:
        left_out = [key for part in family.parts() if not part.is_in_draft for key in part.metadata()]
        absent = _prefixed(family, dict.fromkeys(left_out))
        keys = {key: value for key, value in keys.items() if key not in absent}
    return ConfigSummary(keys, (*of_parts, *family.config_remarks, *_unread_settings(family), *family.remarks()))


def vocabulary_keys(family: Family[DecoderConfig], tokenizer: Metadata) -> Metadata:
    """The architecture's keys that need the `tokenizer.*` keys besides the config."""
    keys: Metadata = {}
    for part in family.parts():
        keys |= part.vocabulary_keys(tokenizer)
    return _prefixed(family, keys)


def _prefixed(family: Family[DecoderConfig], metadata: Mapping[str, T]) -> dict[str, T]:
    return {f"{family.gguf_architecture}.{key}": value for key, value in metadata.items()}


def _unread_settings(family: Family[DecoderConfig]) -> Iterator[Remark]:
    fixed = family.unread_settings
    for key, value in differing_settings(family.config, fixed):
        text = f"{key} is {value!r:.60}, but transformers behaves as if it were {fixed[key]!r}, and so does the file"
        # A checkpoint that brings its own modelling code may have been trained with the key honoured.
        yield Remark(text, is_warning=bool(family.config.auto_map))


def bind(
    family: Family[DecoderConfig],
    inventory: Inventory,
    mtp: Mtp = Mtp.OMIT,
    are_zero: Callable[[list[str]], bool] = lambda names: False,
) -> Binding:
    """Account for every tensor of the checkpoint, or raise an ArchError that lists all mismatches.

    `are_zero` tells whether tensors hold nothing but zeros. It is asked about biases that the family does not have.
    """
    outputs = outputs_of(family, inventory, mtp)
    stored_keys = {} if mtp is Mtp.ONLY else _stored_keys(family, inventory)
    expected = source_shapes(outputs) | {source.name: source.shape for source in stored_keys.values()}
    leftovers = [name for name in inventory if name not in expected]
    ignored, unexpected = _sort_leftovers(family, inventory, leftovers, mtp)
    biases = [name for name in unexpected if name.endswith((".bias", "_bias"))]
    if biases and are_zero(biases):
        ignored["biases that are all zeros"] = biases
        unexpected = list(set(unexpected) - set(biases))
    if unexpected or any(inventory.get(name) != shape for name, shape in expected.items()):
        routers = [output for output in outputs if output.module == "ffn_gate_inp"]
        mismatches = Mismatches(
            inventory,
            expected,
            unexpected=sorted(unexpected),
            routers=list(source_shapes(routers)),
            stored_layers=layer_numbers(family.layer_prefix, inventory) - _mtp_layers(family, inventory, inventory),
            layer_count=family.config.num_hidden_layers,
        )
        raise ArchError(mismatches.report())
    return Binding(outputs, ignored, {} if mtp is Mtp.OMIT else _mtp_metadata(family), stored_keys)


def outputs_of(family: Family[DecoderConfig], inventory: Inventory, mtp: Mtp) -> tuple[Output, ...]:
    """What the family makes of the layout that the inventory's names show, whether or not all of it is there."""
    if mtp is Mtp.OMIT:
        return tuple(tensors_of(family, family.stacks(), inventory))
    module = find_module(family, inventory)
    mtp_stack = Stack(family.parts(), [family.config.num_hidden_layers], module.layer_prefix, "blk.{}.")
    stacks = [mtp_stack] if mtp is Mtp.ONLY else [*family.stacks(), mtp_stack]
    stand_ins = {output.name: family.repack(output) for output in module.stand_ins if mtp is Mtp.ONLY}
    outputs = (stand_ins.get(output.name, output) for output in tensors_of(family, stacks, inventory))
    return (*outputs, *map(family.repack, module.tensors))


def _stored_keys(family: Family[DecoderConfig], inventory: Inventory) -> dict[str, Source]:
    parts, table = family.parts(), family.replacement_table()
    keys: dict[str, Source] = {}
    for index in range(family.config.num_hidden_layers):
        for part in parts:
            keys |= part.stored_keys(Scope(inventory, table, family.layer_prefix.format(index)), index)
    return _prefixed(family, keys)


def _mtp_metadata(family: Family[DecoderConfig]) -> Metadata:
    metadata: Metadata = {"block_count": family.config.num_hidden_layers + 1, "nextn_predict_layers": 1}
    for part in family.parts():
        metadata |= part.mtp_metadata()
    return _prefixed(family, metadata)


def _mtp_layers(family: Family[DecoderConfig], inventory: Inventory, names: Iterable[str]) -> set[int]:
    # Told by their tensors, not by the config: a stale layer count must not drop a real layer.
    return {
        index
        for index in layer_numbers(family.layer_prefix, names)
        if index >= family.config.num_hidden_layers
        and any(family.layer_prefix.format(index) + marker in inventory for marker in _MTP_MARKERS)
    }


def _rules_for_sources(outputs: Iterable[Output], reason: str) -> dict[str, str]:
    """Rules that give this reason for the sources of these tensors."""
    return {re.escape(name): reason for name in source_shapes(outputs)}


def _rules_for_leftovers(
    family: Family[DecoderConfig], inventory: Inventory, leftovers: list[str], mtp: Mtp
) -> dict[str, str]:
    """Pattern of whole names -> why such tensors are left out. The first match decides."""
    rules = {**_ALWAYS_IGNORED, **family.ignored()}
    layers = dict.fromkeys(sorted(_mtp_layers(family, inventory, leftovers)), MTP_REASON)
    if mtp is Mtp.ONLY:
        layers |= dict.fromkeys(range(family.config.num_hidden_layers), _NOT_IN_DRAFT)
    if mtp is not Mtp.OMIT:
        # Only further modules are left out: a stray tensor in the one that is written is a mismatch.
        module = find_module(family, inventory)
        unless_written = f"(?!{re.escape(module.layer_prefix)})"
        layers.pop(family.config.num_hidden_layers, None)
        rules = {unless_written + rule if why == MTP_REASON else rule: why for rule, why in rules.items()}
        # Of the model's tensor and the module's stand-in for it, a file holds one.
        rules |= _rules_for_sources(module.stand_ins, "only a draft file can hold them")
        if module.stand_ins:
            rules |= _rules_for_sources(tensors_of(family, [], inventory), _NOT_IN_DRAFT)
    rules |= {re.escape(family.layer_prefix.format(index)) + ".*": reason for index, reason in layers.items()}
    return rules


def _sort_leftovers(
    family: Family[DecoderConfig], inventory: Inventory, leftovers: list[str], mtp: Mtp
) -> tuple[dict[str, list[str]], list[str]]:
    """Separate the tensors that are left out for a reason from those that nothing explains."""
    rules = _rules_for_leftovers(family, inventory, leftovers, mtp)
    patterns = [(re.compile(pattern), reason) for pattern, reason in rules.items()]
    ignored, unexpected = defaultdict(list), []
    for name in leftovers:
        if reason := next((reason for pattern, reason in patterns if pattern.fullmatch(name)), None):
            ignored[reason].append(name)
        elif 0 in inventory[name]:
            ignored["empty"].append(name)
        else:
            unexpected.append(name)
    return dict(ignored), unexpected


def expected_shapes(family: Family[DecoderConfig], inventory: Inventory) -> dict[str, Shape]:
    """The shapes that the config implies, for the layout that the inventory's names show."""
    return source_shapes(outputs_of(family, inventory, Mtp.OMIT))


class Aliases:
    """Finds a tensor under any of the names that the family's replacement table knows for it."""

    def __init__(self, family: Family[DecoderConfig], inventory: Inventory) -> None:
        table = family.replacement_table()
        # An entry is a module or a whole tensor, and either may hold a dot.
        names = [key + suffix for key in table for suffix in ("", ".weight", ".bias")]
        prefixes = ["", *map(family.layer_prefix.format, range(family.config.num_hidden_layers))]
        self._inventory = inventory
        self._stored: dict[str, str] = {}
        for prefix in prefixes:
            scope = Scope(inventory, table, prefix)
            for name in filter(scope.has, names):
                self._stored |= dict.fromkeys(scope.candidates(name), scope.source_name(name))

    def stored_name(self, name: str) -> str | None:
        return name if name in self._inventory else self._stored.get(name)
