"""Byte counts as people read and write them. G is a power of 1000, and GiB one of 1024."""

import re
from fractions import Fraction

from convert.errors import UsageError

_PREFIXES = ("", "K", "M", "G", "T")
NUMBER = r"(\d{1,18}(?:\.\d{1,18})?|\.\d{1,18}) ?"
_SIZE = re.compile(rf"{NUMBER}(?:([kmgt])(i?))?b?")
_GROUPED_BYTES = re.compile(r"\d{1,3}(,\d{3}){2,}")  # as our messages print them


def format_size(size: float) -> str:
    power = next((power for power in range(len(_PREFIXES)) if size < 1000 ** (power + 1)), len(_PREFIXES) - 1)
    return f"{size / 1000**power:.{2 if power else 0}f} {_PREFIXES[power]}B"


def parse_size(size: int | str, flag: str) -> int:
    return labelled_size(size, flag)[1]


def labelled_size(size: int | str, flag: str, examples: str = "24G, 24GiB or 24000000000") -> tuple[str, int]:
    """Its shortest spelling in its own unit, and its bytes."""
    text = str(size).strip().lower()
    match = _SIZE.fullmatch(text.replace(",", "") if _GROUPED_BYTES.fullmatch(text) else text)
    if not match:
        raise UsageError(f"{flag} {size} is not a size. Give one such as {examples}.")
    number, prefix, binary = match.groups("")
    factor = (1024 if binary else 1000) ** _PREFIXES.index(prefix.upper())
    return f"{number}{prefix}{'ib' if binary else ''}", int(Fraction(number) * factor)
