"""Requests to the Hub through huggingface_hub's session: whole files, ranges, and retries of transient failures.

The token stays with the endpoint's origin.
"""

import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]  # public, but in no __all__

from convert.errors import StorageError
from convert.remarks import logger
from convert.sources.hub.waiting import DeadlineError, Sink, Stop, Watch
from convert.version import __version__

T = TypeVar("T")

_LONGEST_PAUSE = 300  # the window of the Hub's quotas
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504, *range(520, 525))
_PAUSE_WORTH_A_NOTE = 10

TIMEOUT_SECONDS = (10, 30)  # to connect, and for a reply to make progress
BACKOFF_SECONDS = (0.25, 0.5, 1, 2, 4, 8, 16)
_LISTING_RETRIES = 5  # fewer than later, since no work is at stake yet
_MAX_REDIRECTS = 10


class RefusedError(Exception):
    """An answer that asking again would not change."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status
        self.hub_code = headers.get("X-Error-Code", "")


class TransientError(Exception):
    """A failure that another try may mend, after the pause that the server asks for."""

    def __init__(self, reason: str, pause: float = 0) -> None:
        super().__init__(reason)
        self.pause = pause


class UnreachableError(StorageError):
    """Every try has failed."""

    def __init__(self, subject: str, reason: str) -> None:
        super().__init__(f"{subject}: {reason}. Check the connection, and run the same command again to continue.")
        self.reason = reason


class Resource:
    """One file's URL, and the address that it resolves to."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._headers = build_hf_headers(library_name="moe2gguf", library_version=__version__)
        self._address: str | None = None
        self._resolving = threading.Lock()

    def get(self, max_bytes: int, stop: Stop) -> bytes:
        """The whole of a small file."""
        body = bytearray()

        def receive(watch: Watch) -> bytes:
            with self._open(self.url, {}) as response:
                for piece in response.iter_bytes():
                    watch.deliver(piece, body.extend)
                    if len(body) > max_bytes:
                        raise StorageError(
                            f"{self.url} is larger than the limit of {max_bytes:,} bytes. Check the repository."
                        )
            return bytes(body)

        def attempt() -> bytes:
            body.clear()
            return _watched(receive, stop)

        return retrying(self.url, attempt, BACKOFF_SECONDS, stop)

    def get_range(self, wanted: range, sink: Sink, stop: Stop, size: int | None = None) -> int:
        """Pass these bytes to `sink` in order, and return the file's size. A retry asks only for what is missing."""
        transfer = _Transfer(self.url, wanted, sink, size)

        def receive(address: str, watch: Watch) -> int:
            with self._open(address, transfer.headers()) as response:
                return transfer.receive(response, watch)

        def attempt() -> int:
            address = self._resolved(stop)
            try:
                return _watched(partial(receive, address), stop)
            except RefusedError as error:
                if _is_resolver(address) or error.status == 416:
                    raise
                self._forget(address)  # its signature has expired
                raise TransientError(str(error)) from None

        return retrying(self.url, attempt, BACKOFF_SECONDS, stop)

    def _resolved(self, stop: Stop) -> str:
        """The address that serves the bytes. Resolving counts against a quota, so one thread does it for all."""
        with self._resolving:
            self._address = self._address or _watched(lambda _: self._resolve(), stop)
            return self._address

    def _forget(self, address: str) -> None:
        with self._resolving:
            if self._address is address:  # or another thread has renewed it already
                self._address = None

    def _resolve(self) -> str:
        """Follow the redirects. With a Range header, the address would be signed for that range alone."""
        address = self.url
        for _ in range(_MAX_REDIRECTS):
            with self._send("HEAD", address, {}) as response:
                response.read()  # there is no body, but only this frees the connection for the next request
            if response.status_code in _TRANSIENT_STATUSES:
                raise _failure_of(response)
            if not response.has_redirect_location:
                return address  # a refusal will show again when the bytes are asked for
            address = urljoin(address, response.headers["Location"])
            if not _is_resolver(address) and _origin(address) != _origin(self.url):
                return address
        raise TransientError("too many redirects")

    @contextmanager
    def _open(self, address: str, headers: Mapping[str, str]) -> Iterator[Any]:
        for _ in range(_MAX_REDIRECTS):
            with self._send("GET", address, headers) as response:
                if response.status_code in (200, 206):
                    yield response
                    return
            if not response.has_redirect_location:
                raise _failure_of(response)
            address = urljoin(address, response.headers["Location"])
        raise TransientError("too many redirects")

    def _send(self, method: str, address: str, headers: Mapping[str, str]) -> Any:
        is_hub = _origin(address) == _origin(constants.ENDPOINT)
        ours = {name: value for name, value in self._headers.items() if is_hub or name.lower() != "authorization"}
        timeout: Any = TIMEOUT_SECONDS
        return get_session().stream(
            method, address, headers={**ours, **headers}, timeout=timeout, follow_redirects=False
        )


