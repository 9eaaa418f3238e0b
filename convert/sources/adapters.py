"""LoRA in a source: an adapter's files and the base model that it names, or layers left inside a saved model."""

import re
from collections import defaultdict

from convert.containers.jsonfile import read_object
from convert.containers.pytorch_file import read_pytorch
from convert.containers.safetensors_file import read_safetensors
from convert.containers.stored import StoredTensor, WeightFile
from convert.errors import InputError
from convert.fileio import user_path
from convert.remarks import Remarks
from convert.sources.locate import HUB_ID, open_store
from convert.sources.store import Store
from convert.sources.weights import PlainWeight, is_all_zeros

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_LORA_TENSOR = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector|a|b)(\..*)?")


def holds_an_adapter(store: Store) -> bool:
    return store.has(ADAPTER_CONFIG) and any(map(store.has, ADAPTER_WEIGHTS))


def open_adapter_file(store: Store) -> WeightFile:
    return store.open_whole(next(filter(store.has, ADAPTER_WEIGHTS), ADAPTER_WEIGHTS[0]))


def read_adapter_tensors(file: WeightFile, remarks: Remarks) -> list[StoredTensor]:
    return read_pytorch(file, remarks) if file.name.endswith(".bin") else read_safetensors(file)


def open_base(adapter: Store, *, remote: bool, headers_only: bool) -> Store:
    """The model that the adapter names, at the revision that it names."""
    config = read_object(adapter.folder / ADAPTER_CONFIG)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not holds_an_adapter(adapter):
        raise InputError(f"{ADAPTER_WEIGHTS[0]} is missing. Download it.")
    if not base or not isinstance(base, str) or not base.isprintable():
        raise InputError("base_model_name_or_path names no model.")
    if not adapter.is_local and not HUB_ID.fullmatch(base):  # a repository must not choose which local files are read
        raise InputError(f"{base:.200} is no Hub id.")
    if not isinstance(revision, str) or user_path(base).is_dir() or not HUB_ID.fullmatch(base):
        revision = None
    return open_store(base, revision, remote=remote, headers_only=headers_only)


def without_lora_layers(tensors: dict[str, StoredTensor], remarks: Remarks) -> dict[str, StoredTensor]:
    """Factors whose product is zero are left out. Others are refused: only the adapter's config has their scale."""
    matches = [match for name in tensors if ".lora_" in name and (match := _LORA_TENSOR.fullmatch(name))]
    if not matches:
        return tensors
    example = tensors[matches[0].string].name
    if len(matches) == len(tensors):
        raise InputError(
            f"the weights are only a LoRA adapter's factors, such as {example}. Save the adapter with PEFT's "
            "save_pretrained, and convert its base model with --lora."
        )
    # By module and adapter: a layer may hold several.
    layers: dict[tuple[str, str | None], list[StoredTensor]] = defaultdict(list)
    for match in matches:
        layers[match[1], match[3]].append(tensors[match.string])
    for factors in layers.values():
        if not _changes_nothing(factors):
            raise InputError(
                f"the checkpoint holds an unmerged LoRA adapter: {len(matches):,} tensors, such as {factors[0].name}. "
                "Call merge_and_unload() before saving; or save the adapter alone, and convert its base model with "
                "--lora. If it is merged already, remove these tensors."
            )
    remarks.note(f"left out {len(matches):,} tensors (LoRA layers whose product is zero), such as {example}")
    dropped = {match.string for match in matches}
    return {name: tensor for name, tensor in tensors.items() if name not in dropped}


def _changes_nothing(factors: list[StoredTensor]) -> bool:
    if any(".lora_magnitude_vector" in factor.name for factor in factors):  # DoRA rescales rows whatever its factors
        return False
    return any(is_all_zeros(PlainWeight(factor)) for factor in factors)
