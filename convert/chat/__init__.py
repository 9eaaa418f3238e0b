"""Chat templates, rendered as transformers renders them, but in bounded time and memory."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from typing import Any, NamedTuple

# The date that a template is told. It is never today's, so that no result depends on the day.
SAMPLE_DAY = date(2087, 11, 23)
MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
DIRECTIVE = re.compile(r"%-?.", re.DOTALL)

_PORTABLE_DIRECTIVES = "aAcfHIjMpSUwWxX%"  # those of strftime that every system has

SYSTEM, QUESTION, ANSWER, FOLLOW_UP = "SystemText", "FirstQuestion", "FirstAnswer", "SecondQuestion"
_ROLES = {SYSTEM: "system", QUESTION: "user", ANSWER: "assistant", FOLLOW_UP: "user"}
# transformers' names for the special tokens that a file need not have, and GGUF's.
_OPTIONAL_TOKENS = {"unk": "unknown", "sep": "seperator", "pad": "padding", "cls": "cls", "mask": "mask"}
_CONTINUATION = "ContinueHere"


class ChatTemplateError(Exception):
    """The template does not render."""


class Message(NamedTuple):
    role: str
    content: str


def fields_of(day: date) -> dict[str, str]:
    """The text of each directive that takes only the year, the month or the day of the month, longest first."""
    month = MONTHS[day.month - 1]
    return {
        "%F": day.isoformat(),
        "%D": f"{day:%m/%d/%y}",
        "%B": month,
        "%Y": str(day.year),
        "%b": month[:3],
        "%y": f"{day:%y}",
        "%m": f"{day:%m}",
        "%d": f"{day:%d}",
        "%e": f"{day.day:2}",
        "%-m": str(day.month),
        "%-d": str(day.day),
    }


def format_day(day: date, format_: str) -> str:
    """Like strftime, but it raises on no system: a directive that only some have gives nothing."""
    fields = fields_of(day) | {f"%{letter}": day.strftime(f"%{letter}") for letter in _PORTABLE_DIRECTIVES}
    return DIRECTIVE.sub(lambda match: fields.get(match[0], ""), format_)


def _sample_clock(format_: str) -> str:
    return format_day(SAMPLE_DAY, format_)


def render(template: str, keys: Mapping[str, Any], *turns: str) -> str:
    """The prompt for a conversation of the sample turns above. `keys` are the file's."""
    return ChatTemplate(template, keys).prompt(Message(_ROLES[turn], turn) for turn in turns)


def token_text(keys: Mapping[str, Any], role: str) -> str:
    """The text of the token in a role such as `bos`, or nothing."""
    tokens, index = keys.get("tokenizer.ggml.tokens"), keys.get(f"tokenizer.ggml.{role}_token_id")
    return str(tokens[index]) if isinstance(tokens, list) and type(index) is int and 0 <= index < len(tokens) else ""


class ChatTemplate:
    """A template that is compiled once, for one thread. `clock` stands in for its `strftime_now`."""

    def __init__(self, source: str, keys: Mapping[str, Any]) -> None:
        from convert.chat.sandbox import Sandbox  # here, since most commands need no Jinja

        self._tokens = {f"{role}_token": token_text(keys, role) for role in ("bos", "eos")}
        for name, role in _OPTIONAL_TOKENS.items():
            if text := token_text(keys, role):
                self._tokens[f"{name}_token"] = text
        with _template_errors():
            self._sandbox = Sandbox(source)

    def prompt(self, messages: Iterable[Message], clock: Callable[[str], str] = _sample_clock) -> str:
        """The text that asks for a new answer."""
        return self._render(messages, clock, add_generation_prompt=True)

    def continuation(self, messages: Iterable[Message], clock: Callable[[str], str] = _sample_clock) -> str:
        """The text that ends within the last message, as with transformers' `continue_final_message`."""
        *earlier, last = messages
        marked = Message(last.role, f"{last.content}{_CONTINUATION} ")
        rendered = self._render([*earlier, marked], clock, add_generation_prompt=False)
        text, found, rest = rendered.rpartition(_CONTINUATION)
        if not found:
            raise ChatTemplateError("it leaves out the message that is to be continued")
        return text if rest.startswith(" ") else text.rstrip()

    def conversation(self, messages: Sequence[Mapping[str, Any]], tools: object) -> str:
        """A whole conversation of the user's."""
        variables = self._variables(messages, tools, _sample_clock, add_generation_prompt=False)
        with _template_errors():
            return self._sandbox.run_conversation(variables)

    def _render(self, messages: Iterable[Message], clock: Callable[[str], str], *, add_generation_prompt: bool) -> str:
        listed = [message._asdict() for message in messages]
        variables = self._variables(listed, None, clock, add_generation_prompt=add_generation_prompt)
        with _template_errors():
            return self._sandbox.run(variables)

    def _variables(
        self, messages: Sequence[object], tools: object, clock: Callable[[str], str], *, add_generation_prompt: bool
    ) -> dict[str, Any]:
        return {
            "messages": messages,
            "tools": tools,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
            "strftime_now": lambda format: clock(format),
            **self._tokens,
        }


@contextmanager
def _template_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template's expressions can raise anything
        raise ChatTemplateError(f"{type(error).__name__}: {error!s:.200}") from None
