"""The tensors in a checkpoint's shards, which must agree with their index and with each other."""

import re
from collections.abc import Iterator, Sequence

from arch.naming import EXTRA_HEAD
from convert.containers.pytorch_file import read_pytorch
from convert.containers.safetensors_file import read_safetensors
from convert.containers.stored import StoredTensor, WeightFile
from convert.errors import InputError
from convert.remarks import Remarks
from convert.sources.shard_choice import MAX_TENSORS, open_ranks, open_shards
from convert.sources.store import Store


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
