"""A user's conversations, rendered so that nothing is lost in silence.

Templates skip what they do not expect, and disagree on how tool calls are passed. So each conversation is first
rendered with a mark in every text and call, which shows what the template keeps however it trims or escapes it. If
something is missing, the conversation is adapted to the other forms that templates want.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations, count, takewhile
from typing import Any, NamedTuple

from convert.chat import ChatTemplate, ChatTemplateError

Turn = dict[str, Any]
Adaptation = Callable[[list[Turn]], list[Turn]]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MARK = re.compile(r"Mark\d+Kram")
_MOST_ADAPTATIONS = 3  # at once
_CALL_MARK = "<|tool_call|>"


class LeftOutError(Exception):
    """The template renders a conversation without a part of it, which the message names."""


class _Part(NamedTuple):
    """Something that the rendering must have."""

    description: str
    position: int  # of its message
    is_beside_calls: bool = False
    stand_in: str | None = None  # which does as well as the mark


class ConversationRenderer:
    def __init__(self, source: str, keys: Mapping[str, Any]) -> None:
        self._template = ChatTemplate(source, keys)
        self._adaptations = [*_ADAPTATIONS]
        if f"{_CALL_MARK} followed by a JSON list" in source:
            self._adaptations.insert(0, _calls_in_the_content)

    def render(self, messages: list[Turn], tools: object) -> str:
        """As transformers' `apply_chat_template` does, wherever that keeps every text and call."""
        marked, parts = _marked(messages)
        refusals, losses = [], []
        for adapt in self._candidates(marked):
            try:
                missing = self._missing(marked, parts, tools, adapt)
                if not missing:
                    return self._template.conversation(adapt(messages), tools)
                losses.append(missing)
            except ChatTemplateError as error:
                refusals.append(error)
        if losses:
            raise LeftOutError(min(losses, key=len)[0].description)
        raise refusals[0]

    def _candidates(self, messages: list[Turn]) -> Iterator[Adaptation]:
        """The adaptations to try, alone and combined. Those that change least come first."""
        yield list  # no change
        useful = [adapt for adapt in self._adaptations if adapt(messages) != messages]
        for number in range(1, _MOST_ADAPTATIONS + 1):
            yield from map(_in_turn, combinations(useful, number))

    def _missing(self, marked: list[Turn], parts: Mapping[str, _Part], tools: object, adapt: Adaptation) -> list[_Part]:
        text = self._template.conversation(adapt(marked), tools)
        # Python's spelling of a mapping is not the JSON that the template meant to print.
        found = set(_MARK.findall(text)) - set(re.findall(rf"'({_MARK.pattern})': '", text))
        missing = {
            mark: part
            for mark, part in parts.items()
            if mark not in found and not (part.stand_in and part.stand_in in text)
        }
        if missing and all(part.is_beside_calls for part in missing.values()):
            # The Harmony format takes such text for reasoning, and drops it once an answer follows.
            mark, part = next(iter(missing.items()))
            with suppress(ChatTemplateError):
                if mark in self._template.conversation(adapt(marked[: part.position + 1]), tools):
                    return []
        return list(missing.values())


def compares_roles_with(source: str, role: str) -> bool:
    return role in re.findall(r"""role['"\]]*\s*==\s*['"](\w+)""", source)


def _in_turn(adaptations: Sequence[Adaptation]) -> Adaptation:
    def adapt_all(messages: list[Turn]) -> list[Turn]:
        for adapt in adaptations:
            messages = adapt(messages)
        return messages

    return adapt_all


def _marked(messages: list[Turn]) -> tuple[list[Turn], dict[str, _Part]]:
    """The messages with a unique mark in each text and call, and the part that each mark stands for."""
    parts: dict[str, _Part] = {}

    def mark(part: _Part) -> str:
        name = f"Mark{len(parts)}Kram"
        parts[name] = part
        return name

    def marked_call(call: Turn, place: str, index: int) -> Turn:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        description = f"the call of {name!r:.50} in {place}"
        name += mark(_Part(description, index, stand_in=call.get("id")))  # some templates show the name only in the id
        added = mark(_Part(description, index))
        arguments = arguments + added if isinstance(arguments, str) else arguments | {added: "x"}
        return _with_function(call, name=name, arguments=arguments)

    marked = []
    for index, given in enumerate(messages):
        message, text = dict(given), given["content"]
        place = f"message {index + 1}, whose role is {given['role']!r:.50}"
        if text.strip():
            part = _Part(f"the text of {place}", index, is_beside_calls="tool_calls" in given)
            # An answer may start with reasoning, which templates drop on purpose.
            start = "" if given["role"] == "assistant" else mark(part)
            message["content"] = start + text + mark(part)
        if "tool_calls" in given:
            message["tool_calls"] = [marked_call(call, place, index) for call in given["tool_calls"]]
        marked.append(message)
    return marked, parts


