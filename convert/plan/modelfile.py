"""The Modelfile that imports a GGUF file into Ollama."""

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from convert.chat import ANSWER, FOLLOW_UP, QUESTION, SYSTEM, ChatTemplateError, render, token_text
from convert.errors import UsageError
from convert.remarks import Remarks


def chat_settings(architecture: str, tokenizer: Mapping[str, Any], remarks: Remarks) -> str:
    """The lines that make chat work. Ollama does not run a file's Jinja template."""
    template = tokenizer.get("tokenizer.chat_template")
    if not template:
        return ""
    if architecture == "glm4moelite" and "<|observation|>" in template and "<arg_key>" in template:
        return "RENDERER glm-4.7\nPARSER glm-4.7\n"
    try:
        translated = _go_template(template, tokenizer)
    except (ChatTemplateError, ValueError):
        remarks.note("the chat template could not be translated for Ollama; add a TEMPLATE to the Modelfile")
        return ""
    remarks.note("the Modelfile's TEMPLATE covers plain chat, without tools or a switch for thinking")
    return f'TEMPLATE """{translated}"""\n'


def modelfile_for(gguf: Path, settings: str) -> tuple[Path, bytes]:
    """It is `Modelfile` beside the model, unless that is another model's. One that was edited stays as it is."""
    if not gguf.name.isprintable() or '"' in gguf.name or gguf.name != gguf.name.strip():
        raise UsageError(f"a Modelfile cannot name {gguf.name!r}. Choose an --outfile without quotes or line breaks.")
    source = f"\nFROM ./{gguf.name}\n".encode()
    for path in (gguf.with_name("Modelfile"), gguf.with_suffix(".Modelfile")):
        found = path.read_bytes() if path.is_file() else b""
        if path != gguf and (not path.exists() or source in found):
            is_edited = found and found != _signed(found[found.index(b"\n") :])
            return path, found if is_edited else _signed(source + settings.encode())
    raise UsageError(
        f"{gguf.with_suffix('.Modelfile')} exists and is someone else's. Move it, or choose another --outfile."
    )


def _signed(body: bytes) -> bytes:
    return f"# Written by moe2gguf ({zlib.crc32(body):08x})".encode() + body


def _go_template(template: str, keys: Mapping[str, Any]) -> str:
    """Learn the text around each kind of turn by rendering samples. ValueError if a sample's words get lost."""
    opening, ending = render(template, keys, QUESTION).split(QUESTION)
    _, rest = render(template, keys, QUESTION, ANSWER, FOLLOW_UP).split(QUESTION)
    before_answer, rest = rest.split(ANSWER)
    before_question, _ = rest.split(FOLLOW_UP)
    before_system, after_system = opening, "\n\n"
    with suppress(ChatTemplateError, ValueError):  # some templates have no system turn
        before_system, after_system = render(template, keys, SYSTEM, QUESTION).split(QUESTION)[0].split(SYSTEM)
    if keys.get("tokenizer.ggml.add_bos_token"):  # Ollama adds it
        opening, before_system = (text.removeprefix(token_text(keys, "bos")) for text in (opening, before_system))
    return (
        f"{{{{ if .System }}}}{_literal(before_system)}{{{{ .System }}}}{_literal(after_system)}"
        f"{{{{ else }}}}{_literal(opening)}{{{{ end }}}}"
        '{{ $started := false }}{{ range .Messages }}{{ if eq .Role "assistant" }}'
        f"{_literal(before_answer)}{{{{ .Content }}}}"
        '{{ else if ne .Role "system" }}'
        f"{{{{ if $started }}}}{_literal(before_question)}{{{{ end }}}}"
        "{{ $started = true }}{{ .Content }}{{ end }}{{ end }}"
        f"{_literal(ending)}"
    )


def _literal(text: str) -> str:
    """A Go string constant, in which the text can neither act as a template nor end the Modelfile's quotes."""
    quoted = json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', "\\u0022")
    safe = "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in quoted)
    return f'{{{{ "{safe}" }}}}' if text else ""
