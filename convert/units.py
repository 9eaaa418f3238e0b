"""Byte counts as people read and write them, in powers of 1000."""

import re

from convert.errors import UsageError

_PREFIXES = ("", "K", "M", "G", "T")


def format_size(size: float) -> str:
    power = next((power for power in range(len(_PREFIXES)) if size < 1000 ** (power + 1)), len(_PREFIXES) - 1)
    return f"{size / 1000**power:.{2 if power else 0}f} {_PREFIXES[power]}B"


def parse_size(size: int | str, option: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([KMGT]?)B?", str(size).strip().upper())
    if not match:
        raise UsageError(f"{option} {size} is not a size. Give bytes, or a number with K, M, G or T, such as 48G.")
    return round(float(match[1]) * 1000.0 ** _PREFIXES.index(match[2]))
