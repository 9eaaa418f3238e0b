"""Drops a pad token that was added for training without a row in the embedding. No prompt or answer holds one."""

from dataclasses import replace
from itertools import chain

from tokenizer.findings import Findings, quote
from tokenizer.settings import Settings
from tokenizer.source import Source


def drop_pad_past_embedding(
    source: Source, settings: Settings, size: int, findings: Findings
) -> tuple[Source, Settings]:
    dropped = _pads_past_embedding(source, settings, size)
    if not dropped:
        return source, settings
    for text, token_id in dropped:
        findings.notes.append(
            f"the pad token {quote(text)} is left out: its id {quote(token_id)} is past the embedding's {size} rows"
        )
    texts, ids = {text for text, _ in dropped}, {token_id for _, token_id in dropped}
    source = replace(
        source,
        ids={text: token_id for text, token_id in source.ids.items() if (text, token_id) not in dropped},
        types={token_id: kind for token_id, kind in source.types.items() if token_id not in ids},
        additions=[each for each in source.additions if (each.token.content, each.id) not in dropped],
        roles={role: token_id for role, token_id in source.roles.items() if token_id not in ids},
    )
    settings = replace(
        settings,
        additions=[each for each in settings.additions if (each.token.content, each.id) not in dropped],
        special_texts=[text for text in settings.special_texts if text not in texts],
    )
    return source, settings


def _pads_past_embedding(source: Source, settings: Settings, size: int) -> list[tuple[str, int]]:
    added = [(each.token.content, each.id) for each in (*source.additions, *settings.additions)]
    pad_text = settings.role_texts.get("padding")
    if pad_text and pad_text not in source.ids and pad_text not in dict(added):  # transformers gives it the next id.
        last_id = max(token_id for _, token_id in chain(source.ids.items(), added))
        added.append((pad_text, last_id + 1))
    past = dict.fromkeys((text, token_id) for text, token_id in chain(source.ids.items(), added) if token_id >= size)

    pad_texts = {*settings.pad_texts, source.pad_text}
    pad_ids = {*settings.role_ids["padding"], source.roles.get("padding")}
    # A token that also starts or ends a text is needed.
    needed_texts = {text for role, text in settings.role_texts.items() if role in ("bos", "eos")}
    needed_ids = {*settings.stop_ids, *settings.role_ids["bos"], *source.prefix, *source.suffix}
    needed_ids.update(token_id for role, token_id in source.roles.items() if role in ("bos", "eos"))
    return [
        (text, token_id)
        for text, token_id in past
        if (text in pad_texts or token_id in pad_ids) and not (text in needed_texts or token_id in needed_ids)
    ]
