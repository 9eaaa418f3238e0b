"""Which store a source names: a folder, or a model on the Hub."""

from pathlib import Path

from convert.errors import InputError, StorageError, UsageError
from convert.fileio import user_path
from convert.remarks import logger
from convert.sources.hub.url import HUB_ID, is_url, parse_url
from convert.sources.store import Store


def open_store(source: str | Path, revision: str | None, *, remote: bool, headers_only: bool) -> Store:
    path = user_path(source)
    if not remote and not revision:
        if path.is_dir():
            return Store(path)
        if path.exists():
            raise InputError(f"{source} is a file. Give the folder that holds config.json.")
    is_hub_id = isinstance(source, str) and bool(HUB_ID.fullmatch(source))
    if isinstance(source, str) and is_url(source):
        source, revision = parse_url(source, revision)
    elif remote or revision:
        if not is_hub_id:
            raise UsageError(f"--remote and --revision need a Hub id such as org/model, which {source} is not.")
    elif not is_hub_id or path.parent.is_dir():  # a mistyped path is not sent to the Hub
        raise InputError(f"{source}: no such folder. Give a checkpoint's folder, or a Hub id such as org/model.")
    return _open_on_hub(str(source), revision or None, remote=remote, headers_only=headers_only)


def _open_on_hub(repo_id: str, revision: str | None, *, remote: bool, headers_only: bool) -> Store:
    from huggingface_hub.constants import HF_HUB_OFFLINE

    from convert.sources.hub.cache import find_cached
    from convert.sources.hub.download import HubStore, list_commit
    from convert.sources.hub.remote import RemoteStore
    from convert.sources.hub.retries import UnreachableError

    if remote and HF_HUB_OFFLINE:
        raise UsageError("--remote needs the network, but HF_HUB_OFFLINE is set. Leave out one of them.")
    # A run that changed from ranges to the cache could not resume.
    cached = None if remote else find_cached(repo_id, revision)
    if not HF_HUB_OFFLINE:
        try:
            listing = list_commit(repo_id, revision, patient=not (cached and cached.is_whole()))
        except UnreachableError as error:
            if not cached:
                raise
            logger.info(
                "the Hub cannot be reached: %s; using the files that are cached of %s, from commit %s",
                *(error.reason, repo_id, cached.revision),
            )
        else:
            if remote or headers_only:
                return RemoteStore(listing, headers_only=headers_only)
            return HubStore(listing, revision)
    if not cached:
        raise StorageError(f"{repo_id} is neither a folder nor in the cache. Unset HF_HUB_OFFLINE to download it.")
    cached.require_config()
    return cached
