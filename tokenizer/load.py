"""From a checkpoint folder to a `Vocabulary`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizer.chat_templates import read_chat_templates, without_bos_token
from tokenizer.files import MAX_VOCABULARY_SIZE, is_present
from tokenizer.findings import Findings, TokenizerError
from tokenizer.formats.spm import read_sentencepiece_model
from tokenizer.formats.tiktoken import read_hunyuan_tiktoken, read_tekken, read_tiktoken_model
from tokenizer.formats.tokenizer_json import read_tokenizer_json
from tokenizer.formats.vocab_merges import read_vocab_and_merges
from tokenizer.source import ByteLevelBpe, LineBpe, read_settings
from tokenizer.stopping import choose_special_tokens
from tokenizer.token_table import build_token_table, drop_pad_past_embedding
from tokenizer.vocabulary import Vocabulary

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
        suppressed_ids=tuple(token_id for token_id in settings.suppressed_ids if 0 <= token_id < size),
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
