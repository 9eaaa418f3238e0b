"""Sample conversations, and the prompts that a chat template gives for them."""

from collections.abc import Callable, Iterator, Mapping
from datetime import date, timedelta
from itertools import pairwise, product
from typing import Any

from convert.chat import ChatTemplate, ChatTemplateError, Message, token_text
from convert.chat.dates import DIRECTIVE, SAMPLE_DAY, fields_of, format_day

Conversation = tuple[Message, ...]

DATE_MARK = "\ufdd0"  # no character of any text; a pair of them holds the name of a part of the date
YESTERDAY = "yesterday"
# Each of its fields begins with another character than SAMPLE_DAY's, and no two are written alike.
_OTHER_DAY = date(1994, 3, 5)
_ROLES = {"u": "user", "a": "assistant", "s": "system"}


def conversation(initials: str) -> Conversation:
    """Of the roles with these initials, each message with a text of its own."""
    return tuple(Message(_ROLES[initial], f"Sample{number}Text") for number, initial in enumerate(initials))


def with_content(messages: Conversation, index: int, content: str) -> Conversation:
    return (*messages[:index], Message(messages[index].role, content), *messages[index + 1 :])


def _orders_of_roles() -> Iterator[str]:
    for length in range(1, 5):
        for initials in product(_ROLES, repeat=length):
            if all(first != second for first, second in pairwise(initials)):
                yield "".join(initials)
    yield from ("uauau", "suauau", "suaua", "suasu", "auaua")


ORDERS = tuple(map(conversation, _orders_of_roles()))  # shortest first


class Reference:
    """What transformers would send to the model, with marks in place of the date."""

    def __init__(self, source: str, keys: Mapping[str, Any]) -> None:
        self._template = ChatTemplate(source, keys)
        self._added = token_text(keys, "bos") if keys.get("tokenizer.ggml.add_bos_token") else ""
        self._prompts: dict[Conversation, str | None] = {}
        self._reads_clock = False
        self.lacks_bos = False  # which the runtime adds all the same
        self.has_blanks = False  # for what is neither a year, nor a month, nor a day of the month

    def prompt(self, messages: Conversation) -> str | None:
        """None if the template refuses. A final answer is continued, and a BOS that the runtime adds is left out."""
        if messages not in self._prompts:
            try:
                text = self._marked(messages)
            except ChatTemplateError:
                self._prompts[messages] = None
            else:
                self.lacks_bos |= not text.startswith(self._added)
                self._prompts[messages] = text.removeprefix(self._added)
        return self._prompts[messages]

    def _marked(self, messages: Conversation) -> str:
        """A template may compute with the date, so the parts of it show only as what differs between two days."""
        render = self._template.continuation if messages[-1].role == "assistant" else self._template.prompt
        text = render(messages, self._clock(SAMPLE_DAY))
        if not self._reads_clock:
            return text
        marked = _mark_dates(text, render(messages, self._clock(_OTHER_DAY)))
        self.has_blanks |= marked is None
        return render(messages, lambda format_: "") if marked is None else marked

    def _clock(self, day: date) -> Callable[[str], str]:
        known = {*fields_of(day), "%%"}

        def strftime_now(format_: str) -> str:
            kept = DIRECTIVE.sub(lambda match: match[0] if match[0] in known else "", format_)
            self._reads_clock = True
            self.has_blanks |= kept != format_
            return format_day(day, kept)

        return strftime_now


def _mark_dates(text: str, other: str) -> str | None:
    """None if the prompts of the two days differ in anything but parts of the date."""
    fields, other_fields = (
        {YESTERDAY: (day - timedelta(days=1)).isoformat(), **fields_of(day)} for day in (SAMPLE_DAY, _OTHER_DAY)
    )
    pieces, here, there = [], 0, 0
    while here < len(text) or there < len(other):
        if text[here : here + 1] == other[there : there + 1]:
            pieces.append(text[here])
            here, there = here + 1, there + 1
            continue
        for name, field in fields.items():
            if text.startswith(field, here) and other.startswith(other_fields[name], there):
                pieces.append(f"{DATE_MARK}{name}{DATE_MARK}")
                here, there = here + len(field), there + len(other_fields[name])
                break
        else:
            return None
    return "".join(pieces)
