"""HTTP requests that time out, retry, and keep the token to the Hub's own host."""

import re
import threading
import time
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urljoin, urlsplit

import requests

from convert.errors import StorageError
from convert.remarks import logger
from convert.version import __version__

T = TypeVar("T")

TIMEOUT_SECONDS = (10, 30)  # to connect, and between bytes
BACKOFF_SECONDS = (0.25, 0.5, 1, 2, 4, 8, 16)
_LONGEST_PAUSE = 300
_MAX_REDIRECTS = 10
_PIECE = 2**18
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)


class RefusedError(Exception):
    """An answer that asking again would not change."""

    def __init__(self, response: requests.Response) -> None:
        super().__init__(f"HTTP {response.status_code}")
        self.status = response.status_code
        self.hub_code = response.headers.get("X-Error-Code", "")


class _PassingError(Exception):
    def __init__(self, reason: str, pause: float = 0) -> None:
        super().__init__(reason)
        self.pause = pause


class Client:
    def __init__(self, endpoint: str, token: str | None) -> None:
        self._origin = _origin(endpoint)
        self._token = token
        self._sessions = threading.local()
        self._redirects: dict[str, str] = {}

    def get(self, url: str, max_bytes: int) -> bytes:
        def receive(response: requests.Response) -> bytes:
            body = bytearray()
            for piece in response.iter_content(_PIECE):
                body += piece
                if len(body) > max_bytes:
                    raise StorageError(f"{url} is larger than the limit of {max_bytes:,} bytes. Check the repository.")
            return bytes(body)

        return self._fetch(url, {}, receive)

    def read_range(self, url: str, buffer: memoryview, offset: int) -> int:
        """Fill the buffer with the bytes from `offset` on, and return the size of the whole file."""
        last = offset + len(buffer) - 1

        def receive(response: requests.Response) -> int:
            if response.status_code != 206:
                raise StorageError(
                    f"the server of {url} ignores Range requests. Leave out --remote to download instead."
                )
            stated = response.headers.get("Content-Range", "")
            match = re.fullmatch(rf"bytes {offset}-{last}/(\d{{1,18}})", stated)
            if not match or response.headers.get("Content-Encoding", "identity") != "identity":
                raise _PassingError(f"asked for the range {offset}-{last}, and got {stated!r:.60}")
            filled = 0
            for piece in response.iter_content(_PIECE):
                if filled + len(piece) > len(buffer):
                    raise _PassingError("the reply is longer than its range")
                buffer[filled : filled + len(piece)] = piece
                filled += len(piece)
            if filled < len(buffer):
                raise _PassingError("the reply is shorter than its range")
            return int(match[1])

        return self._fetch(url, {"Range": f"bytes={offset}-{last}", "Accept-Encoding": "identity"}, receive)

    def _fetch(self, url: str, headers: dict[str, str], receive: Callable[[requests.Response], T]) -> T:
        pauses = iter(BACKOFF_SECONDS)
        while True:
            try:
                with self._open(url, headers) as response:
                    return receive(response)
            except (_PassingError, requests.RequestException) as error:
                # The library's messages can quote a signed URL.
                reason = (
                    str(error)
                    if isinstance(error, _PassingError)
                    else f"the connection failed ({type(error).__name__})"
                )
                self._redirects.pop(url, None)
                if (pause := next(pauses, None)) is None:
                    raise StorageError(
                        f"{url}: {reason}, after {len(BACKOFF_SECONDS) + 1} tries. "
                        "Run the same command again to continue."
                    ) from None
                logger.debug("%s: %s; trying again", url, reason)
                time.sleep(max(pause, getattr(error, "pause", 0)))

    def _open(self, url: str, headers: dict[str, str]) -> requests.Response:
        """Follow redirects, and remember where they end: the Hub limits how often a file may be resolved."""
        location = self._redirects.get(url, url)
        for _ in range(_MAX_REDIRECTS):
            response = self._send(location, headers)
            if response.status_code in (200, 206):
                self._redirects[url] = location
                return response
            response.close()
            if response.is_redirect:
                location = urljoin(location, response.headers["Location"])
            elif response.status_code in _PASSING_STATUSES or location != url:  # a signed address expires
                raise _PassingError(f"HTTP {response.status_code}", _requested_pause(response))
            else:
                raise RefusedError(response)
        raise _PassingError("too many redirects")

    def _send(self, url: str, headers: dict[str, str]) -> requests.Response:
        if not hasattr(self._sessions, "own"):
            self._sessions.own = requests.Session()
        session: requests.Session = self._sessions.own

        def authorise(request: requests.PreparedRequest) -> requests.PreparedRequest:
            if self._token and _origin(request.url or "") == self._origin:
                request.headers["Authorization"] = f"Bearer {self._token}"
            return request

        headers = {"User-Agent": f"moe2gguf/{__version__}", **headers}
        return session.get(
            url, headers=headers, auth=authorise, timeout=TIMEOUT_SECONDS, stream=True, allow_redirects=False
        )


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower()


def _requested_pause(response: requests.Response) -> float:
    """Seconds, from Retry-After or from the Hub's RateLimit header."""
    match = re.fullmatch(r"(\d{1,9})", response.headers.get("Retry-After", ""))
    if not match and response.status_code == 429:
        match = re.search(r"\bt=(\d{1,9})", response.headers.get("RateLimit", ""))
    return min(int(match[1]), _LONGEST_PAUSE) if match else 0
