"""Whose tokenizer and chat template a model gets: the checkpoint's, an adapter's or the user's."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from convert.containers.jsonfile import read_object
from convert.lora.adapter import Adapter
from convert.remarks import Remarks
from convert.sources.checkpoint import Checkpoint
from tokenizer import TokenizerError, Vocabulary, load_vocabulary


def read_vocabulary(
    checkpoint: Checkpoint,
    size: int,
    remarks: Remarks,
    *,
    adapters: Sequence[Adapter] = (),
    split_rules: str | None = None,
    chat_template: Path | None = None,
) -> Vocabulary:
    adapters = [each for each in adapters if each.folder.resolve() != checkpoint.store.folder.resolve()]
    templates = [path for each in adapters if (path := each.folder / "chat_template.jinja").is_file()]
    if templates and not chat_template:
        chat_template = templates[-1]
        remarks.note(f"the chat template is {chat_template}")
    load = partial(
        load_vocabulary,
        size=size,
        pre=split_rules,
        chat_template=chat_template,
        prefers_mistral=checkpoint.mistral_format,
    )
    # A fine-tune's tokenizer has its added tokens.
    if own := [each.folder for each in adapters if each.has_tokenizer]:
        remarks.note(f"the tokenizer comes from the adapter {own[-1]}")
        vocabulary = load(own[-1], model_config=_with_generation_settings(checkpoint))
        if not vocabulary.chat_templates:
            with suppress(TokenizerError):  # the base need not have a tokenizer then
                base = load(checkpoint.store.folder, model_config=checkpoint.config)
                vocabulary = replace(vocabulary, chat_templates=base.chat_templates)
    else:
        vocabulary = load(checkpoint.store.folder, model_config=checkpoint.config)
    for warning in vocabulary.warnings:
        remarks.warn(warning)
    for note in vocabulary.notes:
        remarks.note(note)
    return vocabulary


def _with_generation_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The config with what generation_config.json says about tokens, which an adapter's folder lacks."""
    path = checkpoint.store.folder / "generation_config.json"
    generation = read_object(path) if path.exists() else {}
    stops = []
    for settings in (checkpoint.config, generation):
        if (ids := settings.get("eos_token_id")) is not None:
            stops += ids if isinstance(ids, list) else [ids]
    suppressed = (generation or checkpoint.config).get("suppress_tokens")
    return {**checkpoint.config, "eos_token_id": stops or None, "suppress_tokens": suppressed}
