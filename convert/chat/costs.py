"""What a template's values and operations cost, in a unit of about one character of text.

Work is counted and not timed, so a template passes or fails alike on every machine. Whatever can cost more than
reading its operands is priced before it runs.
"""

import copy
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MethodType
from typing import Any

from jinja2.runtime import LoopContext
from jinja2.utils import Namespace

STEP = 16  # an item of a list, or a node of the template
_DEEPEST_VALUE = 32
_LIST_ITERATOR: type = type(iter([]))

# Filters, methods and functions whose work grows only as their operands do. Those that they call are priced in turn.
_LINEAR = {
    *("abs", "attr", "capitalize", "casefold", "copy", "count", "cycle", "d", "default", "dict", "e", "endswith"),
    *("escape", "find", "first", "float", "get", "index", "int", "items", "keys", "last", "length", "lower", "map"),
    *("namespace", "partition", "raise_exception", "range", "reject", "rejectattr", "removeprefix", "removesuffix"),
    *("safe", "select", "selectattr", "split", "splitlines", "startswith", "string", "truncate", "upper", "values"),
    *("changed", "next", "test"),
}
_SCANNING = {"lstrip", "rfind", "rindex", "rpartition", "rsplit", "rstrip", "strip", "trim"}
_QUADRATIC = {"decode", "encode", "fromkeys", "round", "striptags", "sum", "unescape", "unique", "urlize", "wordwrap"}


class LimitError(Exception):
    """The template wants more time or memory than any sane one does."""


def size_of(value: object, largest: float = math.inf) -> int:
    """About the length of a value when it is printed. A part counts as often as it occurs.

    What a template has built is first measured against a `largest`, since it may have any number of parts.
    """
    size, pending = 0, [(value, 0)]
    while pending:
        each, depth = pending.pop()
        size += STEP
        if isinstance(each, str | bytes):
            size += len(each)
        elif isinstance(each, int):
            size += each.bit_length() ** 2 // 64  # as the time to divide or print it grows
        elif isinstance(each, range):
            size += len(each) * max(STEP, size_of(max(abs(each.start), abs(each.stop))) - STEP)
        else:
            pending += ((part, depth + 1) for part in _parts(each))
        if size + STEP * len(pending) > largest or depth > _DEEPEST_VALUE:
            raise LimitError("it builds a value that is too large")
    return size


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, Namespace):
        value = value._Namespace__attrs
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, LoopContext):
        return [range(value.length)]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, _LIST_ITERATOR):
        return list(copy.copy(value))  # type: ignore[call-overload,no-any-return]
    return value if isinstance(value, Collection) else ()


def operator_cost(operator: str, left: Any, right: Any) -> int:
    """The price of arithmetic, beyond reading its operands."""
    if operator == "**" and isinstance(left, int) and isinstance(right, int) and abs(left) > 1:
        return (left.bit_length() * max(right, 0)) ** 2 // 64
    if operator == "*":
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, Sequence) and isinstance(times, int):
                return (size_of(repeated) - STEP) * max(times, 0)
    if operator == "%" and isinstance(left, str | bytes):
        return _printf_cost(str(left), right if isinstance(right, tuple) else (right,))
    return 0


def call_cost(name: str, operands: Sequence[Any]) -> int:
    """The price of a filter or a method, beyond reading its operands. The first of those is what it works on."""
    if name in _LINEAR or not operands:
        return 0
    subject, *arguments = operands
    size, others = size_of(subject), [size_of(each) - STEP for each in arguments]
    if name == "format":
        return _printf_cost(str(subject), arguments)
    if name == "join":
        items = len(subject) if isinstance(subject, Collection) else size // STEP
        return items * (STEP + sum(others))
    if name == "replace" and isinstance(subject, str) and len(arguments) == 2:
        texts = list(map(str, arguments))  # in either order, since a filter takes them by name too
        return max(subject.count(old) * len(new) for old, new in (texts, texts[::-1]))
    if name in _SCANNING:
        return size * sum(others)
    # Any argument may be a width or a text that is repeated for each part of the subject.
    growth = sum(others) + _numbers(arguments)
    return (size + growth) ** 2 if name in _QUADRATIC else size * (2 * STEP + growth)


def widths_in(specification: str) -> int:
    """The most that the numbers in a format's specification can pad a value to."""
    return sum(map(int, re.findall(r"\d+", specification)))


def _printf_cost(format_: str, arguments: Sequence[object]) -> int:
    specifications = " ".join(re.findall(r"[%)][-+ #.*\d]*", format_))
    starred = _numbers(arguments) if "*" in specifications else 0
    return format_.count("%") * size_of(arguments) + widths_in(specifications) + starred


def _numbers(values: Iterable[object]) -> int:
    return sum(abs(value) for value in values if isinstance(value, int))
