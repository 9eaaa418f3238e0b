"""A Hub model as the cache has it, for when the Hub cannot be reached."""

import re
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import constants, errors, snapshot_download

from convert.containers.jsonfile import read_object
from convert.containers.stored import WeightFile
from convert.errors import ConvertError, InputError, StorageError
from convert.remarks import Remarks
from convert.sources.hub.download import ListedStore, Listing
from convert.sources.shard_choice import MAX_INDEX_BYTES, MAX_TENSORS, open_shards

_CONFIGS = ("config.json", "params.json", "adapter_config.json")
_NUMBERED = re.compile(r"([^/]*)-\d{5}-of-(\d{5})(\.\w+)")


class CachedStore(ListedStore):
    """It also lists the weights that the cache lacks, so that opening them can say why they are missing."""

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


def find_cached(repo_id: str, revision: str | None) -> CachedStore | None:
    try:
        # With no pattern to match, the library accepts a snapshot that lacks files.
        folder = snapshot_download(repo_id, revision=revision, local_files_only=True, allow_patterns=[])
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None
    return CachedStore(repo_id, Path(folder))


def _expected_weights(folder: Path, cached: set[str]) -> set[str]:
    """The shards of each index whose download has begun. If none has, those of all."""
    indexes = [_shards_of(folder, name) for name in cached if name.endswith(".index.json") and "/" not in name]
    if any(name.endswith((".safetensors", ".bin", ".pt", ".pth")) and "/" not in name for name in cached):
        return {shard for shards in indexes if shards & cached for shard in shards} or _whole_series(cached)
    return {shard for shards in indexes for shard in shards} or {"model.safetensors"}


def _whole_series(cached: set[str]) -> set[str]:
    """Without an index, the numbers in the shards' names tell. They count from 0 or from 1."""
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
