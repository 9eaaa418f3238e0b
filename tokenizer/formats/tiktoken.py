"""tiktoken's ranked tokens, which list no merges.

Kimi's and Moonlight's tiktoken.model and Hunyuan's hy.tiktoken have a base64 token and its rank on each line. Mistral's
tekken.json has the same in JSON.
"""

from base64 import b64decode
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gguf import TokenType
from pydantic import Field

from tokenizer.bpe import ByteLevelModel, choose_pre_tokenizer, spell_bytes
from tokenizer.files import MAX_VOCABULARY_SIZE, Schema, damaged, read_bytes, read_json
from tokenizer.findings import Findings, quote
from tokenizer.formats.pipeline import report_normalizers
from tokenizer.source import AddedToken, Addition, Settings, Source
from tokenizer.split_rules import KIMI, QWEN2, find_rule_set

_KIMI_SPECIAL_IDS = 256  # which follow those of the file, whether or not a config names them
# Only the publisher's Python code names these. Their ids follow those of the file.
_HUNYUAN_SPECIALS = ("endoftext", "startoftext", "bos", "eos", "pad", *(f"extra_{number}" for number in range(205)))
_MAX_TOKEN_BYTES = 4096  # Deriving a token's merges takes time quadratic in its length.

# tekken.json of these versions need not list their special tokens, which are then the ones below.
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


def read_tiktoken_model(path: Path, settings: Settings, pre: str | None, findings: Findings) -> Source:
    ids = _read_ranks(path)
    is_kimi = settings.tokenizer_class == "TikTokenTokenizer" or settings.model_type.startswith("kimi")
    model = ByteLevelModel(
        path,
        ids,
        _derive_merges(ids),
        KIMI if is_kimi else None,
        why_unknown="this format has no split rules, and the config files do not say that it is Kimi's.",
        ignore_merges=True,
    )
    # The special ids are counted from the end of the file, so a file cut short would shift them all.
    first_special = min((addition.id for addition in settings.additions), default=len(ids))
    if is_kimi and first_special > len(ids):
        raise damaged(path, f"it looks truncated: it has {len(ids)} tokens, and the next id is {first_special}")
    reserved = range(len(ids), len(ids) + (_KIMI_SPECIAL_IDS if is_kimi else 0))
    return Source(path, choose_pre_tokenizer(model, settings.model_type, pre, findings), ids, reserved=reserved)


def read_hunyuan_tiktoken(path: Path, settings: Settings, pre: str | None, findings: Findings) -> Source:
    # The publisher's loader disregards the ranks: it counts the lines, less those that repeat a token.
    tokens = dict.fromkeys(token for _, token, _ in _read_lines(path))
    ids = {token: rank for rank, token in enumerate(tokens)}
    additions = [
        Addition(path, token_id, AddedToken(content=f"<|{name}|>", special=True))
        for token_id, name in enumerate(_HUNYUAN_SPECIALS, len(ids))
    ]
    if (stop := max(settings.stop_ids, default=0)) > additions[-1].id:
        raise damaged(path, f"it looks truncated: it has {len(ids)} tokens, and generation stops at id {stop}")
    report_normalizers(["NFC"], path, findings)
    model = ByteLevelModel(path, ids, _derive_merges(ids), QWEN2, why_unknown="", ignore_merges=True)
    return Source(path, choose_pre_tokenizer(model, settings.model_type, pre, findings), ids, additions=additions)


def read_tekken(path: Path, settings: Settings, pre: str | None, findings: Findings) -> Source:
    """A block of special tokens, then the ranked tokens, with their split rule."""
    config, specials, ids = _read_tekken_file(path)
    # In the order of Mistral's own tokenizer.json, so that both files give the same merges.
    merges = sorted(_derive_merges(ids), key=lambda merge: _merge_order(merge, ids))
    why_unknown = f"this split rule is not among those known to be in llama.cpp:\n  {quote(config.pattern, 2000)}"
    model = ByteLevelModel(path, ids, merges, find_rule_set([config.pattern]), why_unknown, ignore_merges=True)
    algorithm = choose_pre_tokenizer(model, settings.model_type, pre, findings)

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


def _read_ranks(path: Path) -> dict[str, int]:
    ids: dict[str, int] = {}
    for number, token, rank in _read_lines(path):
        if ids.setdefault(token, rank) != rank:
            raise damaged(path, f"line {number} repeats an earlier token")
    return ids


def _read_lines(path: Path) -> Iterator[tuple[int, str, int]]:
    """Each line's number, token and rank."""
    for number, line in enumerate(read_bytes(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            encoded, digits = line.split()
            token, rank = spell_bytes(b64decode(encoded, validate=True)), int(digits)
        except ValueError:
            raise damaged(path, f"line {number} is not a base64 token and a rank") from None
        if len(token) > _MAX_TOKEN_BYTES:
            raise damaged(path, f"the token on line {number} is over the limit of {_MAX_TOKEN_BYTES} bytes")
        yield number, token, rank


def _derive_merges(ids: dict[str, int]) -> list[str]:
    """tiktoken joins any two neighbours that spell a token, lowest rank first: list every such pair."""
    known = set(ids)  # a set finds an absent text in one look at memory, and a dict in two
    return [
        f"{left} {right}"
        for token in sorted(ids, key=ids.__getitem__)
        for cut in range(1, len(token))
        if (left := token[:cut]) in known and (right := token[cut:]) in known
    ]


def _filler(token_id: int) -> str:
    return f"<SPECIAL_{token_id}>"


def _merge_order(merge: str, ids: dict[str, int]) -> tuple[int, int]:
    left, right = merge.split(" ")
    return ids[left + right], ids[left]


def _read_tekken_file(path: Path) -> tuple[_Config, list[str], dict[str, int]]:
    """Its config, the texts of its special tokens, and the ids of the others."""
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
        if len(token) > _MAX_TOKEN_BYTES:
            raise damaged(path, f"the token of rank {rank} is over the limit of {_MAX_TOKEN_BYTES} bytes")
        if ids.setdefault(token, first + rank) != first + rank:
            raise damaged(path, f"the token of rank {rank} repeats an earlier one")
    return ids
