"""A checkpoint: its config, and its weights by name."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arch.naming import plain_names
from convert.errors import InputError
from convert.remarks import Remarks
from convert.sources.jsonfile import read_object
from convert.sources.shards import read_tensors
from convert.sources.store import Store
from convert.sources.weights import PlainWeight, Weight

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Checkpoint:
    store: Store
    config: dict[str, Any]

    def read_weights(self, remarks: Remarks) -> dict[str, Weight]:
        """The text model's weights under their plain names, from headers alone."""
        tensors = read_tensors(self.store, remarks)
        names = plain_names(tensors)
        if others := names.other_modalities:
            remarks.note(f"left out {len(others):,} tensors (vision and other non-text parts), such as {others[0]}")
        return {name: PlainWeight(tensors[stored]) for name, stored in names.stored.items()}


def open_checkpoint(source: str | Path) -> Checkpoint:
    store = _open_store(source)
    if store.has("adapter_config.json") and not _has_model_weights(store):
        raise InputError(
            f"{source} is a LoRA adapter (adapter_config.json), not a model. "
            "Merge it into its base model, and convert the result."
        )
    if not store.has("config.json"):
        raise InputError(f"{source} has no config.json. Give the folder that holds the model's config and weights.")
    return Checkpoint(store, read_object(store.folder / "config.json"))


def _open_store(source: str | Path) -> Store:
    path = Path(source).expanduser()
    if path.is_dir():
        return Store(path)
    if path.exists():
        raise InputError(f"{source} is a file. Give the folder that holds config.json.")
    # A missing name in an existing folder is a mistyped path, and is not sent to the Hub.
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source) or path.parent.is_dir():
        raise InputError(f"{source}: no such folder. Give a checkpoint's folder, or a Hub id such as org/model.")
    from convert.sources.hub import HubStore

    return HubStore(source)


def _has_model_weights(store: Store) -> bool:
    return any(re.match(r"(pytorch_)?model[-.]", name) for name in store.names())
