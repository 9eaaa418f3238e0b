"""Which store a source names: a folder, or a model on the Hub by its id or by a URL copied from a browser."""

import re
from pathlib import Path
from urllib.parse import unquote

from convert.errors import InputError, StorageError, UsageError
from convert.fileio import user_path
from convert.remarks import logger
from convert.sources.store import Store

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

_SCHEME = re.compile(r"https?://", re.IGNORECASE)
_HUB_HOST = re.compile(r"(https?://)?(www\.)?(huggingface\.co|hf\.co)/", re.IGNORECASE)
_PAGE = re.compile(r"(?P<kind>tree|commits?|blob|resolve|raw)/(?P<revision>refs/pr/\d+|[^/]+)/?(?P<path>.*)")
_NOT_MODELS = {"datasets": "a dataset", "spaces": "a Space", "collections": "a collection", "papers": "a paper"}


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

    from convert.sources.hub.download import HubStore, find_cached, list_commit
    from convert.sources.hub.http import UnreachableError
    from convert.sources.hub.remote import RemoteStore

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
                error.reason,
                repo_id,
                cached.revision,
            )
        else:
            if remote or headers_only:
                return RemoteStore(listing, headers_only=headers_only)
            return HubStore(listing, revision)
    if not cached:
        raise StorageError(f"{repo_id} is neither a folder nor in the cache. Unset HF_HUB_OFFLINE to download it.")
    cached.require_config()
    return cached


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text) or _HUB_HOST.match(text))


def parse_url(url: str, revision: str | None) -> tuple[str, str | None]:
    """The Hub id, and the revision that the URL or the caller names."""
    parts = _path_on_hub(url).split("/")
    repo_id = "/".join(parts[:2])
    if parts[0] in _NOT_MODELS:
        raise InputError(f"{url} is {_NOT_MODELS[parts[0]]}, not a model. Give a model's URL, or its id.")
    if not HUB_ID.fullmatch(repo_id):
        raise InputError(f"{url} names no model. Give a URL such as https://huggingface.co/org/model.")
    page = _PAGE.fullmatch("/".join(parts[2:]))
    if not page:
        return repo_id.removesuffix(".git"), revision
    names_a_folder = page["kind"] == "tree"
    if "/" in page["path"] or (names_a_folder and page["path"]):
        raise InputError(
            f"{url} is within a subfolder, and only a model at the top of a repository is read. "
            f"Give {repo_id} for that one, or download the subfolder and give its path."
        )
    named = unquote(page["revision"])
    if revision not in (None, "", named):
        raise UsageError(f"{url} names the revision {named}, but --revision is {revision}. Leave out one of them.")
    return repo_id, named


def _path_on_hub(url: str) -> str:
    from huggingface_hub.constants import ENDPOINT

    address = re.split(r"[?#]", url.strip())[0]
    own_host = re.match(rf"https?://{re.escape(_SCHEME.sub('', ENDPOINT).rstrip('/'))}/", address, re.IGNORECASE)
    host = own_host or _HUB_HOST.match(address)
    if not host:
        raise InputError(f"{url} is not a model on the Hub. For a mirror, set HF_ENDPOINT to the mirror's address.")
    return address[host.end() :].strip("/")
