"""Which of a checkpoint's files hold its weights."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PureWindowsPath

from convert.containers.jsonfile import read_object
from convert.containers.stored import WeightFile
from convert.errors import InputError
from convert.remarks import Remarks
from convert.sources.store import Store

MAX_TENSORS = 1_000_000
MAX_INDEX_BYTES = 200_000_000
NAMED_WEIGHTS = "transformers_weights"  # a key of config.json

_CONSOLIDATED = "consolidated.safetensors"
_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d{1,6})-of-(?P<total>\d{1,6})(?P<suffix>\.\w+)")
# What training tools and file managers leave beside the weights.
_NOT_WEIGHTS = re.compile(r"\.|adapters?[_.]|value_head\.|optimizer|scheduler|scaler|rng_state|training_args")


@dataclass(frozen=True)
class _Format:
    single: str  # the usual name of a file that holds all weights
    suffixes: tuple[str, ...]


_OF_TRANSFORMERS = (_Format("model.safetensors", (".safetensors",)), _Format("pytorch_model.bin", (".bin",)))
_FORMATS = (*_OF_TRANSFORMERS, _Format("model.pt", (".pt", ".pth")))
_Choice = tuple[list[str], str | None, dict[str, str]]  # the shards and, if an index lists them, its name and contents


@dataclass(frozen=True)
class Shards:
    names: list[str]
    files: tuple[WeightFile, ...]
    index_name: str | None
    index: dict[str, str]


def open_shards(store: Store, remarks: Remarks, *, mistral_format: bool = False) -> Shards:
    if not mistral_format and (named := named_weights(store)):
        names, index_name, index = _follow(store, named)
    else:
        names, index_name, index = _choose(store, _candidates(store, mistral_format), remarks)
    return Shards(names, tuple(store.open(names)), index_name, index)


def named_weights(store: Store) -> str | None:
    """The file or index that the config tells transformers to load, whatever else is there."""
    named = read_object(store.folder / "config.json").get(NAMED_WEIGHTS) if store.has("config.json") else None
    if named is None:
        return None
    if not isinstance(named, str) or not named.endswith((".safetensors", ".safetensors.index.json")):
        raise InputError(f"config.json: transformers_weights is {named!r:.200}, not a safetensors file. Correct it.")
    return _inside(named, "config.json")


def _follow(store: Store, named: str) -> _Choice:
    if not store.has(named):
        raise InputError(f"config.json: transformers_weights names {named}, which is missing. Download it.")
    if not named.endswith(".index.json"):
        return [named], None, {}
    index = _read_index(store, named)
    shards = sorted(set(index.values()))
    if missing := [shard for shard in shards if not store.has(shard)]:
        raise InputError(f"{named} lists shards that are missing: {_some(missing)}. Download them.")
    return shards, named, index


def open_ranks(store: Store, *, mistral_format: bool = False) -> tuple[WeightFile, ...]:
    """Open one shard for each rank, in order. An index cannot describe repeated names, so none is used."""
    present = _candidates(store, mistral_format)
    for format_ in _FORMATS:
        if names := [name for name in present if name.endswith(format_.suffixes)]:
            return tuple(store.open(sorted(_complete_series(names) or names, key=_natural_order)))
    raise _no_weights(store)


def _natural_order(name: str) -> list[int | str]:
    """Numbers count by value, so that rank2 comes before rank10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _candidates(store: Store, mistral_format: bool) -> list[str]:
    """The names to choose among. Mistral publishes its own files beside those for transformers, which come first."""
    present = [name for name in store.names() if not _NOT_WEIGHTS.match(name)]
    suffixes = tuple(suffix for each in _FORMATS for suffix in each.suffixes)
    consolidated = [name for name in present if name.startswith("consolidated")]
    others = [name for name in present if not name.startswith("consolidated")]
    has_consolidated = any(name.endswith(suffixes) for name in consolidated)
    has_others = any(name.startswith(("model", "pytorch_model")) and name.endswith(suffixes) for name in others)
    if mistral_format and not has_consolidated:
        raise InputError(
            f"{store.folder} has no consolidated*.safetensors. Download it, or leave out --mistral-format."
        )
    return consolidated if mistral_format or (has_consolidated and not has_others) else others


def _choose(store: Store, present: list[str], remarks: Remarks) -> _Choice:
    for format_ in sorted(_FORMATS, key=lambda each: _precedence(present, each)):
        files = [name for name in present if name.endswith(format_.suffixes)]
        index_name = _index_name(present, format_)
        if index_name and format_.single in files and not _lists_with_others(store, index_name, format_.single):
            remarks.note(f"as in transformers, {format_.single} is read and {index_name} is ignored")
            return [format_.single], None, {}
        index = _read_index(store, index_name) if index_name else {}
        shards = sorted(set(index.values()))
        missing = [shard for shard in shards if not store.has(shard)]
        has_own_split = any(name == _CONSOLIDATED or _NUMBERED.fullmatch(name) for name in files)
        if index_name and missing == shards and has_own_split:
            remarks.note(f"{index_name} is stale: none of its shards is there, so it is ignored")
        elif index_name and missing == shards and not files and _has_other_format(present, format_):
            continue
        elif missing:
            unlisted = [name for name in files if name not in shards and _NUMBERED.fullmatch(name)]
            stale = f" If {unlisted[0]} is the right one, remove the stale index and its shards." if unlisted else ""
            raise InputError(f"{index_name} lists shards that are missing: {_some(missing)}. Download them.{stale}")
        elif index_name:
            return shards, index_name, index
        if files:
            return _unindexed(files, format_, remarks), None, {}
    raise _no_weights(store)


