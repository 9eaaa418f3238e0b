"""Checkpoints on the Hugging Face Hub, which huggingface_hub lists, downloads and caches."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath

from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download

from convert.containers.jsonfile import read_object
from convert.containers.stored import WeightFile
from convert.errors import ConvertError, InputError, StorageError
from convert.remarks import DOWNLOADING, Remarks, doing
from convert.sources.hub import http
from convert.sources.hub.http import RefusedError, retrying
from convert.sources.hub.waiting import Stop
from convert.sources.pooling import MODULE_FILES
from convert.sources.shards import MAX_INDEX_BYTES, MAX_TENSORS, open_shards
from convert.sources.store import LICENCE_FILES, WEIGHT_SUFFIXES, Store
from tokenizer import TOKENIZER_FILES

_SMALL_FILES = [
    "*config.json",
    "params.json",
    "*.index.json",
    "README.md",
    *LICENCE_FILES,
    *MODULE_FILES,
    *TOKENIZER_FILES,
]

_CONFIGS = ("config.json", "params.json", "adapter_config.json")
_NUMBERED = re.compile(r"([^/]*)-\d{5}-of-(\d{5})(\.\w+)")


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
        path = download_file(listing.repo_id, small_files[0], revision)
        snapshots = path.parents[small_files[0].count("/") + 1]
        super().__init__(listing, snapshots / listing.commit)
        self._fetch(small_files)

    def fetch_side_files(self) -> None:
        self._fetch([name for name in self.names() if not name.endswith(WEIGHT_SUFFIXES) and _is_plain_name(name)])

    def open(self, names: Sequence[str]) -> list[WeightFile]:
        self._fetch(names)
        return super().open(names)

    @doing(DOWNLOADING)
    def _fetch(self, names: Sequence[str]) -> None:
        # On this thread: the library gives up a download cleanly at Ctrl-C, but its own pool would finish them all.
        for name in names:
            download_file(self.model_id, name, self.revision)


class CachedStore(ListedStore):
    """A model as the cache has it, for when the Hub cannot be reached.

    It also lists the weights that the cache lacks, so that opening them can say why they are missing.
    """

    def __init__(self, repo_id: str, folder: Path) -> None:
        cached = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
        super().__init__(Listing(repo_id, folder.name, sorted(cached | _expected_weights(folder, cached))), folder)

    def open(self, names: Sequence[str]) -> list[WeightFile]:
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise self._partly_cached(missing)
        return super().open(names)

    def require_config(self) -> None:
        if not any(map(self.has, _CONFIGS)):
            raise self._partly_cached(_CONFIGS[:1])

    def is_whole(self) -> bool:
        try:
            self.require_config()
            open_shards(self, Remarks(quiet=True))
        except ConvertError:
            return False
        return True

    def _partly_cached(self, missing: Sequence[str]) -> ConvertError:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        problem = f"{self.model_id} is only partly in the cache, which lacks {missing[0]}{more}"
        if constants.HF_HUB_OFFLINE:
            return InputError(f"{problem}. Unset HF_HUB_OFFLINE, and run the command again.")
        return StorageError(f"{problem}, and the Hub cannot be reached. Run the command again when it can.")


def list_commit(repo_id: str, revision: str | None, *, patient: bool) -> Listing:
    """The commit that a revision stands for now. Unless `patient`, there is one short try."""
    ask = partial(HfApi().model_info, repo_id, revision=revision or "main")
    with hub_errors(repo_id):
        info = http.ask_hub(f"{constants.ENDPOINT}/{repo_id}", ask, patient=patient)
        if not re.fullmatch(r"[0-9a-f]{40,64}", info.sha or "") or info.siblings is None:
            raise StorageError(f"{constants.ENDPOINT} did not name a commit of {repo_id}. Check HF_ENDPOINT.")
        return Listing(repo_id, str(info.sha), sorted(str(sibling.rfilename) for sibling in info.siblings))


def find_cached(repo_id: str, revision: str | None) -> CachedStore | None:
    try:
        # With no pattern to match, the library accepts a snapshot that lacks files.
        folder = snapshot_download(repo_id, revision=revision, local_files_only=True, allow_patterns=[])
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None
    return CachedStore(repo_id, Path(folder))


def download_file(repo_id: str, name: str, revision: str | None) -> Path:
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
        depth == pattern.count("/") + 1 and PurePosixPath(name).match(pattern) for pattern in _SMALL_FILES
    )


def _expected_weights(folder: Path, cached: set[str]) -> set[str]:
    """The weight files that a whole download would have: those of each index that has a shard cached, or of all."""
    at_the_top = [name for name in cached if "/" not in name]
    indexes = [_shards_of(folder, name) for name in at_the_top if name.endswith(".index.json")]
    if any(name.endswith((".safetensors", ".bin", ".pt", ".pth")) for name in at_the_top):
        return {shard for shards in indexes if shards & cached for shard in shards} or _whole_series(cached)
    return {shard for shards in indexes for shard in shards} or {"model.safetensors"}


def _whole_series(cached: set[str]) -> set[str]:
    """All the shards that names such as model-00002-of-00005 imply. They count from 0 or from 1."""
    names: set[str] = set()
    for stem, total, suffix in {match.groups() for name in cached if (match := _NUMBERED.fullmatch(name))}:
        first = 0 if f"{stem}-00000-of-{total}{suffix}" in cached else 1
        names |= {f"{stem}-{first + number:05}-of-{total}{suffix}" for number in range(int(total))}
    return names


def _shards_of(folder: Path, index_name: str) -> set[str]:
    try:
        index = read_object(folder / index_name, MAX_INDEX_BYTES, MAX_TENSORS).get("weight_map")
    except InputError:  # which is reported if that index comes to be used
        return set()
    return set(map(str, index.values())) if isinstance(index, dict) else set()
