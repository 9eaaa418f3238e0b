"""The tensors in a checkpoint's shards, which must agree with their index and with each other.

After tensor-parallel training each shard is a rank, which holds a slice of every tensor. Those are joined here.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.matching.binding import expected_shapes
from arch.matching.expert_names import parse_expert_name
from arch.matching.naming import EXTRA_HEAD
from arch.repack import Concat, Shape, Source
from convert.arrays import Array, Scratch
from convert.containers.pytorch_file import read_pytorch
from convert.containers.safetensors_file import read_safetensors
from convert.containers.stored import StoredTensor, WeightFile
from convert.errors import InputError
from convert.remarks import Remarks
from convert.sources.derived import WrappedWeight, repacked
from convert.sources.shard_choice import MAX_TENSORS, open_ranks, open_shards
from convert.sources.store import Store
from convert.sources.weights import Weight

_SPLIT_BY_INPUT = {"o_proj", "down_proj", "w2", "output_linear"}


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
    files = open_ranks(store, mistral_format=mistral_format)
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
