"""What `info` tells only of a GGUF file: its tensors by kind, its stop tokens and its keys."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from convert.chat.problems import stop_ids, tokens_of
from convert.containers.gguf_file import GgufTensor
from convert.containers.gguf_values import json_value
from convert.errors import UsageError
from tokenizer.stopping import ignored_stop_texts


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
