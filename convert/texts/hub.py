"""Data sets on the Hub: which of their files an address stands for, and those files, read by ranges."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import quote

from fsspec.utils import glob_translate
from huggingface_hub import HfApi, constants

from convert.errors import InputError, StorageError
from convert.remarks import Remarks, first_few
from convert.sources.hub import http
from convert.sources.hub.http import RefusedError, UnreachableError
from convert.sources.hub.waiting import Stop
from convert.specs.values import Dataset
from convert.texts.files import DATA_SUFFIXES, File, suffix_of

_BLOCK = 2**20  # bytes that are asked for at once
_MOST_WITHOUT_RANGES = 2**26
_NOT_DATA = ("config.json", "dataset_dict.json", "dataset_info.json", "dataset_infos.json", "state.json")
# The words by which the `datasets` library tells a split from a path.
_TRAINING_SPLITS = ("train|training",)
_HELD_OUT_SPLITS = ("test|testing|eval|evaluation", "validation|valid|dev|val")


def dataset_files(dataset: Dataset, remarks: Remarks, *, for_calibrating: bool) -> list[File]:
    """In the order of their names, and all of one commit."""
    commit, names = list_dataset(dataset)
    if dataset.path in names:
        chosen = [dataset.path]
    else:
        chosen = _choose(dataset, names, _TRAINING_SPLITS if for_calibrating else _HELD_OUT_SPLITS + _TRAINING_SPLITS)
        remarks.note(f"{dataset} stands for {first_few(chosen)}")
    places = [replace(dataset, path=name) for name in chosen]
    return [File(str(place), partial(_open, place, commit)) for place in places]


def list_dataset(dataset: Dataset) -> tuple[str, list[str]]:
    """The commit that its revision stands for now, and the files of that."""
    if constants.HF_HUB_OFFLINE:
        raise StorageError(f"{dataset} needs the network. Unset HF_HUB_OFFLINE, or give a local file.")
    ask = partial(HfApi().dataset_info, dataset.repo_id, revision=dataset.revision or "main")
    try:
        with _refusals(dataset):
            info = http.ask_hub(str(dataset), ask)
    except (ValueError, TypeError, KeyError):  # a proxy's page, for example
        info = None
    if not info or not info.sha or info.siblings is None:
        raise StorageError(f"{constants.ENDPOINT} did not list the files of {dataset}. Check HF_ENDPOINT.")
    return info.sha, sorted(sibling.rfilename for sibling in info.siblings)


def _choose(dataset: Dataset, names: Sequence[str], splits: Sequence[str]) -> list[str]:
    """All data that a glob matches. Of a folder, the first of `splits` that it has, in one format."""
    data = list(filter(_is_data, names))
    is_glob = bool(re.search(r"[*?\[]", dataset.path))
    if is_glob:
        parts = (part if part == "**" else re.sub(r"\*+", "*", part) for part in dataset.path.split("/"))
        pattern = re.compile(glob_translate("/".join(parts)))  # which refuses ** within a name
        found = list(filter(pattern.match, data))
    else:
        found = [name for name in data if PurePosixPath(name).is_relative_to(dataset.path)]
    if not found:
        advice = f"The data set has {first_few(data or names)}" if names else "Check the name"
        raise InputError(f"{dataset} names no file of parquet, JSON or text. {advice}.")
    if is_glob:
        return found
    suffix = min(map(suffix_of, found), key=DATA_SUFFIXES.index)
    found = [name for name in found if suffix_of(name) == suffix]
    for words in splits:
        in_split = re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
        if of_the_split := [name for name in found if in_split.search(name, len(dataset.path))]:
            found = of_the_split
            break
    folders = sorted({PurePosixPath(name).parent.as_posix() for name in found})
    if len(folders) > 1:
        example = replace(dataset, path=folders[-1])
        raise InputError(f"{dataset} has several subsets: {first_few(folders)}. Name one, as in {example}.")
    return found


def _is_data(name: str) -> bool:
    path = PurePosixPath(name)
    is_hidden = any(part.startswith((".", "__")) for part in path.parts)
    return suffix_of(name) in DATA_SUFFIXES and path.name not in _NOT_DATA and not is_hidden


@contextmanager
def _refusals(dataset: Dataset) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        if error.hub_code == "GatedRepo":
            raise InputError(f"{dataset} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from None
        if error.hub_code == "RevisionNotFound":
            raise InputError(f"{dataset}: there is no such revision. Check what follows the @.") from None
        if error.status in (401, 404):
            raise InputError(
                f"{dataset} is no data set that you can read. Check the name; for a private one, set HF_TOKEN."
            ) from None
        raise StorageError(f"{dataset}: {error}. Check the connection, and run the command again.") from None


def _open(file: Dataset, commit: str) -> BinaryIO:
    resource = http.Resource(f"{constants.ENDPOINT}/datasets/{file.repo_id}/resolve/{commit}/{quote(file.path)}")
    with _refusals(file):
        try:
            size = resource.get_range(range(1), lambda _: None, Stop())
        except UnreachableError:
            raise
        except (StorageError, RefusedError):  # an empty file has no range, and some mirrors serve none
            return io.BytesIO(resource.get(_MOST_WITHOUT_RANGES, Stop()))
    return io.BufferedReader(_RangeReader(file, resource, size), _BLOCK)


class _RangeReader(io.RawIOBase):
    def __init__(self, file: Dataset, resource: http.Resource, size: int) -> None:
        self._file, self._resource, self._size = file, resource, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = bytearray()
        if wanted := range(self._position, min(self._position + len(buffer), self._size)):
            with _refusals(self._file):
                self._resource.get_range(wanted, data.extend, Stop(), self._size)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
