"""Finds the chat templates, wherever this generation of transformers saved them."""

import re
from collections.abc import Mapping
from pathlib import Path

from gguf import Keys

from tokenizer.files import damaged, is_present, read_json, read_text
from tokenizer.findings import Findings, TokenizerError, examples, quote
from tokenizer.source import Settings

_EMPTY_BOS = '{% set bos_token = "" %}\n'  # the line break after a block is not rendered


def read_chat_templates(settings: Settings, override: Path | None, findings: Findings) -> dict[str, str]:
    """Templates by name, the main one under `default`."""
    if override is not None:
        # It replaces the named ones too: llama.cpp would prefer `tool_use` to it whenever tools are given.
        templates = read_template_override(override)
    else:
        templates = _main_templates(settings)
        for path in sorted(settings.folder.glob("additional_chat_templates/*.jinja")):
            if not path.name.startswith("."):  # macOS leaves binary `._` twins on foreign disks.
                templates |= _named(path.stem, read_text(path), path)
    if templates and "default" not in templates:
        findings.warnings.append(
            f"none of the chat templates ({examples(sorted(templates))}) is named 'default', "
            "so llama.cpp will use its own; choose one with --chat-template FILE"
        )
    return templates


def read_template_override(path: Path) -> dict[str, str]:
    if not (templates := _read_template_file(path)):
        raise TokenizerError(f"{path} holds no chat template. Give --chat-template a Jinja file.")
    return templates


def without_bos_token(templates: Mapping[str, str], findings: Findings) -> dict[str, str]:
    """For a tokenizer without BOS. llama.cpp would write the file's stand-in, where transformers writes nothing."""
    changed = {name: _EMPTY_BOS + text for name, text in templates.items() if "bos_token" in text}
    if changed:
        findings.notes.append(
            "the chat template uses bos_token, which tokenizer_config.json does not set, so a first line that makes "
            "it empty is added to the template, and llama.cpp writes nothing there, like transformers"
        )
    return {**templates, **changed}


def template_keys(templates: Mapping[str, str]) -> dict[str, str | list[str]]:
    keys: dict[str, str | list[str]] = {}
    if "default" in templates:
        keys[Keys.Tokenizer.CHAT_TEMPLATE] = templates["default"]
    if names := sorted(templates.keys() - {"default"}):
        keys |= {Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name): templates[name] for name in names}
        keys[Keys.Tokenizer.CHAT_TEMPLATES] = names
    return keys


def _main_templates(settings: Settings) -> dict[str, str]:
    """The templates of the first file that has any."""
    jinja = settings.folder / "chat_template.jinja"
    if is_present(jinja) and (templates := _read_template_file(jinja)):
        return templates
    if templates := _from_json(settings.chat_template, settings.folder / "tokenizer_config.json"):
        return templates
    legacy = settings.folder / "chat_template.json"
    return _read_template_file(legacy) if is_present(legacy) else {}


def _read_template_file(path: Path) -> dict[str, str]:
    if path.suffix == ".json":
        return _from_json(read_json(path).get("chat_template"), path)
    return _named("default", read_text(path), path)


def _from_json(value: object, path: Path) -> dict[str, str]:
    match value:
        case None:
            return {}
        case dict():
            entries = list(value.items())
        case list() if all(isinstance(entry, dict) for entry in value):
            entries = [(entry.get("name"), entry.get("template")) for entry in value]
        case _:
            entries = [("default", value)]
    templates: dict[str, str] = {}
    for name, text in entries:
        templates |= _named(name, text, path)
    return templates


def _named(name: object, text: object, path: Path) -> dict[str, str]:
    if not (name and isinstance(name, str) and isinstance(text, str)):
        raise damaged(path, f"the chat_template {quote(name)} is not a text with a name")
    if "\0" in text:
        raise TokenizerError(f"{path}: the chat template has NUL characters. Save it as UTF-8 text.")
    # The name becomes part of a GGUF key.
    return {re.sub(r"\W", "_", name, flags=re.ASCII): text} if text.strip() else {}
