"""Which failures of a request may pass, and how long to pause before the next try."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from convert.errors import StorageError
from convert.remarks import logger
from convert.sources.hub.waiting import DeadlineError, Stop

T = TypeVar("T")

LONGEST_PAUSE = 300  # the window of the Hub's quotas
PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504, *range(520, 525))
_PAUSE_WORTH_A_NOTE = 10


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


def retrying(subject: str, attempt: Callable[[], T], pauses: Sequence[float], stop: Stop) -> T:
    remaining = iter(pauses)
    while True:
        try:
            return attempt()
        except Exception as error:
            failure = _understood(error)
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


def failure_of(response: Any) -> TransientError | RefusedError:
    status, headers = response.status_code, response.headers
    if status in PASSING_STATUSES:
        return TransientError(f"HTTP {status}", requested_pause(status, headers))
    return RefusedError(status, headers)


def requested_pause(status: int, headers: Mapping[str, str]) -> float:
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
    return max(0, min(seconds, LONGEST_PAUSE))


def _date(text: str) -> datetime | None:
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return None


def _understood(error: BaseException) -> TransientError | RefusedError | None:
    """What an error says of the network, if anything. The libraries' own messages can quote a signed address."""
    for cause in _causes(error):
        if isinstance(cause, TransientError | RefusedError):
            return cause
        if isinstance(cause, DeadlineError):
            return TransientError("the reply stalls or is too slow")
        if (response := getattr(cause, "response", None)) is not None:
            return failure_of(response)
        # By name, since huggingface_hub's client is httpx or httpx2, depending on its version.
        if any(kind.__name__ == "RequestError" for kind in type(cause).__mro__):
            detail = ": its certificate is not trusted" if "CERTIFICATE_VERIFY_FAILED" in str(cause) else ""
            return TransientError(f"the connection failed ({type(cause).__name__}){detail}")
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
