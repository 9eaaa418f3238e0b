"""A checkpoint's shards: which files hold its weights, and their tensors, which must agree with the index.

After tensor-parallel training each shard is a rank, which holds a slice of every tensor. Those are joined here.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PureWindowsPath

import numpy as np

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.matching.binding import expected_shapes
from arch.matching.expert_names import parse_expert_name
from arch.matching.naming import EXTRA_HEAD
from arch.repack import Concat, Shape, Source
from convert.arrays import Array, Scratch
from convert.containers.jsonfile import read_object
from convert.containers.pytorch_file import read_pytorch
from convert.containers.safetensors_file import read_safetensors
from convert.containers.stored import StoredTensor, WeightFile
from convert.errors import InputError
from convert.remarks import Remarks, first_few
from convert.sources.store import Store
from convert.sources.weights import Weight, WrappedWeight, repacked

MAX_TENSORS = 1_000_000
MAX_INDEX_BYTES = 200_000_000
NAMED_WEIGHTS = "transformers_weights"  # a key of config.json

_CONSOLIDATED = "consolidated.safetensors"
_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d{1,6})-of-(?P<total>\d{1,6})(?P<suffix>\.\w+)")
# What training tools and file managers leave beside the weights.
_NOT_WEIGHTS = re.compile(r"\.|adapters?[_.]|value_head\.|optimizer|scheduler|scaler|rng_state|training_args")

_Choice = tuple[list[str], str | None, dict[str, str]]  # the shards and, if an index lists them, its name and contents

_SPLIT_BY_INPUT = {"o_proj", "down_proj", "w2", "output_linear"}


@dataclass(frozen=True)
class _Format:
    single: str  # the usual name of a file that holds all weights
    suffixes: tuple[str, ...]


_OF_TRANSFORMERS = (_Format("model.safetensors", (".safetensors",)), _Format("pytorch_model.bin", (".bin",)))
_FORMATS = (*_OF_TRANSFORMERS, _Format("model.pt", (".pt", ".pth")))


@dataclass(frozen=True)
class Shards:
    names: list[str]
    files: tuple[WeightFile, ...]
    index_name: str | None
    index: dict[str, str]


def read_tensors(
    store: Store, remarks: Remarks, *, mistral_format: bool = False
) -> tuple[dict[str, StoredTensor], tuple[WeightFile, ...]]:
    """Every tensor of the checkpoint, from headers alone, and the shards."""
    shards = open_shards(store, remarks, mistral_format=mistral_format)
    tensors: dict[str, StoredTensor] = {}
    shard_of: dict[str, str] = {}
    for name, contents in zip(shards.names, _read_headers(shards.files, remarks), strict=True):
        for tensor in contents:
            if tensor.name in tensors:
                raise InputError(
                    f"{tensor.name} is in two shards, {shard_of[tensor.name]} and {name}. Remove the file that does "
                    "not belong to this checkpoint; if each holds a slice, use --tensor-parallel."
                )
            tensors[tensor.name], shard_of[tensor.name] = tensor, name
        if len(tensors) > MAX_TENSORS:
            raise InputError(f"{name} takes the checkpoint past the limit of {MAX_TENSORS:,} tensors.")
    if shards.index_name and shards.index != shard_of:
        # TRL adds its value head to a shard, and not to the index.
        shard_of = {
            name: shard for name, shard in shard_of.items() if name in shards.index or not re.match(EXTRA_HEAD, name)
        }
        if shards.index.keys() != shard_of.keys():
            raise _disagreement(shards.index_name, shards.index, shard_of)
        if shards.index != shard_of:
            remarks.note(f"{shards.index_name} is stale: the shards hold the tensors that it lists, in another split")
    return tensors, shards.files


def read_ranks(
    store: Store, remarks: Remarks, *, mistral_format: bool = False
) -> tuple[list[dict[str, StoredTensor]], tuple[WeightFile, ...]]:
    """Return the tensors of each rank of a tensor-parallel checkpoint, and the ranks' files."""
    files = _open_ranks(store, mistral_format=mistral_format)
    ranks = _read_headers(files, remarks)
    return [{tensor.name: tensor for tensor in rank} for rank in ranks], files


