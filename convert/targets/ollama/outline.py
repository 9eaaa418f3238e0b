"""A chat template reduced to the text around each message, which is learnt from sample conversations."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from enum import Enum, auto
from itertools import pairwise, product
from typing import Any, NamedTuple

from convert.chat import (
    DIRECTIVE,
    SAMPLE_DAY,
    ChatTemplate,
    ChatTemplateError,
    Message,
    fields_of,
    format_day,
    token_text,
)

Conversation = tuple[Message, ...]

DATE_MARK = "\ufdd0"  # no character of any text; a pair of them holds the name of a part of the date
YESTERDAY = "yesterday"
# Each of its fields begins with another character than SAMPLE_DAY's, and no two are written alike.
_OTHER_DAY = date(1994, 3, 5)
_ROLES = {"u": "user", "a": "assistant", "s": "system"}

# What was printed last. An `opening` message is one before the user has spoken.
STATES = ("start", "opening system", "opening assistant", "system", "user", "assistant")
BETWEEN_MERGED = "\n\n"  # as Ollama joins messages
END_OF_REASONING = "</think>"
# The characters that a template may strip from an end of a message. Unicode has no space past U+3000.
STRIPPED = {"nothing": "", "newlines": "\n", "spaces": "".join(filter(str.isspace, map(chr, range(0x3001))))}

# For a role and whether it ends the conversation: a sample, and the place of that message.
_TRIM_SAMPLES = {
    ("system", False): ("su", 0),
    ("system", True): ("us", 1),
    ("user", False): ("uau", 0),
    ("user", True): ("u", 0),
    ("assistant", False): ("uau", 1),
    ("assistant", True): ("ua", 1),
}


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
        for name, slot in fields.items():
            if text.startswith(slot, here) and other.startswith(other_fields[name], there):
                pieces.append(f"{DATE_MARK}{name}{DATE_MARK}")
                here, there = here + len(slot), there + len(other_fields[name])
                break
        else:
            return None
    return "".join(pieces)


class Systems(Enum):
    """Where system messages go. Of those that fit a template equally well, the earlier is taken."""

    ALL_AT_THE_TOP = auto()
    IN_PLACE = auto()
    ONLY_IF_FIRST = auto()
    EARLIEST_AT_THE_TOP = auto()
    LATEST_AT_THE_TOP = auto()
    ALL_BEFORE_A_FINAL_QUESTION = auto()
    NOWHERE = auto()


class Turn(NamedTuple):
    role: str
    content: str
    is_last: bool


@dataclass(frozen=True)
class Outline:
    systems: Systems
    skips_empty_system: bool = False
    joints: dict[tuple[str, str, bool], str] = field(default_factory=dict)  # by state, role and `is_last`
    endings: dict[str, str] = field(default_factory=dict)  # by state
    trims: dict[tuple[str, bool], tuple[str, str]] = field(default_factory=dict)  # keys of STRIPPED, left and right
    # If earlier answers lose their reasoning: the key of STRIPPED for what goes with it.
    after_reasoning: str | None = None

    def prompt(self, messages: Conversation) -> str:
        text, state = "", "start"
        for role, content, is_last in self.turns(messages):
            left, right = self.trim(role, is_last)
            if self.after_reasoning and role == "assistant" and not is_last and END_OF_REASONING in content:
                content, left = content.rpartition(END_OF_REASONING)[2], self.after_reasoning
            text += self.joint(state, role, is_last) + content.lstrip(STRIPPED[left]).rstrip(STRIPPED[right])
            state = state_after(state, role)
        return text if messages[-1].role == "assistant" else text + self.ending(state)

    def turns(self, messages: Conversation) -> list[Turn]:
        """What is printed, in order."""
        turns = [Turn(*message, index == len(messages) - 1) for index, message in enumerate(messages)]
        texts = [turn.content for turn in turns if turn.role == "system"]
        others = [turn for turn in turns if turn.role != "system"]
        match self.systems:
            case Systems.IN_PLACE:
                pass
            case Systems.ALL_AT_THE_TOP if texts:
                turns = [Turn("system", BETWEEN_MERGED.join(texts), False), *others]
            case Systems.ONLY_IF_FIRST if turns[0].role == "system":
                turns = [Turn("system", texts[0], False), *others]
            case Systems.EARLIEST_AT_THE_TOP if texts:
                turns = [Turn("system", texts[0], False), *others]
            case Systems.LATEST_AT_THE_TOP if texts:
                turns = [Turn("system", texts[-1], False), *others]
            case Systems.ALL_BEFORE_A_FINAL_QUESTION if texts and turns[-1].role == "user":
                turns = [*others[:-1], Turn("system", BETWEEN_MERGED.join(texts), False), others[-1]]
            case _:
                turns = others
        return [turn for turn in turns if turn.content or turn.role != "system" or not self.skips_empty_system]

    def joint(self, state: str, role: str, is_last: bool) -> str:
        """The text before a message. Where the template refuses that order, the nearest that it takes stands in."""
        for key in ((state, role, is_last), (state, role, not is_last)):
            if key in self.joints:
                return self.joints[key]
        previous = state.removeprefix("opening ")
        if previous == role or (previous, role) == ("system", "user"):
            return BETWEEN_MERGED
        if role == "system":
            return self.joint(state, "user", False)
        if state == "start":
            return self.joint(state, "user", False) + self.joint("user", role, is_last)
        return self.joint("user" if previous == "system" else previous, role, is_last)

    def ending(self, state: str) -> str:
        """The text that asks for an answer."""
        if state in self.endings:
            return self.endings[state]
        if "assistant" in state or state == "start":  # an empty question comes first
            return self.joint(state, "user", True) + self.endings["user"]
        return self.endings["user"]

    def trim(self, role: str, is_last: bool) -> tuple[str, str]:
        return self.trims.get((role, is_last), ("nothing", "nothing"))


def state_after(state: str, role: str) -> str:
    is_opening = role != "user" and (state == "start" or state.startswith("opening "))
    return f"opening {role}" if is_opening else role


def learn_outline(reference: Reference) -> Outline:
    """ChatTemplateError if even a plain conversation does not show its messages in order."""
    outlines = [outline for systems in Systems if (outline := _learn_texts(reference, systems))]
    if not outlines:
        raise ChatTemplateError("it does not print the messages of a plain conversation")
    outline = min(outlines, key=lambda each: _misses(each, reference))
    for key, (initials, index) in _TRIM_SAMPLES.items():
        padded = with_content(conversation(initials), index, "\n Padded \n")
        trials = (replace(outline, trims=outline.trims | {key: ends}) for ends in product(STRIPPED, STRIPPED))
        outline = _first_to_fit(trials, padded, reference) or outline
    reasoned = with_content(conversation("uau"), 1, f"<think>Thought{END_OF_REASONING}\n Answer")
    trials = (replace(outline, after_reasoning=stripped) for stripped in STRIPPED)
    outline = _first_to_fit(trials, reasoned, reference) or outline
    empty = with_content(conversation("su"), 0, "")
    return replace(outline, skips_empty_system=reference.prompt(empty) != outline.prompt(empty))


def _first_to_fit(trials: Iterable[Outline], messages: Conversation, reference: Reference) -> Outline | None:
    return next((each for each in trials if each.prompt(messages) == reference.prompt(messages)), None)


def _misses(outline: Outline, reference: Reference) -> list[bool]:
    """A list that sorts by the commonest conversations first, and then by the number of others."""
    common = list(map(conversation, ("u", "su", "uau", "suau")))
    missed = [reference.prompt(each) not in (None, outline.prompt(each)) for each in (*common, *ORDERS)]
    return missed[: len(common)] + sorted(missed, reverse=True)


def _learn_texts(reference: Reference, systems: Systems) -> Outline | None:
    outline = Outline(systems)
    for messages in ORDERS:
        turns, prompt = outline.turns(messages), reference.prompt(messages)
        if prompt is None or sum(prompt.count(message.content) for message in messages) != len(turns):
            continue
        texts, state = list(_texts_around(prompt, turns)), "start"
        if len(texts) <= len(turns):
            continue
        for turn, text in zip(turns, texts, strict=False):
            outline.joints.setdefault((state, turn.role, turn.is_last), text)
            state = state_after(state, turn.role)
        if messages[-1].role != "assistant":
            outline.endings.setdefault(state, texts[-1])
    needed = {("start", "user", True), ("user", "assistant", False), ("assistant", "user", True)}
    return outline if needed <= outline.joints.keys() else None


def _texts_around(prompt: str, turns: list[Turn]) -> Iterator[str]:
    """One more than there are turns, unless a turn is not found."""
    for turn in turns:
        before, found, prompt = prompt.partition(turn.content)
        if not found:
            return
        yield before
    yield prompt
