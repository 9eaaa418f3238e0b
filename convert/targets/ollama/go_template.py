"""The outline of a chat template, written in the template language of Go, which Ollama runs."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from convert.chat import MONTHS
from convert.targets.ollama.outline import (
    DATE_MARK,
    END_OF_REASONING,
    STATES,
    STRIPPED,
    YESTERDAY,
    Outline,
    Systems,
    state_after,
)

Actions = list[str]  # each without its braces

_MONTH, _DAY = "slice currentDate 5 7", "slice currentDate 8 10"


def go_template(outline: Outline) -> str:
    """It gives what `Outline.prompt` does. Any role but the system's and the assistant's counts as the user's."""
    trims = sorted({*outline.trims.values(), _trim_of_answer(outline)})
    actions = [
        *(action for ends in trims for action in _define_trim(*ends)),
        '$state := "start"',
        "$continues := false",
        *_system_at_the_top(outline),
        "range $index, $message := .Messages",
        "$last := eq (len (slice $.Messages $index)) 1",
        '$continues = eq .Role "assistant"',
        "if $continues",
        *_message(outline, "assistant"),
        'else if ne .Role "system"',
        *_system_before_a_question(outline),
        *_message(outline, "user"),
        *_system_in_place(outline),
        "end",
        "end",
        "if not $continues",
        *_switch("$state", {state: _text(outline.ending(state)) for state in STATES}),
        "end",
    ]
    return "\n".join(_lines(actions))


def _system_in_place(outline: Outline) -> Actions:
    if outline.systems is not Systems.IN_PLACE:
        return []
    return ["else", *_unless_empty(outline, ".Content", _message(outline, "system"))]


def _system_at_the_top(outline: Outline) -> Actions:
    """It also finds the system message that is moved, if one is."""
    conditions = {
        Systems.ALL_AT_THE_TOP: "true",
        Systems.ALL_BEFORE_A_FINAL_QUESTION: "true",
        Systems.ONLY_IF_FIRST: "eq $index 0",
        Systems.EARLIEST_AT_THE_TOP: "not $found",
        Systems.LATEST_AT_THE_TOP: "true",
    }
    if outline.systems not in conditions:
        return []
    takes_all = outline.systems in (Systems.ALL_AT_THE_TOP, Systems.ALL_BEFORE_A_FINAL_QUESTION)
    search = [
        "$found := false",
        "$system := .System",
        "range $index, $message := .Messages",
        f'if and (eq .Role "system") ({conditions[outline.systems]})',
        "$found = true",
        *([] if takes_all else ["$system = .Content"]),
        "end",
        "end",
    ]
    return search if outline.systems is Systems.ALL_BEFORE_A_FINAL_QUESTION else search + _moved_system(outline)


def _system_before_a_question(outline: Outline) -> Actions:
    if outline.systems is not Systems.ALL_BEFORE_A_FINAL_QUESTION:
        return []
    return ["if $last", *_moved_system(outline), "end"]


def _moved_system(outline: Outline) -> Actions:
    turn = [*_turn(outline, "system", "$system", is_last=False), *_next_state("system")]
    return ["if $found", *_unless_empty(outline, "$system", turn), "end"]


def _unless_empty(outline: Outline, system: str, actions: Actions) -> Actions:
    return [f"if {system}", *actions, "end"] if outline.skips_empty_system else actions


def _message(outline: Outline, role: str) -> Actions:
    last, earlier = (_turn(outline, role, ".Content", is_last=is_last) for is_last in (True, False))
    return [*(last if last == earlier else ["if $last", *last, "else", *earlier, "end"]), *_next_state(role)]


def _turn(outline: Outline, role: str, content: str, *, is_last: bool) -> Actions:
    joints = {state: _text(outline.joint(state, role, is_last)) for state in STATES}
    left, right = outline.trim(role, is_last)
    printing = [_print(content, left, right)]
    if outline.after_reasoning and role == "assistant" and not is_last:
        printing = _without_reasoning(_print("$answer", *_trim_of_answer(outline)), otherwise=printing)
    return [*_switch("$state", joints), *printing]


def _print(content: str, left: str, right: str) -> str:
    name = _trim_name(left, right)
    return f'template "{name}" {content}' if name else content


