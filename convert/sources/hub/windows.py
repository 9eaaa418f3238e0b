"""Remote reads while planning, which checks a few small tensors, or compares two large ones from start to end."""

import threading
from collections import deque
from dataclasses import dataclass

from convert.sources.hub.spool import SpooledFile
from convert.sources.hub.waiting import Stop

_SMALL_WINDOW = 2**15
_LARGE_WINDOW = 2**24
_LARGEST_SAMPLE = 2**19


@dataclass(frozen=True)
class _Window:
    file: SpooledFile
    bytes: range
    data: bytearray


class Windows:
    """A read fetches what follows it too, and the last few such windows stay in memory."""

    def __init__(self) -> None:
        self._windows: deque[_Window] = deque(maxlen=3)
        self._lock = threading.Lock()

    def read_into(self, file: SpooledFile, buffer: memoryview, offset: int) -> None:
        while buffer:
            with self._lock:
                held = next((each for each in self._windows if each.file is file and offset in each.bytes), None)
                window = held or self._fetch(
                    file, range(offset, min(offset + self._length(file, buffer, offset), file.size))
                )
            count = min(len(buffer), window.bytes.stop - offset)
            buffer[:count] = memoryview(window.data)[offset - window.bytes.start :][:count]
            buffer, offset = buffer[count:], offset + count

    def _length(self, file: SpooledFile, buffer: memoryview, offset: int) -> int:
        """Much more than was asked for only where a long read goes on, and not for a sample of a few rows."""
        goes_on = any(each.file is file and each.bytes.stop == offset for each in self._windows)
        if len(buffer) > _SMALL_WINDOW and (goes_on or len(buffer) > _LARGEST_SAMPLE):
            return _LARGE_WINDOW
        return max(_SMALL_WINDOW, len(buffer))

    def clear(self) -> None:
        with self._lock:
            self._windows.clear()

    def _fetch(self, file: SpooledFile, wanted: range) -> _Window:
        assert wanted, "a header's tensors lie within its file"
        window = _Window(file, wanted, bytearray())
        file.fetch(wanted, window.data.extend, Stop())
        self._windows.append(window)
        return window
