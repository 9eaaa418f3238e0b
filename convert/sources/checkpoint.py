"""A checkpoint: its config, and its weights by name."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from arch.naming import plain_names
from convert.errors import InputError, UsageError
from convert.remarks import Remarks
from convert.sources.formats import assemble
from convert.sources.formats.settings import read_settings
from convert.sources.jsonfile import read_object
from convert.sources.shards import read_tensors
from convert.sources.store import Store
from convert.sources.stored import WeightFile
from convert.sources.weights import Weight

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Checkpoint:
    store: Store
    config: dict[str, Any]

    def read_weights(self, remarks: Remarks, *, tied: bool) -> tuple[dict[str, Weight], tuple[WeightFile, ...]]:
        """The text model's weights under their plain names, from headers alone, and the files that hold them."""
        settings = read_settings(self.config, self.store.folder)
        stored, files = read_tensors(self.store, remarks)
        names = plain_names(stored)
        if others := names.other_modalities:
            remarks.note(f"left out {len(others):,} tensors (vision and other non-text parts), such as {others[0]}")
        tensors = {name: stored[stored_name] for name, stored_name in names.stored.items()}
        # A pickle lists a tied pair under both names.
        head, embedding = tensors.get("lm_head.weight"), tensors.get("model.embed_tokens.weight")
        if tied and head and embedding and replace(head, name=embedding.name) == embedding:
            del tensors["lm_head.weight"]
        return assemble(tensors, settings, remarks), files


def open_checkpoint(
    source: str | Path, *, revision: str | None = None, remote: bool = False, headers_only: bool = False
) -> Checkpoint:
    """A folder, or a Hub id. With `remote` or `headers_only`, a Hub model's weights are not downloaded."""
    store = _open_store(source, revision, remote=remote, headers_only=headers_only)
    if store.has("adapter_config.json") and not _has_model_weights(store):
        raise InputError(
            f"{source} is a LoRA adapter (adapter_config.json), not a model. "
            "Merge it into its base model, and convert the result."
        )
    if not store.has("config.json"):
        raise InputError(f"{source} has no config.json. Give the folder that holds the model's config and weights.")
    return Checkpoint(store, read_object(store.folder / "config.json"))


def _open_store(source: str | Path, revision: str | None, *, remote: bool, headers_only: bool) -> Store:
    path = Path(source).expanduser()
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
