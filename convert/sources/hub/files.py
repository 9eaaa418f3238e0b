"""Single files of a model's repository on the Hub, for the options that take one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants

from convert.containers.gguf_file import paths_by_name
from convert.containers.stored import WeightFile
from convert.errors import InputError, StorageError
from convert.remarks import DOWNLOADING, doing
from convert.sources.hub.download import Listing, download_file, find_cached, list_commit
from convert.sources.hub.http import UnreachableError
from convert.sources.hub.remote import RemoteStore
from convert.specs.values import HubFile

_MOST_NAMED = 5


@doing(DOWNLOADING)
def download(file: HubFile, flag: str) -> Path:
    """The file's path in the Hub's cache, which also serves it when the Hub cannot be reached."""
    cached = find_cached(file.repo_id, file.revision)
    kept = cached.folder / file.path if cached and cached.has(file.path) else None
    if kept and constants.HF_HUB_OFFLINE:
        return kept
    with _named(file, flag):
        try:
            _listing(file, [file.path], patient=not kept)
        except UnreachableError:
            if kept:
                return kept
            raise
        return download_file(file.repo_id, file.path, file.revision)


def open_by_ranges(file: HubFile, flag: str) -> list[WeightFile]:
    """A GGUF file, or all files of its split."""
    names = [each.as_posix() for each in paths_by_name(Path(file.path))]
    with _named(file, flag):
        return RemoteStore(_listing(file, names, patient=True), headers_only=True).open(names)


def _listing(file: HubFile, names: list[str], *, patient: bool) -> Listing:
    if constants.HF_HUB_OFFLINE:
        raise StorageError("it needs the network. Unset HF_HUB_OFFLINE, or give a local file.")
    listing = list_commit(file.repo_id, file.revision, patient=patient)
    if missing := [name for name in names if name not in listing.names]:
        alike = [name for name in listing.names if name.endswith(Path(file.path).suffix)][:_MOST_NAMED]
        advice = f"The repository has {', '.join(alike)}." if alike else "Check the name."
        raise InputError(f"there is no file {missing[0]}. {advice}")
    return Listing(listing.repo_id, listing.commit, names)


@contextmanager
def _named(file: HubFile, flag: str) -> Iterator[None]:
    """Reword errors about a source's repository for an option's file."""
    try:
        yield
    except (InputError, StorageError) as error:
        kind = InputError if isinstance(error, InputError) else StorageError
        message = str(error).replace("is neither a folder nor a", "is no").replace("--revision", "what follows the @")
        raise kind(f"{flag} {file}: {message}") from None
