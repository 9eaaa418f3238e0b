"""`rank_pattern` and `alpha_pattern`: the first key that matches the end of a module's name decides.

As in PEFT, a key is a regular expression, and its match starts where the name does or after a dot. Most keys are just
names, of which there may be one per expert matrix, so those are looked up in an index.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from convert.errors import InputError
from convert.lora.expressions import Budget, Expression, ExpressionError

T = TypeVar("T")

_NAME = re.compile(r"(?P<start>\^?\.\*|\^|)(?P<name>(?:\w|\\?\.)+)\$?")
_WORK_AT_FIRST = 100_000_000
_WORK_PER_MODULE = 5_000


@dataclass(frozen=True)
class _Form:
    """What the keys in one part of the index share."""

    start: str  # "^", ".*" or nothing
    length: int
    wildcards: tuple[int, ...]  # a dot without a backslash matches any character

    def spelling(self, path: str) -> str | None:
        """The key of this form that would match."""
        first = len(path) - self.length
        may_start_here = self.start == ".*" or (not self.start and path[first - 1] == ".")
        if first and not may_start_here:
            return None
        characters = list(path[first:])
        for position in self.wildcards:
            characters[position] = "."
        return "".join(characters)


class PatternTable(Generic[T]):
    def __init__(self, table: Mapping[str, T], default: T, where: str) -> None:
        """`where` names the file and the setting in messages."""
        self._keys, self._values, self._where = list(table), [*table.values(), default], where
        self._budget = Budget(_WORK_AT_FIRST)
        self._names: dict[_Form, dict[str, int]] = {}
        self._expressions: list[tuple[int, Expression]] = []
        for number, key in enumerate(table):
            if match := _NAME.fullmatch(key):
                characters = re.findall(r"\\?.", match["name"])
                wildcards = tuple(position for position, each in enumerate(characters) if each == ".")
                form = _Form(match["start"][-2:], len(characters), wildcards)
                self._names.setdefault(form, {}).setdefault(match["name"].replace("\\", ""), number)
            else:
                with self._blaming(number):
                    self._expressions.append((number, Expression(key, self._budget)))

    def value_for(self, path: str) -> T:
        first = min(self._matching_names(path), default=len(self._keys))
        with self._blaming(0):
            self._budget.spend(len(self._expressions) + 10 * len(self._names) - _WORK_PER_MODULE)
        for number, expression in self._expressions:
            if number < first and expression.required_text in path:
                starts = {0, *(dot.end() for dot in re.finditer(r"\.", path))}
                with self._blaming(number):
                    if expression.matches_to_the_end(path, starts):
                        return self._values[number]
        return self._values[first]

    def _matching_names(self, path: str) -> Iterator[int]:
        for form, numbers in self._names.items():
            if form.length <= len(path) and (spelling := form.spelling(path)) and spelling in numbers:
                yield numbers[spelling]

    @contextmanager
    def _blaming(self, number: int) -> Iterator[None]:
        try:
            yield
        except ExpressionError as error:
            raise InputError(
                f"{self._where}: the regular expression {self._keys[number]!r:.80} {error}. "
                "Write the modules' names in its place."
            ) from None
