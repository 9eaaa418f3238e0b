"""Which store a source names: a folder, or a model on the Hub."""

import re
from pathlib import Path

from convert.errors import InputError, UsageError
from convert.fileio import user_path
from convert.sources.store import Store

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def open_store(source: str | Path, revision: str | None, *, remote: bool, headers_only: bool) -> Store:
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
