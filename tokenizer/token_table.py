"""Lays out one token and one type for each row of the embedding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from gguf import TokenType

from tokenizer.files import damaged
from tokenizer.findings import Findings, TokenizerError, examples, quote
from tokenizer.formats.spm import SPACE
from tokenizer.source import Addition, ByteLevelBpe, LineBpe, Settings, Source

_SPARE_TYPES = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED)
_SETTLED_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.BYTE)  # Being listed changes none of these.
# Laguna stops on this token but does not call it special, so llama.cpp would print it after each answer.
_UNMARKED_STOP = "</assistant>"


@dataclass
class TokenTable:
    tokens: list[str]
    """Empty where an id has no token yet."""
    types: list[int]
    ids: dict[str, int]

    def put(self, token_id: int, text: str, kind: TokenType) -> None:
        self.ids.pop(self.tokens[token_id], None)
        self.tokens[token_id] = text
        self.types[token_id] = kind.value
        self.ids[text] = token_id

    def put_placeholder(self, token_id: int, text: str, kind: TokenType) -> None:
        while text in self.ids:  # llama.cpp aborts on two tokens with the same text.
            text += "_"
        self.put(token_id, text, kind)


def build_token_table(source: Source, settings: Settings, size: int, findings: Findings) -> TokenTable:
    table = _base_table(source, size)
    _add_tokens(table, source, [*source.additions, *_current_additions(source, settings, findings)], findings)
    _mark_special(table, settings.special_texts, findings)
    if settings.model_type == "laguna" and table.ids.get(_UNMARKED_STOP) in settings.stop_ids:
        _mark_special(table, [_UNMARKED_STOP], findings)
    if isinstance(source.algorithm, LineBpe):
        for text in filter(table.ids.__contains__, source.algorithm.visible):
            table.put(table.ids[text], text, TokenType.USER_DEFINED)
    _remove_unstorable(table, source.path, findings)
    for token_id in [token_id for token_id, text in enumerate(table.tokens) if not text]:
        if token_id in source.reserved:
            table.put_placeholder(token_id, f"<|reserved_token_{token_id}|>", TokenType.CONTROL)
        else:
            table.put_placeholder(token_id, f"[PAD{token_id}]", TokenType.UNUSED)
    return table


def drop_pad_past_embedding(
    source: Source, settings: Settings, size: int, findings: Findings
) -> tuple[Source, Settings]:
    """Drop a pad token that was added for training without a row in the embedding. No prompt or answer holds one."""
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


def _current_additions(source: Source, settings: Settings, findings: Findings) -> list[Addition]:
    """As in transformers, an id that the main file adds supersedes that id in the older added_tokens.json."""
    own = {addition.id: addition.token.content for addition in source.additions}
    current, stale = [], []
    for addition in settings.additions:
        if addition.path.name != "added_tokens.json" or addition.id not in own:
            current.append(addition)
        elif addition.token.content != own[addition.id]:
            stale.append(addition.token.content)
    if stale:
        findings.notes.append(f"added_tokens.json is stale: {source.path.name} has replaced {examples(stale)}")
    return current


def _check_id(token_id: int, text: str, size: int, path: Path) -> None:
    if token_id < 0:
        raise damaged(path, f"the id of {quote(text)} is negative")
    if token_id >= size:
        raise TokenizerError(
            f"{path}: the tokenizer is larger than the embedding: {quote(text)} has id {quote(token_id)}, "
            f"but there are only {size} rows. Use the tokenizer that the model was trained with, "
            "or resize the model's embeddings."
        )


def _base_table(source: Source, size: int) -> TokenTable:
    ids = dict(source.ids)
    if min(ids.values()) < 0 or max(ids.values()) >= size:
        for extreme in (min, max):
            text = extreme(ids, key=ids.__getitem__)
            _check_id(ids[text], text, size, source.path)
    ids.pop("", None)  # It can never be matched, so its row counts as padding.
    tokens = [""] * size
    for text, token_id in ids.items():
        if tokens[token_id]:
            raise damaged(source.path, f"{quote(tokens[token_id])} and {quote(text)} share id {token_id}")
        tokens[token_id] = text
    types = [TokenType.NORMAL.value] * size
    for token_id, kind in source.types.items():
        types[token_id] = kind.value
    return TokenTable(tokens, types, ids)


def _add_tokens(table: TokenTable, source: Source, additions: Sequence[Addition], findings: Findings) -> None:
    accepted: dict[int, Addition] = {}
    conflicts: dict[str, list[str]] = {}
    for addition in additions:
        token_id, text = addition.id, addition.token.content
        if not text:
            continue
        _check_id(token_id, text, len(table.tokens), addition.path)
        if _is_piece_with_spaces(addition, source):
            continue
        # SentencePiece models keep spare control pieces, which a config file may name.
        is_spare = token_id not in accepted and source.types.get(token_id) in _SPARE_TYPES
        is_free = text not in table.ids and (is_spare or not table.tokens[token_id])
        if table.tokens[token_id] != text and not is_free:
            conflicts.setdefault(addition.path.name, []).append(text)
            continue
        accepted[token_id] = addition
        if is_free or table.types[token_id] not in _SETTLED_TYPES:
            table.put(token_id, text, TokenType.CONTROL if addition.token.special else TokenType.USER_DEFINED)

    for file, texts in conflicts.items():
        findings.warnings.append(
            f"{file} adds {examples(texts)} at ids that disagree with the rest of the tokenizer, "
            "so those entries are left out"
        )
    for option in ("lstrip", "rstrip", "single_word"):
        if texts := [added.token.content for added in accepted.values() if getattr(added.token, option)]:
            findings.warnings.append(f"llama.cpp will not apply the {option} option of {examples(texts)}")


def _is_piece_with_spaces(addition: Addition, source: Source) -> bool:
    """Some files also list their runs of spaces as added. llama.cpp would print the U+2581 of an added token."""
    token = addition.token
    if isinstance(source.algorithm, ByteLevelBpe) or token.special or token.normalized or SPACE not in token.content:
        return False
    return addition.id in (source.ids.get(token.content), source.ids.get(token.content.replace(SPACE, " ")))


def _mark_special(table: TokenTable, texts: Sequence[str], findings: Findings) -> None:
    for text in texts:
        token_id = table.ids.get(text)
        if token_id is not None and table.types[token_id] not in _SETTLED_TYPES:
            table.put(token_id, text, TokenType.CONTROL)
    if missing := [text for text in texts if text and text not in table.ids]:
        findings.warnings.append(
            f"tokenizer_config.json or special_tokens_map.json names {examples(missing)} as special, "
            "but the vocabulary has no such token"
        )


def _remove_unstorable(table: TokenTable, path: Path, findings: Findings) -> None:
    """llama.cpp reads tokens as C strings, so it would cut these short, perhaps into duplicates."""
    if texts := [text for text in table.tokens if "\0" in text]:
        for text in texts:
            table.tokens[table.ids.pop(text)] = ""
        findings.warnings.append(
            f"llama.cpp cannot hold a token with a NUL character, so {examples(texts)} of {path.name} became padding"
        )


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
