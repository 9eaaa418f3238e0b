"""The values of --override-kv and --remove-key."""

import math
import re
from collections.abc import Iterable, Mapping

from convert.errors import UsageError
from convert.specs.values import text

Scalar = bool | int | float | str
TYPE_WORDS = {int: "int", float: "float", bool: "bool", str: "str"}  # as llama-quantize spells them

_EXAMPLES = {"int": "a whole number", "float": "a finite number", "bool": "true or false"}


def key_overrides(given: str | Iterable[str] | Mapping[str, Scalar], flag: str) -> tuple[tuple[str, Scalar], ...]:
    """One "KEY=TYPE:VALUE" string, several, or values by key. The last for a key counts."""
    if isinstance(given, Mapping):
        given = [_spelled(key, value) for key, value in given.items()]
    return tuple(dict(_override(each, flag) for each in ([given] if isinstance(given, str) else given)).items())


def key_names(given: str | Iterable[str], flag: str) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _spelled(key: str, value: Scalar) -> str:
    word = TYPE_WORDS.get(type(value), type(value).__name__)
    return f"{key}={word}:{str(value).lower() if isinstance(value, bool) else value}"


def _override(given: str, flag: str) -> tuple[str, Scalar]:
    match = re.fullmatch(r"([^=\s]+)=(int|float|bool|str):(.*)", text(given, flag), re.DOTALL)
    if not match:
        raise UsageError(
            f"{flag} {given:.200} is not KEY=TYPE:VALUE with a type of int, float, bool or str. "
            "Write it like tokenizer.ggml.add_bos_token=bool:false."
        )
    key, word, value = match.groups()
    try:
        return key, _parsed(word, value)
    except (KeyError, ValueError):
        raise UsageError(f"{flag} {given:.200}: the value is not {_EXAMPLES[word]}.") from None


def _parsed(word: str, value: str) -> Scalar:
    if word == "bool":
        return {"true": True, "false": False}[value]
    if word == "int":
        return int(value)
    if word == "float":
        if not math.isfinite(float(value)):
            raise ValueError(value)
        return float(value)
    return value
