"""The kinds of conversation for which Ollama's prompt is not the chat template's."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from convert.chat import Message
from convert.chat.outline import BETWEEN_MERGED
from convert.chat.samples import ORDERS, Conversation, Reference, conversation, with_content

PLAIN = "plain questions and answers"

_Kind = tuple[str, ...]  # what is unusual about a conversation


def differing_kinds(reference: Reference, ollama_prompt: Callable[[Conversation], str]) -> list[str]:
    return _names(
        kind for kind, messages in _samples() if reference.prompt(messages) not in (None, ollama_prompt(messages))
    )


def refused_kinds(reference: Reference) -> list[str]:
    return _names(kind for kind, messages in _samples() if reference.prompt(messages) is None)


def merged(messages: Conversation) -> Conversation:
    """As Ollama hands them to a template."""
    runs = groupby(messages, key=lambda message: message.role)
    return tuple(Message(role, BETWEEN_MERGED.join(each.content for each in run)) for role, run in runs)


def _names(kinds: Iterable[_Kind]) -> list[str]:
    """A combination is named only if no part of it is."""
    named: list[_Kind] = []
    for kind in sorted(dict.fromkeys(kinds), key=len):
        if not any(set(each) <= set(kind) for each in named):
            named.append(kind)
    return [" together with ".join(kind) or PLAIN for kind in named]


def _samples() -> Iterator[tuple[_Kind, Conversation]]:
    for messages in ORDERS:
        yield _kind_of(messages), messages
    for initials in ("uu", "ssu", "uaau"):
        yield ("consecutive messages of one role",), conversation(initials)
    twice = with_content(conversation("uauau"), 1, "<think>Thought</think>More</think>Answer")
    yield ("reasoning within an answer", "a second </think>"), twice
    for messages in map(conversation, ("su", "uauau", "ua")):
        for index, (role, content) in enumerate(messages):
            yield (*_kind_of(messages), "an empty message"), with_content(messages, index, "")
            for padded in (f"\n {content} \n", f" \n{content}\n ", f"\t{content}\u3000"):
                yield (*_kind_of(messages), "spaces around a message"), with_content(messages, index, padded)
            if role == "assistant":
                for thought in (f"<think>\nThought\n</think>\n\n{content}", f"Thought</think>{content}"):
                    yield (*_kind_of(messages), "reasoning within an answer"), with_content(messages, index, thought)


def _kind_of(messages: Conversation) -> _Kind:
    roles = [message.role for message in messages]
    speakers = [role for role in roles if role != "system"]
    traits = {
        "a system message that is not the first": "system" in roles[1:],
        "a system message alone": not speakers,
        "an assistant that speaks first": speakers[:1] == ["assistant"],
        "a prefilled answer": roles[-1] == "assistant",
    }
    return tuple(name for name, is_present in traits.items() if is_present)
