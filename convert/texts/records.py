"""The forms that a data set's records come in, brought to one: messages as transformers' chat templates take them."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from convert.chat.conversations import REASONING_FIELDS, Turn

_LISTS_OF_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "input")
_PROMPT_ADDITIONS = ("input", "context")
_ANSWERS = ("output", "completion", "response", "answer")
_SYSTEM_PROMPTS = ("system", "system_prompt")
TOOLS = ("tools", "functions")
_TEXTS = ("text", "content")
FIELDS = {*_LISTS_OF_MESSAGES, *_PROMPTS, *_PROMPT_ADDITIONS, *_ANSWERS, *_SYSTEM_PROMPTS, *TOOLS, *_TEXTS, "history"}

_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "claude", "model", "bot", "chatbot", "ai"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "tool_result", "ipython"),
    "call": ("function_call", "tool_call"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_SPEAKER_FIELDS = ("role", "from")
_CONTENT_FIELDS = ("content", "value", "text", "refusal")
_CALL_FIELDS = ("tool_calls", "function_call")
_LABELS = ("name", "id", "tool_call_id")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA_PARTS = ("image", "audio", "video", "file")


class FormError(Exception):
    """A record that cannot be understood. The message goes on from the record's place."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Turn]
    tools: list[Any] | None
    as_text: str | None  # what stands for it where the model has no chat template
    media: int  # the images and the like that were left out

    @property
    def is_empty(self) -> bool:
        said = (each for each in self.messages if each["role"] != "system")
        return not any(each["content"].strip() or each.keys() & {"tool_calls", *REASONING_FIELDS} for each in said)


def no_text_in(fields: Iterable[str]) -> str:
    found = ", ".join(fields)
    return (
        f"holds no conversation or text{f' (it has {found:.200})' if found else ''}. A record needs `messages`, "
        "`conversations`, `instruction` and `output`, `prompt` and `completion`, or `text`."
    )


def is_message(value: object) -> bool:
    if not isinstance(value, dict) or value.keys() & {*_LISTS_OF_MESSAGES, *_PROMPTS}:
        return False
    fields = _lowered(value)
    speaker = _first(fields, _SPEAKER_FIELDS)
    return isinstance(speaker, str) and (speaker.lower() in _ROLES or "text" not in fields)


def parse_record(record: Any, is_own_role: Callable[[str], bool]) -> Conversation | str:
    """A conversation or a text. `is_own_role` tells the roles that the chat template treats in a way of its own."""
    if isinstance(record, str):
        return record
    if record is None or isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict) or is_message(record):
        raise FormError(no_text_in(record if isinstance(record, dict) else ()))
    fields = _lowered(record)
    text: str | None = next((fields[name] for name in _TEXTS if isinstance(fields.get(name), str)), None)
    turns = _list_of(_first(fields, _LISTS_OF_MESSAGES), "messages") or _exchange(fields)
    if not turns and text is not None:
        return text
    if not turns and _holds_something_else(fields):
        raise FormError(no_text_in(record))
    if text is None and isinstance(fields.get("prompt"), str) and isinstance(fields.get("completion"), str):
        text = fields["prompt"] + fields["completion"]
    reader = _MessageReader(is_own_role)
    messages = [reader.message(turn, number) for number, turn in enumerate(turns, 1)]
    if (system := _first(fields, _SYSTEM_PROMPTS)) and messages and messages[0]["role"] != "system":
        messages.insert(0, reader.message({"role": "system", "content": system}, 0))
    return Conversation(_with_calls_joined(messages), _tools(_first(fields, TOOLS)), text, reader.media)


def _holds_something_else(fields: Mapping[str, Any]) -> bool:
    """Whether a record without messages or text is of an unknown form, and not just empty."""
    known = [value for name, value in fields.items() if name in FIELDS and name not in (*_SYSTEM_PROMPTS, *TOOLS)]
    return any(known or fields.values())


def _exchange(fields: Mapping[str, Any]) -> list[Any]:
    """Alpaca's form, put together as LLaMA-Factory does it, and TRL's prompt with completion."""
    prompt, answer = _first(fields, _PROMPTS), _first(fields, _ANSWERS)
    if isinstance(prompt, list):
        turns = prompt
    elif fields.keys() & _PROMPTS and fields.keys() & _ANSWERS and (prompt, answer) != (None, None):
        turns = []
        for pair in _list_of(fields.get("history"), "history"):
            is_pair = isinstance(pair, list) and len(pair) == 2
            turns += [_turn("user", pair[0]), _turn("assistant", pair[1])] if is_pair else [pair]
        addition = _first(fields, [name for name in _PROMPT_ADDITIONS if fields.get(name) != prompt])
        turns.append(_turn("user", prompt if addition is None else f"{_as_text(prompt)}\n{_as_text(addition)}"))
    else:
        return []
    if isinstance(answer, list) and all(map(is_message, answer)):
        return [*turns, *answer]
    return turns if answer is None else [*turns, _turn("assistant", _as_text(answer))]


def _turn(role: str, content: Any) -> Turn:
    return {"role": role, "content": content}


