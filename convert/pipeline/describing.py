"""What `info` tells beyond the dimensions: sizes by type, a GGUF file's contents, and projectors."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from math import prod
from pathlib import Path
from typing import Any

from arch.projectors import ARCHITECTURE, projector_type
from convert.chat.problems import stop_ids, tokens_of
from convert.containers.gguf_file import GgufTensor
from convert.containers.gguf_packing import json_value, pack_entries
from convert.errors import UsageError
from convert.model.model import Model
from convert.plan.splits import lay_out
from convert.plan.types import assign_types
from convert.remarks import Remarks
from convert.sources.checkpoint import Checkpoint
from convert.specs import OutputSpec, Request, SplitSpec
from convert.specs.request import PROJECTOR_OUTTYPES
from tokenizer.stopping import ignored_stop_texts

# How large a model's file would be in each type, for `info`.


def sizes_by_outtype(model: Model, entries: list[bytes], outtypes: Iterable[str]) -> dict[str, int]:
    """`entries` are the file's packed keys."""
    sizes = {}
    for outtype in outtypes:
        tensors, _ = assign_types(model, OutputSpec(outtype), None, Remarks(quiet=True))
        sizes[outtype] = lay_out(Path(), entries, tensors, SplitSpec())[0].size
    return sizes


# What `info` tells only of a GGUF file: its tensors by kind, its stop tokens and its keys.


@dataclass(frozen=True)
class TensorKind:
    """The tensors that have the same name in each layer."""

    name: str  # such as ffn_down_exps.weight
    count: int
    size: int  # in bytes
    types: dict[str, int]  # bytes by type, the largest first


@dataclass(frozen=True)
class StopToken:
    id: int
    text: str


def tensor_kinds(tensors: Iterable[GgufTensor]) -> tuple[TensorKind, ...]:
    """The largest first."""
    groups: dict[str, list[GgufTensor]] = {}
    for tensor in tensors:
        groups.setdefault(re.sub(r"\bblk\.\d+\.", "", tensor.name), []).append(tensor)
    return tuple(sorted((_kind(name, group) for name, group in groups.items()), key=lambda kind: -kind.size))


def stop_tokens(keys: Mapping[str, Any]) -> tuple[StopToken, ...]:
    tokens = tokens_of(keys)
    ignored = ignored_stop_texts(tokens)
    stops = (StopToken(stop, tokens[stop]) for stop in sorted(stop_ids(keys)) if 0 <= stop < len(tokens))
    return tuple(stop for stop in stops if stop.text not in ignored)


def chosen_keys(keys: Mapping[str, Any], patterns: Iterable[str]) -> dict[str, Any]:
    """A pattern is a key, or has wildcards as in a shell."""
    chosen: dict[str, Any] = {}
    for pattern in patterns:
        found = [pattern] if pattern in keys else [key for key in keys if fnmatchcase(key, pattern)]
        if not found:
            close = get_close_matches(pattern, keys, n=1)
            advice = f"Did you mean {close[0]}?" if close else "--key 'general.*' shows several."
            raise UsageError(f"--key {pattern}: the file has no such key. {advice}")
        chosen |= {key: json_value(keys[key]) for key in found}
    return chosen


def _kind(name: str, tensors: list[GgufTensor]) -> TensorKind:
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.type.name] += tensor.size
    return TensorKind(name, len(tensors), sizes.total(), dict(sizes.most_common()))


# What `info` tells of a projector, or of the one that a checkpoint would give.


@dataclass(frozen=True)
class ProjectorInfo:
    type: str | None  # libmtmd's name
    layers: int | None
    hidden_size: int | None
    patch_size: int | None
    text_hidden_size: int | None  # of the model that it fits
    parameters: int
    output_sizes: dict[str, int] = field(default_factory=dict)  # bytes by --outtype, for a checkpoint


def describe_projector(keys: Mapping[str, Any], parameters: int) -> ProjectorInfo:
    def number(key: str) -> int | None:
        value = keys.get(f"{ARCHITECTURE}.vision.{key}")
        return value if isinstance(value, int) else None

    return ProjectorInfo(
        type=projector_type(keys),
        layers=number("block_count"),
        hidden_size=number("embedding_length"),
        patch_size=number("patch_size"),
        text_hidden_size=number("projection_dim"),
        parameters=parameters,
    )


def is_written_by_us(projector: ProjectorInfo) -> bool:
    from arch.towers import tower_of_projector

    return tower_of_projector(projector.type) is not None


def projector_of(checkpoint: Checkpoint) -> ProjectorInfo:
    """Raise InputError if the tower cannot be converted."""
    from convert.model.projector import load_projector

    model = load_projector(checkpoint, Request(), Remarks(quiet=True)).model
    sizes = sizes_by_outtype(model, pack_entries(model.typed_keys), PROJECTOR_OUTTYPES)
    parameters = sum(prod(output.repacker.shape) for output in model.outputs)
    return replace(describe_projector(model.keys, parameters), output_sizes=sizes)
