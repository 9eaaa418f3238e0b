"""One text as token ids, whether it is plain or a data set's records."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from gguf import Keys

from convert.arrays import Array
from convert.chat import ChatTemplateError
from convert.chat.conversations import ConversationRenderer, LeftOutError, compares_roles_with
from convert.errors import InputError
from convert.fileio import valid_utf8
from convert.remarks import Remarks
from convert.specs.values import Text
from convert.texts import builtin, files
from convert.texts.files import Record
from convert.texts.records import Conversation, FormError, parse_record

Encode = Callable[[str, bool], list[int]]  # a text, and whether special tokens in it count as such
Part = AbstractContextManager[files.PlainText | Iterator[Record]]  # which is opened as it is entered

_UP_TO_LAST_WORD = re.compile(r".*\w(?=\s)", re.DOTALL)
_LEAD = "1"  # stands for the text before a piece, so that the piece does not count as the start of one

_TOLERATED_EMPTY = 20  # conversations, or half of all records if that is more


def parts_of(text: Text, remarks: Remarks, *, for_calibrating: bool) -> list[Part]:
    """The files that a text is made of. None is opened yet."""
    if text.is_builtin:
        return [nullcontext(builtin.records("calibration" if for_calibrating else "evaluation"))]
    if not text.dataset:
        return [files.contents(files.File(str(text), lambda: text.location.open("rb")))]
    from convert.texts.hub import dataset_files  # here, since huggingface_hub is slow to import

    return list(map(files.contents, dataset_files(text.dataset, remarks, for_calibrating=for_calibrating)))


class Reader:
    """One text, which is read and tokenised only as far as its chunks are taken."""

    def __init__(
        self, text: Text, parts: Sequence[Part], encode: Encode, keys: Mapping[str, Any], bos: int | None
    ) -> None:
        self.name = str(text)
        self._parts, self._encode, self._bos = parts, encode, bos
        self.records = (_BuiltinRenderer if text.is_builtin else _RecordRenderer)(self.name, keys)
        self.is_plain = False
        self._tokens = 0

    def chunks(self, context: int) -> Generator[Array]:
        """The text's whole chunks. A text that has none is refused."""
        pending: list[int] = []
        has_chunks = False
        for ids in self._ids():
            pending += ids
            if whole := len(pending) // context * context:
                has_chunks = True
                yield from np.array(pending[:whole], np.int32).reshape(-1, context)
                del pending[:whole]
        if not self._tokens:
            raise InputError(f"{self.name} is empty. Give a file of text or conversations.")
        if not has_chunks:
            raise InputError(
                f"{self.name} is too short: it has {self._tokens:,} tokens, and one chunk takes {context:,}. Add text, "
                "or lower --context."
            )

    def _ids(self) -> Iterator[list[int]]:
        for part in self._parts:
            with part as found:
                if isinstance(found, files.PlainText):
                    self.is_plain = True
                    yield [] if self._bos is None else [self._bos]
                    yield from self._encoded(found.blocks, is_plain=True)
                else:
                    for text in map(self.records.text_of, found):
                        blocks = (text[start : start + files.BLOCK] for start in range(0, len(text), files.BLOCK))
                        yield from self._encoded(blocks, is_plain=False)

    def _encoded(self, blocks: Iterable[str], *, is_plain: bool) -> Iterator[list[int]]:
        """As in llama.cpp, plain text has no special tokens, and its last newline is dropped."""
        for number, piece in enumerate(_pieces(iter(blocks), "\n" if is_plain else "")):
            if number == 0:
                ids = self._encode(piece, not is_plain)
            else:
                ids = self._encode(_LEAD + piece, not is_plain)[len(self._encode(_LEAD, False)) :]
            self._tokens += len(ids)
            yield ids


