"""A checkpoint: its config, and its weights by name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from arch.config import DecoderConfig
from arch.family import Family
from arch.naming import PlainNames, plain_names
from convert.errors import InputError, UsageError
from convert.fileio import user_path
from convert.remarks import Remarks
from convert.sources.formats import assemble
from convert.sources.formats.settings import read_settings
from convert.sources.jsonfile import read_object
from convert.sources.shards import read_ranks, read_tensors
from convert.sources.store import Store
from convert.sources.stored import StoredTensor, WeightFile
from convert.sources.tensor_parallel import join_ranks
from convert.sources.weights import Weight

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Checkpoint:
    store: Store
    config: dict[str, Any]

    def read_weights(
        self, remarks: Remarks, family: Family[DecoderConfig] | None, *, tensor_parallel: bool = False
    ) -> tuple[dict[str, Weight], tuple[WeightFile, ...]]:
        """The text model's weights under their plain names, from headers alone, and the files that hold them."""
        settings = read_settings(self.config, self.store.folder)
        if family and tensor_parallel:
            ranks, files = read_ranks(self.store, remarks)
            names = plain_names({name for rank in ranks for name in rank})
            return join_ranks(
                [assemble(_text_tensors(rank, names, remarks), settings, remarks) for rank in ranks], family
            ), files
        stored, files = read_tensors(self.store, remarks)
        tensors = _text_tensors(stored, plain_names(stored), remarks)
        # A pickle lists a tied pair under both names.
        head, embedding = tensors.get("lm_head.weight"), tensors.get("model.embed_tokens.weight")
        is_tied = family.config.tie_word_embeddings if family else self.config.get("tie_word_embeddings", True)
        if is_tied and head and embedding and replace(head, name=embedding.name) == embedding:
            del tensors["lm_head.weight"]
        return assemble(tensors, settings, remarks), files


def _text_tensors(stored: Mapping[str, StoredTensor], names: PlainNames, remarks: Remarks) -> dict[str, StoredTensor]:
    if others := names.other_modalities:
        remarks.note(f"left out {len(others):,} tensors (vision and other non-text parts), such as {min(others)}")
    return {name: stored[stored_name] for name, stored_name in names.stored.items() if stored_name in stored}


def open_checkpoint(
    source: str | Path, *, revision: str | None = None, remote: bool = False, headers_only: bool = False
) -> Checkpoint:
    """A folder, or a Hub id. With `remote` or `headers_only`, a Hub model's weights are not downloaded."""
    store = _open_store(source, revision, remote=remote, headers_only=headers_only)
    if store.has("adapter_config.json") and not _has_model_weights(store):
        raise InputError(
            f"{source} is a LoRA adapter (adapter_config.json), not a model. "
            "Convert its base model with --lora, or the adapter alone with lora2gguf."
        )
    if not store.has("config.json"):
        raise InputError(f"{source} has no config.json. Give the folder that holds the model's config and weights.")
    return Checkpoint(store, read_object(store.folder / "config.json"))


def _open_store(source: str | Path, revision: str | None, *, remote: bool, headers_only: bool) -> Store:
    path = user_path(source)
    is_hub_id = isinstance(source, str) and bool(_HUB_ID.fullmatch(source))
    if remote or revision:
        if not is_hub_id:
            raise UsageError(f"--remote and --revision need a Hub id such as org/model, which {source} is not.")
    elif path.is_dir():
        return Store(path)
    elif path.exists():
        raise InputError(f"{source} is a file. Give the folder that holds config.json.")
    elif not is_hub_id or path.parent.is_dir():  # a mistyped path is not sent to the Hub
        raise InputError(f"{source}: no such folder. Give a checkpoint's folder, or a Hub id such as org/model.")

    from huggingface_hub.constants import HF_HUB_OFFLINE

    from convert.sources.hub import HubStore
    from convert.sources.remote import RemoteStore

    if remote and HF_HUB_OFFLINE:
        raise UsageError("--remote needs the network, but HF_HUB_OFFLINE is set. Leave out one of them.")
    by_ranges = remote or (headers_only and not HF_HUB_OFFLINE)
    return (RemoteStore if by_ranges else HubStore)(str(source), revision)


def _has_model_weights(store: Store) -> bool:
    return any(re.match(r"(pytorch_)?model[-.]", name) for name in store.names())