def _with_function(call: Turn, **changes: Any) -> Turn:
    return call | {"function": call["function"] | changes}


def _for_calling_turns(change: Callable[[Turn], Turn]) -> Adaptation:
    return lambda messages: [change(each) if "tool_calls" in each else each for each in messages]


def _without(message: Turn, *names: str) -> Turn:
    return {name: value for name, value in message.items() if name not in names}


def _json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@_for_calling_turns
def _arguments_as_strings(message: Turn) -> Turn:
    """For templates that join the arguments to a string."""
    calls = [_with_function(call, arguments=_json(call["function"]["arguments"])) for call in message["tool_calls"]]
    return message | {"tool_calls": calls}


@_for_calling_turns
def _null_beside_calls(message: Turn) -> Turn:
    """Some templates look for calls only where the content is null."""
    return message | {"content": message["content"] or None}


@_for_calling_turns
def _text_in_place_of_reasoning(message: Turn) -> Turn:
    """The Harmony format has room for only one of them beside a call."""
    return _without(message, *REASONING_FIELDS) if message["content"] else message


@_for_calling_turns
def _calls_in_the_content(message: Turn) -> Turn:
    """Some templates tell the model how to write calls, and leave them to the content."""
    calls = _json([call["function"] for call in message["tool_calls"]])
    return _without(message, "tool_calls") | {"content": f"{message['content']}{_CALL_MARK}{calls}"}


def _turns_with_results(messages: list[Turn]) -> Iterator[tuple[Turn, list[Turn]]]:
    """Each message, and the results that follow it if it has calls."""
    index = 0
    while index < len(messages):
        message = messages[index]
        calls = message.get("tool_calls", ())
        following = messages[index + 1 : index + 1 + len(calls)]
        results = list(takewhile(lambda each: each["role"] == "tool", following))
        order = {call.get("id"): number for number, call in enumerate(calls)}
        yield message, sorted(results, key=lambda result: order.get(result.get("tool_call_id"), 0))
        index += 1 + len(results)


def _with_ids(id_of: Callable[[str, int], str]) -> Adaptation:
    """Give each call and its result a new id, made from the function's name and the call's number."""

    def adapt(messages: list[Turn]) -> list[Turn]:
        adapted, numbers = [], count()
        for message, results in _turns_with_results(messages):
            calls = [
                each | {"id": id_of(each["function"]["name"], next(numbers))} for each in message.get("tool_calls", ())
            ]
            adapted.append(message | {"tool_calls": calls} if calls else message)
            adapted += (result | {"tool_call_id": call["id"]} for call, result in zip(calls, results, strict=False))
        return adapted

    return adapt


def _one_call_in_a_turn(messages: list[Turn]) -> list[Turn]:
    """For templates that take one call at a time. Each call is followed by its result."""
    adapted = []
    for message, results in _turns_with_results(messages):
        if "tool_calls" not in message:
            adapted.append(message)
        for number, call in enumerate(message.get("tool_calls", ())):
            turn = {"role": message["role"], "content": ""} if number else message
            adapted += [turn | {"tool_calls": [call]}, *results[number : number + 1]]
    return adapted


def _one_system_message(messages: list[Turn]) -> list[Turn]:
    """Many templates read only the first, and OpenAI's `developer` often follows a `system`."""
    leading = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    if len(leading) < 2:
        return messages
    return [leading[0] | {"content": "\n\n".join(each["content"] for each in leading)}, *messages[len(leading) :]]


_ADAPTATIONS = (
    _arguments_as_strings,
    _one_call_in_a_turn,
    _with_ids(lambda name, number: f"functions.{name}:{number}"),  # for templates that show the name only in the id
    _with_ids(lambda _, number: f"call{number:05}"),  # Mistral wants nine letters and digits
    _text_in_place_of_reasoning,
    _null_beside_calls,
    _one_system_message,
)
