"""Regular expressions matched without backtracking, so that none can take exponential time.

An expression is parsed into a step, which takes all positions where it may start and gives all where it may end.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

Step = Callable[[str, set[int]], set[int]]

_REPEAT = re.compile(r"(?:[*+?]|\{(?:\d+|\d*,\d*)\})[?+]?")
_TOKEN = re.compile(
    rf"\\(?:x..|u....|U.{{8}}|N\{{.*?\}}|.)|\[\^?+\]?+(?:\\.|[^\]])*\]|\((?:\?(?:P<\w+>|<?.))?|{_REPEAT.pattern}|.",
    re.DOTALL,
)
_GROUP = re.compile(r"\((\?(:|P<\w+>|<?[=!]))?")
_LITERAL = re.compile(r"\w|\\\W")
_BOUNDS = {"*": "0,", "+": "1,", "?": "0,1"}
_COST_OF_A_STEP = 20  # in searches for a substring


class ExpressionError(Exception):
    """The message continues the words "the expression"."""


@dataclass
class Budget:
    """Work that is counted, so that the outcome does not depend on the machine."""

    left: int

    def spend(self, amount: int) -> None:
        self.left -= amount
        if self.left < 0:
            raise ExpressionError("takes too much work to match")


class Expression:
    """It raises ExpressionError for what is no expression, or needs backtracking."""

    def __init__(self, pattern: str, budget: Budget) -> None:
        self._budget = budget
        tokens = _TOKEN.findall(pattern)
        self._unread = tokens[::-1]
        try:
            re.compile(pattern)
            self._step = self._alternatives()
        except (re.error, OverflowError, RecursionError) as error:
            raise ExpressionError(f"is not valid ({error})") from None
        self.required_text = _required_text(tokens)

    def matches_to_the_end(self, text: str, starts: set[int]) -> bool:
        return len(text) in self._step(text, starts)

    def _alternatives(self) -> Step:
        sequences: list[list[Step]] = [[]]
        while self._unread and (token := self._unread.pop()) != ")":
            if token == "|":
                sequences.append([])
            elif _REPEAT.fullmatch(token):
                sequences[-1].append(partial(self._repeat, sequences[-1].pop(), *_bounds(token)))
            else:
                sequences[-1].append(self._item(token))
        return partial(self._any_of, sequences)

    def _item(self, token: str) -> Step:
        if re.fullmatch(r"\\\d", token) or (token.startswith("(") and not _GROUP.fullmatch(token)):
            raise ExpressionError(f"uses {token}, which is not supported")
        if not token.startswith("("):
            return partial(self._atom, re.compile(token))
        inner = self._alternatives()
        return partial(self._look_around, inner, token) if token.endswith(("=", "!")) else inner

    def _atom(self, atom: re.Pattern[str], text: str, starts: set[int]) -> set[int]:
        self._budget.spend(_COST_OF_A_STEP + 4 * len(starts))
        return {match.end() for start in starts if (match := atom.match(text, start))}

    def _any_of(self, sequences: list[list[Step]], text: str, starts: set[int]) -> set[int]:
        self._budget.spend(_COST_OF_A_STEP * len(sequences) + sum(map(len, sequences)))
        ends: set[int] = set()
        for steps in sequences:
            reached = starts
            for step in steps:
                if reached:
                    reached = step(text, reached)
            ends |= reached
        return ends

    def _repeat(self, step: Step, least: int, most: int | None, text: str, starts: set[int]) -> set[int]:
        for _ in range(min(least, len(text) + 1)):  # further rounds could only match the empty text
            starts = step(text, starts)
        ends, newest = set(starts), starts
        for _ in range(len(text) if most is None else most - least):
            if not (newest := step(text, newest) - ends):
                break
            ends |= newest
        return ends

    def _look_around(self, step: Step, opening: str, text: str, starts: set[int]) -> set[int]:
        if "<" in opening:
            found = starts & step(text, set(range(len(text) + 1)))
        else:
            found = {start for start in starts if step(text, {start})}
        return starts - found if opening.endswith("!") else found


def _bounds(token: str) -> tuple[int, int | None]:
    if token[1:].endswith("+"):
        raise ExpressionError(f"uses {token}, which is not supported")
    least, comma, most = _BOUNDS.get(token[0], token.strip("{}?")).partition(",")
    if not comma:
        return int(least), int(least)
    return int(least or 0), int(most) if most else None


def _required_text(tokens: list[str]) -> str:
    """Text that every match holds. Text with a number is preferred, since numbers tell modules apart."""
    runs, depth = [""], 0
    for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
        depth += token.startswith("(") - (token == ")")
        if token == "|" and not depth:
            return ""
        if not depth and _LITERAL.fullmatch(token) and not _REPEAT.fullmatch(following):
            runs[-1] += token[-1]
        else:
            runs.append("")
    return max(runs, key=lambda run: (sum(map(str.isdigit, run)), len(run)))
