"""Mistral's tekken.json: a block of special tokens, then tiktoken's ranked tokens, with their split rule."""

from base64 import b64decode
from pathlib import Path
from typing import Any

from gguf import TokenType
from pydantic import Field

from tokenizer.bpe import spell_bytes
from tokenizer.byte_level import ByteLevelModel, express_byte_level
from tokenizer.files import MAX_VOCABULARY_SIZE, Schema, damaged, read_json
from tokenizer.findings import Findings, quote
from tokenizer.formats.tiktoken_model import MAX_TOKEN_BYTES, derive_merges
from tokenizer.settings import Settings
from tokenizer.source import AddedToken, Addition, Source
from tokenizer.split_rules import find_rule_set

# Files of these versions need not list their special tokens, which are then the ones below.
_EARLY_VERSIONS = ("v1", "v2", "v3", "v7")
_EARLY_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_ROLES = {"<unk>": "unknown", "<s>": "bos", "</s>": "eos", "<pad>": "padding"}


class _Config(Schema):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int = Field(ge=0, le=MAX_VOCABULARY_SIZE)
    version: str = ""


class _Special(Schema):
    rank: int
    token_str: str


class _Document(Schema):
    config: _Config
    vocab: Any = None  # Too large to check through a schema.
    special_tokens: tuple[_Special, ...] | None = None


def read_tekken(path: Path, settings: Settings, pre: str | None, findings: Findings) -> Source:
    config, specials, ids = _read(path)
    # In the order of Mistral's own tokenizer.json, so that both files give the same merges.
    merges = sorted(derive_merges(ids), key=lambda merge: _merge_order(merge, ids))
    why_unknown = f"this split rule is not among those known to be in llama.cpp:\n  {quote(config.pattern, 2000)}"
    model = ByteLevelModel(path, ids, merges, find_rule_set([config.pattern]), why_unknown, ignore_merges=True)
    algorithm = express_byte_level(model, settings.model_type, pre, findings)

    # A config file may rename a filler, but not a special token that has a name of its own.
    block = range(config.default_num_special_tokens)
    named = {index: text for index, text in enumerate(specials) if text != _filler(index)}
    fillers = {_filler(index): index for index in block if index not in named}
    return Source(
        path,
        algorithm,
        fillers | ids,
        types=dict.fromkeys(fillers.values(), TokenType.CONTROL),
        additions=[Addition(path, index, AddedToken(content=text, special=True)) for index, text in named.items()],
        roles={_ROLES[text]: index for index, text in named.items() if text in _ROLES},
        add_bos_by_default=True,
        heeds_add_eos=False,
    )


def _filler(token_id: int) -> str:
    return f"<SPECIAL_{token_id}>"


def _merge_order(merge: str, ids: dict[str, int]) -> tuple[int, int]:
    left, right = merge.split(" ")
    return ids[left + right], ids[left]


def _read(path: Path) -> tuple[_Config, list[str], dict[str, int]]:
    document = _Document.parse(read_json(path), path)
    return document.config, _special_texts(document, path), _ordinary_ids(document, path)


def _special_texts(document: _Document, path: Path) -> list[str]:
    config, listed = document.config, document.special_tokens
    if listed is None and config.version not in _EARLY_VERSIONS:
        raise damaged(path, f"it lacks the special_tokens list, which version {quote(config.version)} needs")
    if any(token.rank != index for index, token in enumerate(listed or ())):
        raise damaged(path, "the ranks of its special_tokens do not count up from 0")
    texts = list(_EARLY_SPECIALS) if listed is None else [token.token_str for token in listed]
    if len(texts) > config.default_num_special_tokens:
        raise damaged(path, f"its {len(texts)} special tokens are more than default_num_special_tokens")
    return texts


def _ordinary_ids(document: _Document, path: Path) -> dict[str, int]:
    """The file lists more tokens than the model has; `default_vocab_size` says where to stop."""
    first = document.config.default_num_special_tokens
    count = document.config.default_vocab_size - first
    if not isinstance(document.vocab, list) or not 0 < count <= len(document.vocab):
        raise damaged(path, f"its vocab does not hold the {quote(count)} tokens that default_vocab_size implies")
    ids: dict[str, int] = {}
    for rank, entry in enumerate(document.vocab[:count]):
        try:
            token, stated_rank = spell_bytes(b64decode(entry["token_bytes"], validate=True)), entry["rank"]
        except (KeyError, TypeError, ValueError):
            raise damaged(path, f"entry {rank} of its vocab lacks a rank or base64 token_bytes") from None
        if stated_rank != rank:
            raise damaged(path, f"entry {rank} of its vocab has the rank {quote(stated_rank)}")
        if len(token) > MAX_TOKEN_BYTES:
            raise damaged(path, f"the token of rank {rank} is over the limit of {MAX_TOKEN_BYTES} bytes")
        if ids.setdefault(token, first + rank) != first + rank:
            raise damaged(path, f"the token of rank {rank} repeats an earlier one")
    return ids
