"""The text `builtin`: one to calibrate on, and another to evaluate on. Both are model-written.

Each file holds records of one kind, as a data set's are. A record is a text or a conversation.
"""

import hashlib
import json
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from convert.texts.files import Record
from convert.texts.records import Conversation


def _files(purpose: str) -> list[Path]:
    return sorted(Path(__file__).with_name(purpose).glob("*.toml"))


def records(purpose: str) -> Iterator[Record]:
    """The kinds are spread evenly, so that the text's start is a fair sample of all of it."""
    placed = []
    for path in _files(purpose):
        own = tomllib.loads(path.read_text(encoding="utf-8"))["records"]
        for number, value in enumerate(own):
            placed.append(((number + 0.5) / len(own), Record(f"{path.name}, record {number + 1}", value)))
    return (record for _, record in sorted(placed, key=lambda each: each[0]))


def digest(purpose: str) -> str:
    return hashlib.sha256("".join(path.read_text(encoding="utf-8") for path in _files(purpose)).encode()).hexdigest()


def with_reasoning_as_content(conversation: Conversation) -> Conversation:
    """For a template that drops reasoning. Only the last message has any."""
    *earlier, last = conversation.messages
    said = {"role": last["role"], "content": last["reasoning"] + "\n" + last["content"]}
    return replace(conversation, messages=[*earlier, said])


def as_plain_text(conversation: Conversation) -> str:
    """For a model whose template cannot take it, or which has none."""
    turns = [f"Tools: {json.dumps(conversation.tools, ensure_ascii=False)}"] if conversation.tools else []
    for message in conversation.messages:
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
        said = filter(None, [message.get("reasoning"), message["content"], *calls])
        turns.append(f"{message['role'].capitalize()}: " + "\n".join(each.strip() for each in said))
    return "\n\n".join(turns) + "\n\n"
