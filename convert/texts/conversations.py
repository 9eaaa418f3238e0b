"""JSONL files of conversations, rendered with a model's chat template."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from gguf import Keys

from convert.chat import ChatTemplate, ChatTemplateError
from convert.errors import InputError

MAX_LINE_CHARACTERS = 2**24
_SHARE_GPT_ROLES = {"human": "user", "gpt": "assistant"}
_FORM = 'Each line must be like {"messages": [{"role": "user", "content": "..."}]} or {"text": "..."}.'


def is_conversations(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def rendered_conversations(file: TextIO, path: Path, keys: Mapping[str, Any]) -> Iterator[str]:
    template = None
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        record = _record(line, place)
        if (messages := _messages(record)) is None:
            if not isinstance(text := record.get("text"), str):
                raise InputError(f"{place} holds no conversation. {_FORM}")
        elif Keys.Tokenizer.CHAT_TEMPLATE not in keys:
            raise InputError(
                f"{path} holds conversations, and the model has no chat template. Give one with --chat-template, or "
                "use plain text."
            )
        else:
            try:
                template = template or ChatTemplate(keys[Keys.Tokenizer.CHAT_TEMPLATE], keys)
                text = template.conversation(messages, record.get("tools"))
            except ChatTemplateError as error:
                raise InputError(f"{place}: the chat template refuses it ({error}). Correct or remove it.") from None
        yield text.encode(errors="replace").decode()  # JSON can spell half of a character


def _record(line: str, place: str) -> dict[str, Any]:
    if len(line) > MAX_LINE_CHARACTERS:
        raise InputError(f"{place} is longer than {MAX_LINE_CHARACTERS:,} characters. Split or remove it.")
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is not JSON ({error!s:.100}). {_FORM}") from None
    return record if isinstance(record, dict) else {"messages": record}


def _messages(record: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    listed = record.get("messages") or record.get("conversations")
    if not isinstance(listed, list) or not all(isinstance(message, dict) for message in listed):
        return None
    messages = list(map(_from_share_gpt, listed))
    return messages if all("role" in message for message in messages) else None


def _from_share_gpt(message: dict[str, Any]) -> dict[str, Any]:
    if "role" in message or not isinstance(speaker := message.get("from"), str):
        return message
    return {"role": _SHARE_GPT_ROLES.get(speaker, speaker), "content": message.get("value")}
