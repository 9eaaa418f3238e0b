"""A Hub repository read by ranges, so that its weights need not be stored."""

import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants

from convert.containers.safetensors_file import MAX_HEADER_BYTES
from convert.containers.stored import WeightFile
from convert.errors import InputError, StorageError
from convert.fileio import scratch_folder
from convert.sources.hub.download import ListedStore, Listing, hub_errors
from convert.sources.hub.http import RefusedError, Resource
from convert.sources.hub.spool import SpooledFile
from convert.sources.hub.waiting import Sink, Stop, in_batches
from convert.sources.shards import MAX_INDEX_BYTES

_AT_ONCE = 8
_FIRST_BYTES = 64  # enough to tell the header's length, and what kind of file it is

_SMALL_WINDOW = 2**15
_LARGE_WINDOW = 2**24
_LARGEST_SAMPLE = 2**19
_KEPT_WINDOWS = 3


@dataclass(frozen=True)
class _Window:
    file: SpooledFile
    bytes: range
    data: bytearray


class WindowCache:
    """Serves the reads of planning, which checks a few small tensors, or compares two large ones from start to end.

    A read fetches what follows it too, and the last few such windows stay in memory.
    """

    def __init__(self) -> None:
        self._windows: deque[_Window] = deque(maxlen=_KEPT_WINDOWS)
        self._lock = threading.Lock()

    def read_into(self, file: SpooledFile, buffer: memoryview, offset: int) -> None:
        while buffer:
            with self._lock:
                window = self._window_at(file, offset, len(buffer))
            count = min(len(buffer), window.bytes.stop - offset)
            buffer[:count] = memoryview(window.data)[offset - window.bytes.start :][:count]
            buffer, offset = buffer[count:], offset + count

    def clear(self) -> None:
        with self._lock:
            self._windows.clear()

    def _window_at(self, file: SpooledFile, offset: int, count: int) -> _Window:
        """The window that holds this offset. If there is none, one is fetched for a read of `count` bytes."""
        for window in self._windows:
            if window.file is file and offset in window.bytes:
                return window
        wanted = range(offset, min(offset + self._length(file, offset, count), file.size))
        assert wanted, "a header's tensors lie within its file"
        window = _Window(file, wanted, bytearray())
        file.fetch(wanted, window.data.extend, Stop())
        self._windows.append(window)
        return window

    def _length(self, file: SpooledFile, offset: int, count: int) -> int:
        """The size of a new window: large for a long or sequential read, but not for a sample of a few rows."""
        is_sequential = any(each.file is file and each.bytes.stop == offset for each in self._windows)
        if count > _SMALL_WINDOW and (is_sequential or count > _LARGEST_SAMPLE):
            return _LARGE_WINDOW
        return max(_SMALL_WINDOW, count)


class RemoteFile(SpooledFile):
    """A file on the Hub. Its safetensors header is fetched when it is opened, and kept in the local file `head`."""

    def __init__(self, url: str, commit: str, head: Path, windows: WindowCache, stop: Stop) -> None:
        self.name = url
        self._resource = Resource(url)
        self._head, self._windows = head, windows
        start = bytearray()
        self.size = self._get(range(_FIRST_BYTES), start.extend, stop, None)
        self.stamp = f"{commit}:{self.size}"
        length = int.from_bytes(start[:8], "little")
        with head.open("wb") as file:
            file.write(start)
            if start[8:9] == b"{" and length <= MAX_HEADER_BYTES:
                self.fetch(range(len(start), min(8 + length, self.size)), file.write, stop)
            self._head_size = file.tell()

    def fetch(self, wanted: range, sink: Sink, stop: Stop) -> None:
        if wanted:
            self._get(wanted, sink, stop, self.size)

    def fetch_rest(self) -> None:
        """Download the rest of the file into `head`."""
        with self._head.open("ab") as file:
            self.fetch(range(self._head_size, self.size), file.write, Stop())
        self._head_size = self.size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if offset + len(buffer) <= self._head_size:
            with self._head.open("rb") as file:
                file.seek(offset)
                buffer[:] = file.read(len(buffer))
        elif self.spool:
            self._windows.clear()
            self.spool.read_into(self, buffer, offset)
        else:
            self._windows.read_into(self, buffer, offset)

    def check_unchanged(self) -> None:
        """A commit does not change."""

    def _get(self, wanted: range, sink: Sink, stop: Stop, size: int | None) -> int:
        try:
            return self._resource.get_range(wanted, sink, stop, size)
        except RefusedError as error:
            if error.status == 416:
                raise InputError(
                    f"{self.name} is truncated. Check the repository, or choose another --revision."
                ) from None
            # Not an InputError, which would discard the work that is done.
            raise StorageError(
                f"{self.name}: {error}. If the model is gated or private, set HF_TOKEN; then run again."
            ) from None


class RemoteStore(ListedStore):
    """The small files and the headers are fetched into a temporary folder."""

    def __init__(self, listing: Listing, *, headers_only: bool = False) -> None:
        self._headers_only = headers_only
        scratch = ExitStack()
        temporary = scratch.enter_context(scratch_folder())
        self._files: dict[str, RemoteFile] = {}
        self._windows = WindowCache()
        # Every file refers to the windows, and a plan may keep the files for longer than the store.
        weakref.finalize(self._windows, scratch.close)
        self._heads = temporary / "heads"
        super().__init__(listing, temporary / "model")
        for folder in (self._heads, self.folder):
            folder.mkdir()
        with hub_errors(listing.repo_id):
            in_batches(self._fetch_small_file, listing.small_files(), _AT_ONCE)

    def open(self, names: Sequence[str]) -> list[WeightFile]:
        new = [name for name in names if name not in self._files]
        self._files.update(zip(new, in_batches(self._open, new, _AT_ONCE), strict=True))
        return [self._files[name] for name in names]

    def open_whole(self, name: str) -> WeightFile:
        self.open([name])
        if not self._headers_only:
            self._files[name].fetch_rest()
        return self._files[name]

    def _open(self, name: str, stop: Stop) -> RemoteFile:
        head = self._heads / str(self.listing.names.index(name))
        return RemoteFile(self._url(name), self.revision, head, self._windows, stop)

    def _fetch_small_file(self, name: str, stop: Stop) -> None:
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_bytes(Resource(self._url(name)).get(MAX_INDEX_BYTES, stop))

    def _url(self, name: str) -> str:
        return f"{constants.ENDPOINT}/{self.model_id}/resolve/{self.revision}/{quote(name)}"