class _MessageReader:
    def __init__(self, is_own_role: Callable[[str], bool]) -> None:
        self._is_own_role = is_own_role
        self.media = 0

    def message(self, turn: Any, number: int) -> Turn:
        """Its content is a string. A field that is null or empty is absent, since templates ask `is defined`."""
        turn = _parsed(turn)
        fields = _lowered(turn) if isinstance(turn, dict) else {}
        if not isinstance(speaker := _first(fields, _SPEAKER_FIELDS), str):
            raise FormError(f"holds no conversation: message {number} has no `role` or `from`. Correct or remove it.")
        role = _ROLES.get(speaker.strip().lower().replace("-", "_"), speaker)
        content, reasoning = _first(fields, _CONTENT_FIELDS), _first(fields, REASONING_FIELDS)
        calls = _first(fields, _CALL_FIELDS)
        read = (*_SPEAKER_FIELDS, *_CONTENT_FIELDS, *_CALL_FIELDS, *REASONING_FIELDS)
        others = {name: value for name, value in turn.items() if name.lower() not in read and value is not None}
        unread = [name for name, value in others.items() if name not in _LABELS and isinstance(value, str | list)]
        if unread and not (fields.keys() & _CONTENT_FIELDS or calls or reasoning):
            raise FormError(f"has no `content` in message {number}. If its text is in `{unread[0]:.50}`, rename that.")
        if role == "call":
            content, calls = _text_and_calls(content, number)
        is_kept = role in ("system", "tool") and self._is_own_role(speaker)
        message = _turn(speaker if is_kept else role, "") | others
        if role == "tool" and not _are_parts(content):
            message["content"] = _as_text(content)
        else:
            message["content"], reasoning_in_parts = self._texts(content, number)
            reasoning = reasoning or reasoning_in_parts
        if reasoning and isinstance(reasoning, str):
            message |= dict.fromkeys(REASONING_FIELDS, reasoning)  # each template reads one of them
        if listed := _list_of(calls, "tool_calls"):
            message["tool_calls"] = [_call(each, number) for each in listed]
        return message

    def _texts(self, content: Any, number: int) -> tuple[str, str]:
        """What is said, and the reasoning before it."""
        said, reasoning = [], []
        for part in content if isinstance(content, list) else [content]:
            if not isinstance(part, dict):
                said.append(_as_text(part))
            elif (kind := str(part.get("type") or "text")) in REASONING_FIELDS:
                reasoning.append(_as_text(_first(part, (kind, "text"))))
            elif kind in _TEXT_PARTS and part.keys() & _CONTENT_FIELDS:
                said.append(_as_text(_first(part, _CONTENT_FIELDS)))
            elif any(medium in kind for medium in _MEDIA_PARTS):
                self.media += 1
            elif "type" not in part:  # a structured answer
                said.append(_as_text(part))
            elif kind not in _TEXT_PARTS:
                raise FormError(f"has a part of type {kind!r:.50} in message {number}. Write it as OpenAI's API does.")
        return "".join(said), "".join(reasoning)


def _are_parts(content: Any) -> bool:
    """A tool may also answer with a list of its own."""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return False
    return any(part.get("type") in _TEXT_PARTS and "text" in part for part in content)


def _text_and_calls(content: Any, number: int) -> tuple[str, Any]:
    """ShareGPT's calls are JSON in the place of the text, where reasoning may come before them."""
    text = ""
    if isinstance(content, str):
        reasoning, end, content = content.rpartition("</think>")
        text = reasoning + end
        content = _parsed(content.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"))
    if isinstance(content, str) and content:
        raise FormError(f"has a call in message {number} that is not JSON. Correct or remove it.")
    return text, content


def _with_calls_joined(messages: list[Turn]) -> list[Turn]:
    """ShareGPT gives calls a turn of their own, which belongs to what the assistant has just said."""
    joined: list[Turn] = []
    for message in messages:
        if message["role"] != "call":
            joined.append(message)
        elif joined and joined[-1]["role"] == "assistant" and "tool_calls" in message and not message["content"]:
            joined[-1]["tool_calls"] = [*joined[-1].get("tool_calls", ()), *message["tool_calls"]]
        else:
            joined.append(message | {"role": "assistant"})
    return joined


def _call(given: Any, number: int) -> dict[str, Any]:
    """With its arguments as a mapping, unless they are not JSON, as happens in what models write."""
    call = _parsed(given)
    function = _parsed(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise FormError(f"has a tool call without a `name` in message {number}. Correct or remove it.")
    arguments = _parsed(_parsed(_first(function, ("arguments", "parameters", "args"))))  # some are encoded twice
    if not isinstance(arguments, dict):
        arguments = _as_text(arguments) if arguments else {}
    identity = {"id": str(call["id"])} if call.get("id") is not None else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tools(given: Any) -> list[Any] | None:
    """The legacy `functions`, and ShareGPT's tools, lack the wrapper that templates expect."""
    tools = []
    for tool in map(_parsed, _list_of(given, "tools")):
        if not isinstance(tool, dict):
            raise FormError("has `tools` that are not JSON schemas of functions. Correct or remove them.")
        if "name" in tool and "function" not in tool:
            tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
        if isinstance(function := tool.get("function"), dict) and isinstance(function.get("parameters"), str):
            tool = tool | {"function": function | {"parameters": _parsed(function["parameters"])}}
        tools.append(tool)
    return tools or None


def _list_of(given: Any, name: str) -> list[Any]:
    """Tables often hold a list as a string of JSON."""
    value = _parsed(given)
    if isinstance(value, dict):
        return [value]
    if value and not isinstance(value, list) and str(value).strip():
        raise FormError(f"has `{name}` that are neither a list nor JSON. Correct or remove them.")
    return value if isinstance(value, list) else []


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _first(fields: Mapping[str, Any], names: Iterable[str]) -> Any:
    """The first of these fields that is filled, or None."""
    return next((fields[name] for name in names if fields.get(name) not in (None, "", [])), None)


def _lowered(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name.lower(): value for name, value in fields.items()}
