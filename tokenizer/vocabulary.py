"""From a checkpoint's folder to a `Vocabulary`, and that as GGUF keys."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import Keys, TokenType

from tokenizer.chat_templates import read_chat_templates, template_keys, without_bos_token
from tokenizer.files import MAX_VOCABULARY_SIZE, is_present
from tokenizer.findings import Findings, TokenizerError
from tokenizer.formats.spm import read_sentencepiece_model
from tokenizer.formats.tiktoken import read_hunyuan_tiktoken, read_tekken, read_tiktoken_model
from tokenizer.formats.tokenizer_json import read_tokenizer_json
from tokenizer.formats.vocab_merges import read_vocab_and_merges
from tokenizer.source import ByteLevelBpe, LineBpe, read_settings
from tokenizer.special_tokens import choose_special_tokens
from tokenizer.token_table import build_token_table, drop_pad_past_embedding

MetadataValue = str | bool | int | list[str] | list[int] | list[float]

SUPPRESS_TOKENS = "tokenizer.ggml.suppress_tokens"  # gguf 0.19 does not have this key.
_NO_TEMPLATE = "there is no chat template, so llama.cpp will fall back on ChatML"

_VERSIONED_MODEL = "tokenizer.model.v*"

# The first file that is present wins. As in transformers, tokenizer.json comes first.
_READERS = {
    "tokenizer.json": read_tokenizer_json,
    "tokenizer.model": read_sentencepiece_model,
    "tiktoken.model": read_tiktoken_model,
    "hy.tiktoken": read_hunyuan_tiktoken,
    "vocab.json": read_vocab_and_merges,
    "tekken.json": read_tekken,
    _VERSIONED_MODEL: read_sentencepiece_model,
}
_MISTRAL_FILES = ("tekken.json", _VERSIONED_MODEL, "tokenizer.model")

TOKENIZER_FILES: tuple[str, ...] = (
    *_READERS,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
"""Glob patterns, relative to the folder, of every file that `load_vocabulary` may read."""


@dataclass(frozen=True)
class Vocabulary:
    """Everything that llama.cpp needs to tokenise, stop and format a chat as the source does."""

    model: str
    """llama.cpp's name for the algorithm: `gpt2` (byte-level BPE), `llama` (SentencePiece) or `gemma4`."""
    pre: str
    tokens: tuple[str, ...] = field(repr=False)
    token_types: tuple[int, ...] = field(repr=False)
    scores: tuple[float, ...] = field(repr=False)
    merges: tuple[str, ...] = field(repr=False)
    special_ids: Mapping[str, int]
    """By GGUF's name for the role: `bos`, `eos`, `eot`, `padding`, ..."""
    add_bos: bool
    add_eos: bool
    add_space_prefix: bool
    chat_templates: Mapping[str, str] = field(repr=False)
    """By name; the main one is `default`."""
    needs_template: bool
    """Whether the model is known to be a chat model."""
    suppressed_ids: tuple[int, ...]
    """The tokens that must never be generated."""
    findings: Findings

    # A missing template is reported from here, because a caller may still supply one from another folder.
    @property
    def warnings(self) -> tuple[str, ...]:
        if self.chat_templates or not self.needs_template:
            return tuple(self.findings.warnings)
        advice = f"{_NO_TEMPLATE}, which is not this chat model's format; give one with --chat-template FILE"
        return (*self.findings.warnings, advice)

    @property
    def notes(self) -> tuple[str, ...]:
        if self.chat_templates or self.needs_template:
            return tuple(self.findings.notes)
        return (*self.findings.notes, f"{_NO_TEMPLATE}; for a chat model, give one with --chat-template FILE")

    def metadata(self) -> dict[str, MetadataValue]:
        """The `tokenizer.*` keys, in a fixed order and without empty lists."""
        keys: dict[str, MetadataValue] = {
            Keys.Tokenizer.MODEL: self.model,
            Keys.Tokenizer.PRE: self.pre,
            Keys.Tokenizer.LIST: list(self.tokens),
            Keys.Tokenizer.TOKEN_TYPE: list(self.token_types),
            Keys.Tokenizer.SCORES: list(self.scores),
            Keys.Tokenizer.MERGES: list(self.merges),
            **{f"tokenizer.ggml.{role}_token_id": token_id for role, token_id in self.special_ids.items()},
            # Each of these has a default that depends on `model` or `pre`, so none is left out.
            Keys.Tokenizer.ADD_BOS: self.add_bos,
            Keys.Tokenizer.ADD_EOS: self.add_eos,
            Keys.Tokenizer.ADD_PREFIX: self.add_space_prefix,
            "tokenizer.ggml.clean_spaces": False,
            SUPPRESS_TOKENS: list(self.suppressed_ids),
            **template_keys(self.chat_templates),
        }
        return {key: value for key, value in keys.items() if value != []}


