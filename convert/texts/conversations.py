"""The records of one data set as texts, with the model's chat template for those that are conversations."""

from collections.abc import Mapping
from functools import cache, cached_property, partial
from typing import Any

from gguf import Keys

from convert.chat import ChatTemplateError
from convert.chat.conversations import ConversationRenderer, LeftOutError, compares_roles_with
from convert.errors import InputError
from convert.remarks import Remarks
from convert.texts.files import Record
from convert.texts.records import Conversation, FormError, understood

_A_FEW = 20  # empty conversations


class RecordRenderer:
    """It counts what it skips."""

    def __init__(self, name: str, keys: Mapping[str, Any]) -> None:
        self._name, self._keys = name, keys
        self._source = keys.get(Keys.Tokenizer.CHAT_TEMPLATE)
        self._is_own_role = cache(partial(compares_roles_with, self._source or ""))
        self._records = self._empty_texts = self._empty_conversations = self._media = 0
        self._first_empty = ""

    def text_of(self, record: Record) -> str:
        self._records += 1
        try:
            found = understood(record.value, self._is_own_role)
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
        return text.encode(errors="replace").decode()  # JSON can spell half of a character

    def report(self, remarks: Remarks) -> None:
        """On the records that have been read."""
        if self._empty_conversations > max(_A_FEW, self._records // 2):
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
