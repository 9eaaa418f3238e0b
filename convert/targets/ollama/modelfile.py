"""The Modelfile that imports a GGUF file into Ollama, and the kinds of conversation whose prompts differ there."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from arch.base.runtime import Renderer
from convert.chat import ChatTemplateError, Message
from convert.errors import UsageError
from convert.remarks import Remarks
from convert.targets.ollama.go_template import go_template
from convert.targets.ollama.outline import (
    BETWEEN_MERGED,
    ORDERS,
    Conversation,
    Reference,
    conversation,
    learn_outline,
    with_content,
)

_PLAIN = "plain questions and answers"

_Kind = tuple[str, ...]  # what is unusual about a conversation


def modelfile_for(gguf: Path, settings: str) -> tuple[Path, bytes]:
    """The path and bytes of a model's Modelfile: `Modelfile`, unless that is another model's. Edits are kept."""
    if not gguf.name.isprintable() or '"' in gguf.name or gguf.name != gguf.name.strip():
        raise UsageError(f"a Modelfile cannot name {gguf.name!r}. Choose an --outfile without quotes or line breaks.")
    source = f"\nFROM ./{gguf.name}\n".encode()
    for path in (gguf.with_name("Modelfile"), gguf.with_suffix(".Modelfile")):
        found = path.read_bytes() if path.is_file() else b""
        is_ours = not path.exists() or source in found
        if is_ours and path != gguf:
            return path, found if _is_edited(found) else _signed(source + settings.encode())
    raise UsageError(
        f"{gguf.with_suffix('.Modelfile')} exists and is someone else's. Move it, or choose another --outfile."
    )


def _is_edited(modelfile: bytes) -> bool:
    """Whether it no longer matches the checksum in its first line."""
    if not modelfile:
        return False
    after_signature = modelfile[modelfile.index(b"\n") :]
    return modelfile != _signed(after_signature)


def _signed(body: bytes) -> bytes:
    return f"# Written by moe2gguf ({zlib.crc32(body):08x})".encode() + body


def chat_settings(renderer: Renderer | None, tokenizer: Mapping[str, Any], remarks: Remarks) -> str:
    """The lines that make chat work. Ollama does not run a file's Jinja template."""
    source = tokenizer.get("tokenizer.chat_template")
    if not source:
        return ""
    if renderer and not all(mark in source for mark in renderer.template_marks):
        renderer = None
    named = f"RENDERER {renderer.name}\nPARSER {renderer.name}\n" if renderer else ""
    try:
        reference = Reference(source, tokenizer)
        outline = learn_outline(reference)
    except ChatTemplateError:
        remarks.note(
            f"the chat template could not be compared with Ollama's renderer {renderer.name}, which the Modelfile names"
            if renderer
            else "the chat template could not be translated for Ollama; add a TEMPLATE to the Modelfile"
        )
        return named
    if renderer:
        advice = "Without its RENDERER and PARSER lines the Modelfile uses its TEMPLATE, which has no tools"
        _report(f"Ollama's renderer {renderer.name}", _differing_kinds(reference, renderer.prompt), advice, remarks)
    else:
        remarks.note("the Modelfile's TEMPLATE covers plain chat, without tools or a switch for thinking")
        kinds = _differing_kinds(reference, lambda messages: outline.prompt(_merged(messages)))
        _report("the Modelfile's TEMPLATE", kinds, "llama.cpp runs the chat template itself", remarks)
    _report_other_differences(reference, remarks)
    return f'{named}TEMPLATE """{go_template(outline)}"""\n'


def _report(subject: str, kinds: list[str], advice: str, remarks: Remarks) -> None:
    if kinds:
        say = remarks.warn if _PLAIN in kinds else remarks.note
        say(f"{subject} gives another prompt than the chat template for: {'; '.join(kinds)}. {advice}")


def _report_other_differences(reference: Reference, remarks: Remarks) -> None:
    if kinds := _refused_kinds(reference):
        remarks.note(
            f"Ollama makes a prompt even where the chat template refuses to, as it can for: {'; '.join(kinds)}"
        )
    if reference.has_blanks:
        remarks.note(
            "the chat template prints a time or a form of the date that Ollama lacks, so the TEMPLATE leaves that blank"
        )
    if reference.lacks_bos:
        remarks.note("Ollama begins each prompt with the BOS token, as add_bos_token asks; the chat template does not")


def _differing_kinds(reference: Reference, ollama_prompt: Callable[[Conversation], str]) -> list[str]:
    return _names(
        kind for kind, messages in _samples() if reference.prompt(messages) not in (None, ollama_prompt(messages))
    )


def _refused_kinds(reference: Reference) -> list[str]:
    return _names(kind for kind, messages in _samples() if reference.prompt(messages) is None)


def _merged(messages: Conversation) -> Conversation:
    """As Ollama hands them to a template."""
    runs = groupby(messages, key=lambda message: message.role)
    return tuple(Message(role, BETWEEN_MERGED.join(each.content for each in run)) for role, run in runs)


def _names(kinds: Iterable[_Kind]) -> list[str]:
    """A combination is named only if no part of it is."""
    named: list[_Kind] = []
    for kind in sorted(dict.fromkeys(kinds), key=len):
        if not any(set(each) <= set(kind) for each in named):
            named.append(kind)
    return [" together with ".join(kind) or _PLAIN for kind in named]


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