def _without_reasoning(print_answer: str, otherwise: Actions) -> Actions:
    length = len(END_OF_REASONING)
    return [
        "$answer := .Content",
        "range $at := len .Content",
        f'if eq (printf "%.{length}s" (slice $message.Content $at)) "{END_OF_REASONING}"',
        f"$answer = slice (slice $message.Content $at) {length}",
        "end",
        "end",
        *("if ne $answer .Content", print_answer, "else", *otherwise, "end"),
    ]


def _trim_of_answer(outline: Outline) -> tuple[str, str]:
    """For an earlier answer that has lost its reasoning."""
    left, right = outline.trim("assistant", False)
    return outline.after_reasoning or left, right


def _next_state(role: str) -> Actions:
    return _switch("$state", {state: [f'$state = "{state_after(state, role)}"'] for state in STATES})


def _switch(value: str, cases: Mapping[str, Actions]) -> Actions:
    """The cases cover every value."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for case, actions in cases.items():
        groups[tuple(actions)].append(_constant(case))
    *tested, otherwise = groups
    if not tested:
        return list(otherwise)
    branches = []
    for number, body in enumerate(tested):
        branches += [f"{'else if' if number else 'if'} eq {value} {' '.join(groups[body])}", *body]
    return [*branches, "else", *otherwise, "end"]


def _trim_name(left: str, right: str) -> str:
    return "" if left == right == "nothing" else f"strip {left} and {right}"


def _define_trim(left: str, right: str) -> Actions:
    """Go's templates can neither trim nor subtract, but `len (slice $text n)` is the length less n."""
    if not (name := _trim_name(left, right)):
        return []
    cuts = []
    for width in (1, 2, 3):  # of a character in UTF-8
        cut = f"(len (slice $text {width}))"
        for kind, end, rest in ((left, f"0 {width}", width), (right, cut, f"0 {cut}")):
            if characters := [_constant(each) for each in STRIPPED[kind] if len(each.encode()) == width]:
                is_there = f"if and (ge (len $text) {width}) (eq (slice $text {end}) {' '.join(characters)})"
                cuts += [is_there, f"$text = slice $text {rest}", "continue", "end"]
    return [f'define "{name}"', "$text := .", "range len $text", *cuts, "break", "end", "$text", "end"]


def _text(text: str) -> Actions:
    """Pieces of text alternate with the names of parts of the date."""
    actions = []
    for number, piece in enumerate(text.split(DATE_MARK)):
        if number % 2 and (date := _date(piece)):
            actions += date
        elif piece:
            actions.append(_constant(piece))
    return actions


def _date(part: str) -> Actions:
    """Ollama gives the date only as YYYY-MM-DD."""
    names = {f"{number:02}": name for number, name in enumerate(MONTHS, start=1)}
    parts = {
        YESTERDAY: ["yesterdayDate"],
        "%F": ["currentDate"],
        "%D": [f'printf "%s/%s/%s" ({_MONTH}) ({_DAY}) (slice currentDate 2 4)'],
        "%Y": ["slice currentDate 0 4"],
        "%y": ["slice currentDate 2 4"],
        "%m": [_MONTH],
        "%d": [_DAY],
        "%B": _switch(f"({_MONTH})", {month: [_constant(name)] for month, name in names.items()}),
        "%b": _switch(f"({_MONTH})", {month: [_constant(name[:3])] for month, name in names.items()}),
        "%-m": [f'if lt ({_MONTH}) "10"', "slice currentDate 6 7", "else", _MONTH, "end"],
        "%-d": [f'if lt ({_DAY}) "10"', "slice currentDate 9 10", "else", _DAY, "end"],
        "%e": [f'if lt ({_DAY}) "10"', 'printf " %s" (slice currentDate 9 10)', "else", _DAY, "end"],
    }
    return parts.get(part, [])


def _constant(text: str) -> str:
    """A Go string, in which the text can neither act as a template nor end the Modelfile's quotes."""
    quoted = json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', "\\u0022")
    return '"' + "".join(each if each.isprintable() else _escaped(each) for each in quoted) + '"'


def _escaped(character: str) -> str:
    is_surrogate = "\ud800" <= character <= "\udfff"  # which Go refuses
    return "\\ufffd" if is_surrogate else f"\\U{ord(character):08x}"


def _lines(actions: Iterable[str]) -> Iterator[str]:
    """One action a line, indented. The dash drops the space before it."""
    depth = 0
    for action in actions:
        word = action.split(" ", 1)[0]
        if word in ("else", "end"):
            depth -= 1
        yield "  " * depth + "{{- " + action + " }}"
        if word in ("define", "else", "if", "range"):
            depth += 1
