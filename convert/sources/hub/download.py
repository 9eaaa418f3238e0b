"""Checkpoints on the Hugging Face Hub, which huggingface_hub lists and downloads."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath

from huggingface_hub import HfApi, constants, errors, hf_hub_download

from convert.containers.stored import WeightFile
from convert.errors import ConvertError, InputError, StorageError
from convert.sources.hub import http
from convert.sources.hub.retries import RefusedError, retrying
from convert.sources.hub.waiting import Stop, Watch
from convert.sources.pooling import MODULE_FILES
from convert.sources.store import LICENCE_FILES, WEIGHT_SUFFIXES, Store
from tokenizer import TOKENIZER_FILES

SMALL_FILES = [
    "*config.json",
    "params.json",
    "*.index.json",
    "README.md",
    *LICENCE_FILES,
    *MODULE_FILES,
    *TOKENIZER_FILES,
]
_LISTING_RETRIES = 5  # fewer than later, since no work is at stake yet


@dataclass(frozen=True)
class Listing:
    """The files of one commit."""

    repo_id: str
    commit: str
    names: Sequence[str]

    def small_files(self) -> list[str]:
        return list(filter(_is_small_file, self.names))


class ListedStore(Store):
    """One commit of a repository, of which `folder` may hold only some files."""

    is_local = False

    def __init__(self, listing: Listing, folder: Path) -> None:
        super().__init__(folder)
        self.listing = listing

    @property
    def model_id(self) -> str:
        return self.listing.repo_id

    @property
    def revision(self) -> str:
        return self.listing.commit

    @property
    def output_folder(self) -> Path:
        return Path()

    def names(self) -> list[str]:
        return [name for name in self.listing.names if "/" not in name]

    def has(self, name: str) -> bool:
        return name in self.listing.names


class HubStore(ListedStore):
    """Weights are downloaded to the Hub's cache when they are opened."""

    def __init__(self, listing: Listing, revision: str | None) -> None:
        small_files = listing.small_files()
        if not small_files:
            raise InputError(f"{listing.repo_id} has no config.json. Give the repository that holds the checkpoint.")
        # Asked for by its name, the revision is recorded in the cache, which can then serve without the network.
        path = _download(listing.repo_id, small_files[0], revision)
        snapshots = path.parents[small_files[0].count("/") + 1]
        super().__init__(listing, snapshots / listing.commit)
        self._fetch(small_files)

    def fetch_side_files(self) -> None:
        self._fetch([name for name in self.names() if not name.endswith(WEIGHT_SUFFIXES) and _is_plain_name(name)])

    def open(self, names: Sequence[str]) -> list[WeightFile]:
        self._fetch(names)
        return super().open(names)

    def _fetch(self, names: Sequence[str]) -> None:
        # On this thread: the library gives up a download cleanly at Ctrl-C, but its own pool would finish them all.
        for name in names:
            _download(self.model_id, name, self.revision)


def list_commit(repo_id: str, revision: str | None, *, patient: bool) -> Listing:
    """The commit that a revision stands for now. Unless `patient`, there is one short try."""
    stop, seconds = Stop(), http.TIMEOUT_SECONDS[1] if patient else min(http.TIMEOUT_SECONDS)
    ask = partial(HfApi().model_info, repo_id, revision=revision or "main", timeout=seconds)
    pauses = http.BACKOFF_SECONDS[:_LISTING_RETRIES] if patient else ()
    with hub_errors(repo_id):
        info = retrying(f"{constants.ENDPOINT}/{repo_id}", lambda: Watch(seconds).run(ask, stop), pauses, stop)
        if not re.fullmatch(r"[0-9a-f]{40,64}", info.sha or "") or info.siblings is None:
            raise StorageError(f"{constants.ENDPOINT} did not name a commit of {repo_id}. Check HF_ENDPOINT.")
        return Listing(repo_id, str(info.sha), sorted(str(sibling.rfilename) for sibling in info.siblings))


def _download(repo_id: str, name: str, revision: str | None) -> Path:
    attempt = partial(hf_hub_download, repo_id, name, revision=revision)
    with hub_errors(repo_id):
        return Path(str(retrying(f"{name} of {repo_id}", attempt, http.BACKOFF_SECONDS, Stop())))


@contextmanager
def hub_errors(repo_id: str) -> Iterator[None]:
    try:
        yield
    except ConvertError:
        raise
    except Exception as error:  # the library passes on those of its clients, which change with its version
        # A 403 without a code comes from the storage or a firewall, and says nothing about the name.
        if isinstance(error, RefusedError) and (error.status in (401, 404) or (error.status == 403 and error.hub_code)):
            raise _refusal(repo_id, error.hub_code) from None
        if isinstance(error, errors.HFValidationError):
            raise _refusal(repo_id, "") from error
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise StorageError(
            f"{repo_id} is not a folder, and fetching it from {constants.ENDPOINT} failed: {reason}. "
            "Check the connection and the disk, and run the command again."
        ) from error


def _refusal(repo_id: str, hub_code: str) -> InputError:
    if hub_code == "GatedRepo":
        return InputError(f"{repo_id} is gated. Accept its terms on the Hub, and set HF_TOKEN.")
    if hub_code == "RevisionNotFound":
        return InputError(f"{repo_id} has no such revision. Check --revision.")
    return InputError(
        f"{repo_id} is neither a folder nor a Hub model that you can read at this revision. "
        "Check the name; for a private model, set HF_TOKEN."
    )


def _is_plain_name(name: str) -> bool:
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts and name.isprintable()


def _is_small_file(name: str) -> bool:
    depth = len(PureWindowsPath(name).parts)
    return _is_plain_name(name) and any(
        depth == pattern.count("/") + 1 and PurePosixPath(name).match(pattern) for pattern in SMALL_FILES
    )
