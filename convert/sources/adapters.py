"""An adapter that a source holds: its files, and the base model that it names."""

from convert.containers.jsonfile import read_object
from convert.containers.pytorch_file import read_pytorch
from convert.containers.safetensors_file import read_safetensors
from convert.containers.stored import StoredTensor, WeightFile
from convert.errors import InputError
from convert.fileio import user_path
from convert.remarks import Remarks
from convert.sources.hub.url import HUB_ID
from convert.sources.locate import open_store
from convert.sources.store import Store

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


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
