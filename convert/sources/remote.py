"""A Hub repository read by ranges, so that its weights are never stored."""

import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from urllib.parse import quote

from huggingface_hub import constants, get_token

from convert.errors import InputError, StorageError
from convert.sources.http import Client, RefusedError
from convert.sources.hub import SMALL_FILES, HubStore, refusal
from convert.sources.jsonfile import MAX_CONFIG_BYTES, MAX_CONFIG_VALUES, parse_object
from convert.sources.shards import MAX_INDEX_BYTES
from convert.sources.stored import WeightFile


class RemoteFile:
    def __init__(self, client: Client, url: str, commit: str) -> None:
        self.name = url
        self._client = client
        with _refusals_of(url):
            self.size = client.read_range(url, memoryview(bytearray(1)), 0)
        self.stamp = f"{commit}:{self.size}"

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with _refusals_of(self.name):
            if len(buffer) and self._client.read_range(self.name, buffer, offset) != self.size:
                raise StorageError(f"{self.name} changed its size within one commit. Check HF_ENDPOINT's server.")

    def check_unchanged(self) -> None:
        """A commit does not change."""


class RemoteStore(HubStore):
    """The small files are fetched into a temporary folder."""

    parallel_reads = 8

    def _fetch_small_files(self, revision: str | None) -> tuple[Path, str]:
        self._client = Client(constants.ENDPOINT, get_token())
        commit, self._listing = self._resolve(revision or "main")
        self._base = f"{constants.ENDPOINT}/{self.repo_id}/resolve/{commit}"
        folder = Path(tempfile.mkdtemp(prefix="moe2gguf-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for name in filter(_is_small_file, self._listing):
            (folder / name).parent.mkdir(exist_ok=True)
            with _refusals_of(self._url(name)):
                (folder / name).write_bytes(self._client.get(self._url(name), MAX_INDEX_BYTES))
        return folder, commit

    def open(self, names: Sequence[str]) -> list[WeightFile]:
        with ThreadPoolExecutor(self.parallel_reads) as pool:
            return list(pool.map(lambda name: RemoteFile(self._client, self._url(name), self.commit), names))

    def _url(self, name: str) -> str:
        return f"{self._base}/{quote(name)}"

    def _resolve(self, revision: str) -> tuple[str, list[str]]:
        """The commit that a revision stands for now, and its files."""
        url = f"{constants.ENDPOINT}/api/models/{self.repo_id}/revision/{quote(revision, safe='')}"
        try:
            info = parse_object(self._client.get(url, MAX_CONFIG_BYTES), url, MAX_CONFIG_VALUES)
            commit, names = info["sha"], sorted(str(sibling["rfilename"]) for sibling in info["siblings"])
            if re.fullmatch(r"[0-9a-f]{40,64}", commit):
                return commit, names
        except RefusedError as error:
            raise refusal(self.repo_id, error.hub_code) from None
        except (InputError, KeyError, TypeError):
            pass
        raise StorageError(f"{url} did not answer with a commit and its files. Check HF_ENDPOINT.")


def _is_small_file(name: str) -> bool:
    path = PureWindowsPath(name)
    if path.anchor or ".." in path.parts or not name.isprintable():
        return False
    return any(
        len(path.parts) == pattern.count("/") + 1 and PurePosixPath(name).match(pattern) for pattern in SMALL_FILES
    )


@contextmanager
def _refusals_of(url: str) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        if error.status == 416:
            raise InputError(f"{url} is truncated. Check the repository, or choose another --revision.") from None
        # Not an InputError, which would discard the work that is done.
        raise StorageError(f"{url}: {error}. If the model is gated or private, set HF_TOKEN; then run again.") from None
