"""The value of --target-size."""

import re
from dataclasses import dataclass
from fractions import Fraction

from convert.errors import UsageError

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,18})?|\.\d{1,18}) ?(bpw|(?:([kmgt])(i?))?b?)")
_GROUPED_BYTES = re.compile(r"\d{1,3}(,\d{3}){2,}")  # as our messages print them


@dataclass(frozen=True)
class TargetSize:
    label: str  # for names
    amount: Fraction
    is_per_weight: bool = False

    def in_bytes(self, weight_count: int) -> int:
        return int(self.amount * weight_count if self.is_per_weight else self.amount)


def is_size(given: str) -> bool:
    return bool(re.match(r"\.?\d", given.strip()))


def target_size(given: str | int, flag: str) -> TargetSize:
    text = str(given).strip().lower()
    match = _SIZE.fullmatch(text.replace(",", "") if _GROUPED_BYTES.fullmatch(text) else text)
    if not match:
        raise UsageError(f"{flag} {given} is not a size. Give one such as 24G, 24GiB, 24000000000 or 3.5bpw.")
    number, unit, prefix, binary = match.groups()
    if unit == "bpw":
        return TargetSize(f"{number}bpw", Fraction(number) / 8, is_per_weight=True)
    power = " kmgt".index(prefix or " ")
    label = f"{number}{prefix or ''}{'ib' if binary else ''}"
    return TargetSize(label, Fraction(number) * (1024 if binary else 1000) ** power)