def _no_weights(store: Store) -> InputError:
    if store.has("zero_to_fp32.py") or any(name.startswith("global_step") for name in store.names()):
        return InputError(f"{store.folder} holds only DeepSpeed's pieces. Gather them with its zero_to_fp32.py.")
    if any(name.endswith(".distcp") or name.startswith("pytorch_model_fsdp") for name in store.names()):
        return InputError(f"{store.folder} holds only FSDP's pieces. Gather them with `accelerate merge-weights`.")
    return InputError(
        f"{store.folder} holds no weights (*.safetensors, pytorch_model*.bin, *.pt or *.pth). "
        "Download them, or use --vocab-only."
    )


def _precedence(present: list[str], format_: _Format) -> int:
    """First what transformers loads, then other usual names. A stray file must not hide a whole checkpoint."""
    files = [name for name in present if name.endswith(format_.suffixes)]
    if format_ in _OF_TRANSFORMERS and files and {format_.single, f"{format_.single}.index.json"} & set(present):
        return 0
    return 1 if format_.single in files or any(map(_NUMBERED.fullmatch, files)) or _index_name(present, format_) else 2


def _lists_with_others(store: Store, index_name: str, shard: str) -> bool:
    """Whether the file is one of several shards, as where a draft layer was added in a file of its own."""
    with suppress(InputError):  # transformers would not look at this index
        shards = set(_read_index(store, index_name).values())
        return shard in shards and any(map(store.has, shards - {shard}))
    return False


def _has_other_format(present: list[str], format_: _Format) -> bool:
    return any(name.endswith(other.suffixes) for other in _FORMATS[_FORMATS.index(format_) + 1 :] for name in present)


def _index_name(present: list[str], format_: _Format) -> str | None:
    usual = f"{format_.single}.index.json"
    if usual in present:
        return usual
    others = [name for name in present if name.endswith(tuple(f"{each}.index.json" for each in format_.suffixes))]
    return others[0] if len(others) == 1 and format_.single not in present else None


def _read_index(store: Store, name: str) -> dict[str, str]:
    index = read_object(store.folder / name, MAX_INDEX_BYTES, MAX_TENSORS).get("weight_map")
    if not index or not isinstance(index, dict) or not all(isinstance(shard, str) for shard in index.values()):
        raise InputError(f"{name} has no weight_map from tensors to files. Download it again, or delete it.")
    relative = {shard: _inside(shard, name) for shard in set(index.values())}
    return {tensor: relative[shard] for tensor, shard in index.items()}


def _inside(shard: str, listed_in: str) -> str:
    path = PureWindowsPath(shard)  # which knows both kinds of separator
    if path.anchor or ".." in path.parts or not path.parts:
        raise InputError(f"{listed_in} lists {shard!r:.200}, which is outside the checkpoint. Correct that file.")
    if not shard.isprintable() or max(len(part.encode()) for part in path.parts) > 255 or len(shard) > 1024:
        raise InputError(f"{listed_in} lists {shard!r:.200}, which is not a file name. Correct that file.")
    return path.as_posix()


def _unindexed(files: list[str], format_: _Format, remarks: Remarks) -> list[str]:
    singles = [name for name in (format_.single, _CONSOLIDATED) if name in files]
    chosen = singles or _complete_series(files) or files
    if unused := [name for name in files if name not in chosen]:
        remarks.note(f"there is no index; reading {_some(chosen)} and not {_some(unused)}")
    return chosen


def _complete_series(files: list[str]) -> list[str]:
    """The files named `x-00001-of-00003.y`, if there are any. They must be one whole series."""
    series: dict[tuple[str, int], dict[int, re.Match[str]]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, files)):
        series.setdefault((match["stem"], int(match["total"])), {})[int(match["number"])] = match
    if not series:
        return []
    firsts = [next(iter(members.values())) for members in series.values()]
    if len(series) > 1:
        examples = _some(match.string for match in firsts)
        raise InputError(f"there are several series of shards and no index: {examples}. Remove the stale ones.")
    stem, total = next(iter(series))
    members, first = series[stem, total], firsts[0]
    numbers = range(total) if 0 in members else range(1, total + 1)
    missing = [
        f"{stem}-{number:0{len(first['number'])}}-of-{first['total']}{first['suffix']}"
        for number in numbers
        if number not in members
    ]
    if missing:
        raise InputError(f"shards are missing: {_some(missing)}. Download them.")
    return [match.string for match in members.values()]


def _some(names: Iterable[str], limit: int = 10) -> str:
    listed = list(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")