def _pieces(blocks: Iterator[str], dropped_end: str) -> Iterator[str]:
    """The blocks, cut anew so that each ends with a word, where tokenizers cut anyway.

    A text is not tokenised whole, since a tokenizer takes some 250 bytes for each character.
    """
    text = next(blocks, "")
    for following in blocks:
        last_word = _UP_TO_LAST_WORD.match(text)
        cut = last_word.end() if last_word else len(text)
        yield text[:cut]
        text = text[cut:] + following
    if text := text.removesuffix(dropped_end):
        yield text


class _RecordRenderer:
    """The records of one data set as texts, conversations through the chat template. It counts what it skips."""

    def __init__(self, name: str, keys: Mapping[str, Any]) -> None:
        self._name, self._keys = name, keys
        self._source = keys.get(Keys.Tokenizer.CHAT_TEMPLATE)
        self._is_own_role = cache(partial(compares_roles_with, self._source or ""))
        self._records = self._empty_texts = self._empty_conversations = self._media = 0
        self._first_empty = ""

    def text_of(self, record: Record) -> str:
        self._records += 1
        try:
            found = parse_record(record.value, self._is_own_role)
            if isinstance(found, str):
                self._empty_texts += not found
                text = found
            else:
                text = self._rendered(found, record.place)
        except FormError as error:
            raise InputError(f"{record.place} {error}") from None
        except RecursionError:
            raise InputError(f"{record.place} is nested too deeply. Correct or remove it.") from None
        if not text:
            self._first_empty = self._first_empty or record.place
        return valid_utf8(text)  # JSON can spell half of a character

    def report(self, remarks: Remarks) -> None:
        """On the records that have been read."""
        if self._empty_conversations > max(_TOLERATED_EMPTY, self._records // 2):
            raise InputError(
                f"{self._name}: {self._empty_conversations:,} of the first {self._records:,} conversations are empty, "
                f"starting with {self._first_empty}. Check how the file was made, or remove them."
            )
        if empty := self._empty_conversations + self._empty_texts:
            kind = "record" if self._empty_texts else "conversation"
            remarks.note(f"skipped {empty:,} empty {kind}{'s' * (empty > 1)}, starting with {self._first_empty}")
        if self._media:
            remarks.note(f"{self._name}: only text is run, so {self._media:,} images or other media are left out")

    @cached_property
    def _renderer(self) -> ConversationRenderer:
        try:
            return ConversationRenderer(str(self._source), self._keys)
        except ChatTemplateError as error:
            raise InputError(f"the chat template is faulty ({error}). Give another with --chat-template.") from None

    def _rendered(self, conversation: Conversation, place: str) -> str:
        self._media += conversation.media
        if conversation.is_empty:
            self._empty_conversations += 1
            return ""
        if not self._source:
            if conversation.as_text:
                return conversation.as_text
            raise InputError(
                f"{self._name} holds conversations, and the model has no chat template. Give one with "
                "--chat-template, or use plain text."
            )
        advice = "Correct or remove it, or give another template with --chat-template."
        try:
            return self._renderer.render(conversation.messages, conversation.tools)
        except LeftOutError as error:
            raise InputError(f"{place}: the chat template leaves out {error}. {advice}") from None
        except ChatTemplateError as error:
            raise InputError(f"{place}: the chat template refuses it ({error}). {advice}") from None


class _BuiltinRenderer(_RecordRenderer):
    """Users cannot correct our text, so a conversation that the template refuses becomes plain text."""

    _plain = 0  # conversations

    def text_of(self, record: Record) -> str:
        text = super().text_of(record)
        return text + "\n" if "text" in record.value else text

    def report(self, remarks: Remarks) -> None:
        if self._plain and self._source:
            remarks.note(
                f"the chat template cannot take {self._plain} conversations of builtin, so they are plain text"
            )

    def _rendered(self, conversation: Conversation, place: str) -> str:
        try:
            text = super()._rendered(conversation, place)
            if conversation.messages[-1].get("reasoning", "").strip() not in text:
                text = super()._rendered(builtin.with_reasoning_as_content(conversation), place)
        except InputError:
            self._plain += 1
            return builtin.as_plain_text(conversation)
        return text