def _read_headers(files: Sequence[WeightFile], remarks: Remarks) -> Iterator[list[StoredTensor]]:
    for file in files:
        yield read_pytorch(file, remarks) if file.name.endswith((".bin", ".pt", ".pth")) else read_safetensors(file)


def _disagreement(index_name: str, index: dict[str, str], shard_of: dict[str, str]) -> InputError:
    differing = sorted(index.keys() ^ shard_of.keys())
    lines = [
        f"  {name}: listed in {index.get(name, 'no shard')}, found in {shard_of.get(name, 'no shard')}"
        for name in differing[:3]
    ]
    return InputError(
        "\n".join([f"{index_name} disagrees with the shards about {len(differing)} tensors:", *lines])
        + "\nIf the shards are right, the index is stale: remove it. Otherwise take both from one revision."
    )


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
        raise InputError(f"{named} lists shards that are missing: {first_few(missing)}. Download them.")
    return shards, named, index


def _open_ranks(store: Store, *, mistral_format: bool = False) -> tuple[WeightFile, ...]:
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
            raise InputError(f"{index_name} lists shards that are missing: {first_few(missing)}. Download them.{stale}")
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
    if not index or not isinstance(index, dict) or set(map(type, index.values())) != {str}:
        raise InputError(f"{name} has no weight_map from tensors to files. Download it again, or delete it.")
    relative = {shard: _inside(shard, name) for shard in set(index.values())}
    if all(shard == path for shard, path in relative.items()):
        return index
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
        remarks.note(f"there is no index; reading {first_few(chosen)} and not {first_few(unused)}")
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
        examples = first_few(match.string for match in firsts)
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
        raise InputError(f"shards are missing: {first_few(missing)}. Download them.")
    return [match.string for match in members.values()]


@dataclass(frozen=True, slots=True)
class ReplicatedWeight(WrappedWeight):
    """The copies are compared as they are read."""

    copies: tuple[Weight, ...]

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        rows = self.base.rows(start, stop, scratch)
        spare = Scratch()
        for copy in self.copies:
            spare.release()
            if not np.array_equal(rows.view(np.uint8), copy.rows(start, stop, spare).view(np.uint8)):
                raise InputError(
                    f"{self.stored.name} differs between {self.stored.file.name} and {copy.stored.file.name}, though "
                    "by the config it is replicated. Use the shards and the config of one training step."
                )
        return rows


def join_ranks(ranks: Sequence[Mapping[str, Weight]], family: Family[DecoderConfig]) -> dict[str, Weight]:
    """The config tells a replicated tensor, which has its whole shape in each shard, from a sliced one."""
    slices: dict[str, list[Weight]] = {}
    for rank in ranks:
        for name, weight in rank.items():
            slices.setdefault(name, []).append(weight)
    expected = expected_shapes(family, {name: parts[0].shape for name, parts in slices.items()})
    return {name: _join(name, parts, expected.get(name)) for name, parts in slices.items()}


def _join(name: str, parts: list[Weight], expected: Shape | None) -> Weight:
    first, *others = parts
    if not others:
        return first
    shapes = [part.shape for part in parts]
    if set(shapes) == {expected} or (len(set(shapes)) == 1 and expected is None):
        return ReplicatedWeight(first.stored, first, tuple(others))
    expert = parse_expert_name(name)
    if expert and expert.projection == "gate_up":
        raise InputError(f"{name} is fused and sliced, so the order of its rows is unknown. Save the experts unfused.")
    is_split_by_input = not _SPLIT_BY_INPUT.isdisjoint(name.split("."))
    axis = max(0, len(first.shape) - (1 if is_split_by_input else 2))
    other_axes = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
    if not all(shapes) or len(other_axes) > 1:
        listed = ", ".join(str(list(shape)) for shape in shapes)
        raise InputError(f"the slices of {name} cannot be joined: {listed}. Use the shards of one training step.")
    for part in others:
        part.check()
    inputs = {str(rank): part for rank, part in enumerate(parts)}
    return repacked(Concat(tuple(Source(rank, part.shape) for rank, part in inputs.items()), axis), inputs)