class _Transfer:
    """What is still missing of a range, which may reach past the end of the file."""

    def __init__(self, url: str, wanted: range, sink: Sink, size: int | None) -> None:
        self._url = url
        self._sink = sink
        self._size = size
        self._next, self._end = wanted.start, wanted.stop

    def headers(self) -> dict[str, str]:
        return {"Range": f"bytes={self._next}-{self._end - 1}", "Accept-Encoding": "identity"}

    def receive(self, response: Any, watch: Watch) -> int:
        size, missing = self._checked(response)
        # The last piece waits for the reply's end, so that a failure always leaves something to ask for.
        held = b""
        for piece in response.iter_raw():
            missing -= len(piece)
            if missing < 0:
                raise TransientError("the reply is longer than its range")
            if missing:
                watch.deliver(piece, self._advance)
            else:
                held += piece
        if missing:
            raise TransientError("the reply is shorter than its range")
        watch.deliver(held, self._sink)
        return size

    def _advance(self, piece: bytes) -> None:
        self._sink(piece)
        self._next += len(piece)

    def _checked(self, response: Any) -> tuple[int, int]:
        """The size of the file, and the length of the reply."""
        if response.status_code != 206:
            raise StorageError(
                f"the server of {self._url} ignores Range requests. Leave out --remote to download instead."
            )
        stated = response.headers.get("Content-Range", "")
        match = re.fullmatch(r"bytes (\d{1,18})-(\d{1,18})/(\d{1,18})", stated)
        first, last, size = map(int, match.groups()) if match else (-1, -1, 0)
        is_plain = response.headers.get("Content-Encoding", "identity") == "identity"
        if (first, last + 1) != (self._next, min(self._end, size)) or not is_plain:
            raise TransientError(f"asked for the range {self._next}-{self._end - 1}, and got {stated!r:.60}")
        if self._size not in (None, size):
            raise StorageError(f"{self._url} changed its size within one commit. Check HF_ENDPOINT's server.")
        length = last + 1 - first
        if int(response.headers.get("Content-Length", length)) != length:
            raise TransientError("the reply is not as long as its range")
        return size, length


def ask_hub(subject: str, request: Callable[..., T], *, patient: bool = True) -> T:
    """Call a method of `HfApi` that takes a `timeout`. Unless `patient`, there is one short try."""
    stop = Stop()
    seconds = TIMEOUT_SECONDS[1] if patient else min(TIMEOUT_SECONDS)
    pauses = BACKOFF_SECONDS[:_LISTING_RETRIES] if patient else ()
    return retrying(subject, lambda: Watch(seconds).run(partial(request, timeout=seconds), stop), pauses, stop)


def retrying(subject: str, attempt: Callable[[], T], pauses: Sequence[float], stop: Stop) -> T:
    """Call `attempt`, and after each transient failure again, while there are `pauses` left to wait."""
    remaining = iter(pauses)
    while True:
        try:
            return attempt()
        except Exception as error:
            failure = _network_failure(error)
            if failure is None:
                raise
        if isinstance(failure, RefusedError):
            raise failure
        if (pause := next(remaining, None)) is None:
            raise UnreachableError(subject, f"{failure}, after {len(pauses) + 1} tries" if pauses else str(failure))
        if failure.pause >= _PAUSE_WORTH_A_NOTE:
            logger.info("%s: %s; waiting %.0f s, as the server asks", subject, failure, failure.pause)
        else:
            logger.debug("%s: %s; trying again", subject, failure)
        stop.sleep(max(pause, failure.pause))


def _failure_of(response: Any) -> TransientError | RefusedError:
    status, headers = response.status_code, response.headers
    if status in _TRANSIENT_STATUSES:
        return TransientError(f"HTTP {status}", _requested_pause(status, headers))
    return RefusedError(status, headers)


def _requested_pause(status: int, headers: Mapping[str, str]) -> float:
    """Seconds, from Retry-After or from the Hub's RateLimit header."""
    asked = headers.get("Retry-After", "").strip()
    seconds = 0.0
    if re.fullmatch(r"[0-9]+", asked):
        seconds = float(asked)
    elif until := _date(asked):
        # By the server's own clock, since ours may be wrong.
        seconds = (until - (_date(headers.get("Date", "")) or datetime.now(UTC))).total_seconds()
    elif status == 429 and (match := re.search(r"\bt=([0-9]+)", headers.get("RateLimit", ""))):
        seconds = float(match[1])
    return max(0, min(seconds, _LONGEST_PAUSE))


def _date(text: str) -> datetime | None:
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return None


def _network_failure(error: BaseException) -> TransientError | RefusedError | None:
    """The network failure behind an error, if any, in our words: the libraries' messages can quote a signed URL."""
    for cause in _causes(error):
        if isinstance(cause, TransientError | RefusedError):
            return cause
        if isinstance(cause, DeadlineError):
            return TransientError("the reply stalls or is too slow")
        if (response := getattr(cause, "response", None)) is not None:
            return _failure_of(response)
        # By name, since huggingface_hub's client is httpx or httpx2, depending on its version.
        if any(kind.__name__ == "RequestError" for kind in type(cause).__mro__):
            detail = ": its certificate is not trusted" if "CERTIFICATE_VERIFY_FAILED" in str(cause) else ""
            return TransientError(f"the connection failed ({type(cause).__name__}){detail}")
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _watched(work: Callable[[Watch], T], stop: Stop) -> T:
    watch = Watch(TIMEOUT_SECONDS[1])
    return watch.run(partial(work, watch), stop)


def _is_resolver(address: str) -> bool:
    """Whether it is /resolve/ or /api/resolve-cache/ on a Hub or a mirror, and so not signed."""
    return "/resolve" in urlsplit(address).path


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower()