def load_vocabulary(
    folder: Path,
    *,
    size: int,
    model_config: Mapping[str, Any],
    pre: str | None = None,
    chat_template: Path | None = None,
    prefers_mistral: bool = False,
) -> Vocabulary:
    """Read the tokenizer in `folder`, padded to the `size` rows of the model's embedding.

    `model_config` is the parsed config.json. `pre` names llama.cpp's split rules, in place of
    identifying them, and `chat_template` is a file that replaces the checkpoint's templates.
    `prefers_mistral` puts Mistral's own files before tokenizer.json.
    """
    if not 0 < size <= MAX_VOCABULARY_SIZE:
        raise TokenizerError(
            f"{folder / 'config.json'}: a vocabulary of {size} tokens is outside the limits "
            f"of 1 to {MAX_VOCABULARY_SIZE}. Correct vocab_size."
        )
    pattern, path = _find_tokenizer(folder, prefers_mistral)
    findings = Findings()
    if pattern != "tekken.json" and is_present(folder / "tekken.json"):  # transformers may take either.
        findings.notes.append(f"the tokenizer is {path.name}; tekken.json beside it is read only for --mistral-format")
    settings = read_settings(folder, model_config)
    templates = read_chat_templates(settings, chat_template, findings)
    source = _READERS[pattern](path, settings, pre, findings)
    source, settings = drop_pad_past_embedding(source, settings, size, findings)
    table = build_token_table(source, settings, size, findings)
    special = choose_special_tokens(source, table, settings, findings)
    if special.borrows_bos:
        templates = without_bos_token(templates, findings)

    suppressed = [token_id for token_id in settings.suppressed_ids if 0 <= token_id < size]
    if settings.suppresses_padding:
        padding = (token_id for token_id, kind in enumerate(table.types) if kind == TokenType.UNUSED)
        suppressed = sorted({*suppressed, *padding})

    algorithm = source.algorithm
    scores: tuple[float, ...] = ()
    merges: tuple[str, ...] = ()
    if pre is not None and not isinstance(algorithm, ByteLevelBpe):
        findings.notes.append("--tokenizer-pre has no effect on a SentencePiece tokenizer")
    if isinstance(algorithm, ByteLevelBpe):
        model, pre, add_space_prefix = "gpt2", algorithm.pre, False
        merges = tuple(algorithm.merges)
    elif isinstance(algorithm, LineBpe):
        model, pre, add_space_prefix = "gemma4", "gemma4", False
        merges = tuple(algorithm.merges)
    else:
        model, pre, add_space_prefix = "llama", "default", algorithm.add_space_prefix
        lowest = min(algorithm.scores.values())
        scores = tuple(algorithm.scores.get(token_id, lowest) for token_id in range(size))

    return Vocabulary(
        model=model,
        pre=pre,
        tokens=tuple(table.tokens),
        token_types=tuple(table.types),
        scores=scores,
        merges=merges,
        special_ids=special.ids,
        add_bos=special.add_bos,
        add_eos=special.add_eos,
        add_space_prefix=add_space_prefix,
        chat_templates=templates,
        needs_template=settings.needs_template,
        suppressed_ids=tuple(suppressed),
        findings=findings,
    )


def _find_tokenizer(folder: Path, prefers_mistral: bool) -> tuple[str, Path]:
    """The pattern of `_READERS` that wins, and its file."""
    preferred = _MISTRAL_FILES if prefers_mistral else ()
    for pattern in (*preferred, *_READERS):
        path = _newest_versioned_model(folder) if pattern == _VERSIONED_MODEL else folder / pattern
        if path and is_present(path):
            return pattern, path
    if is_present(folder / "tiktoken.py"):
        raise TokenizerError(
            f"{folder} has no vocabulary, only a tiktoken.py that downloads one, as DBRX had at first. "
            "Copy tokenizer.json and tokenizer_config.json from a later revision of the model."
        )
    raise TokenizerError(
        f"{folder} has no tokenizer: none of {', '.join(_READERS)} is there. "
        "Copy the tokenizer files from the model that this one was trained from."
    )


def _newest_versioned_model(folder: Path) -> Path | None:
    """Mistral's endings are like `.v3` and `.v7m1`."""
    endings = {path: re.fullmatch(r"\.v(\d+)(m\d+)?", path.suffix) for path in folder.glob(_VERSIONED_MODEL)}
    versions = [(int(ending[1]), path) for path, ending in endings.items() if ending]
    return max(versions)[1] if versions else None
