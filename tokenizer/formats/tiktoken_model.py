"""tiktoken.model, as Kimi and Moonlight ship it, and Hunyuan's hy.tiktoken: a base64 token and its rank a line."""

from base64 import b64decode
from collections.abc import Iterator
from pathlib import Path

from tokenizer.bpe import spell_bytes
from tokenizer.byte_level import ByteLevelModel, express_byte_level
from tokenizer.files import damaged, read_bytes
from tokenizer.findings import Findings
from tokenizer.formats.pipeline import report_normalizers
from tokenizer.settings import Settings
from tokenizer.source import AddedToken, Addition, Source
from tokenizer.split_rules import KIMI, QWEN2

_RESERVED_IDS = 256
# Only the publisher's Python code names these. Their ids follow those of the file.
_HUNYUAN_SPECIALS = ("endoftext", "startoftext", "bos", "eos", "pad", *(f"extra_{number}" for number in range(205)))
MAX_TOKEN_BYTES = 4096  # Deriving a token's merges takes time quadratic in its length.


def read_tiktoken_model(path: Path, settings: Settings, pre: str | None, findings: Findings) -> Source:
    ids = _read_ranks(path)
    is_kimi = settings.tokenizer_class == "TikTokenTokenizer" or settings.model_type.startswith("kimi")
    model = ByteLevelModel(
        path,
        ids,
        derive_merges(ids),
        KIMI if is_kimi else None,
        why_unknown="this format has no split rules, and the config files do not say that it is Kimi's.",
        ignore_merges=True,
    )
    # The special ids are counted from the end of the file, so a file cut short would shift them all.
    first_special = min((addition.id for addition in settings.additions), default=len(ids))
    if is_kimi and first_special > len(ids):
        raise damaged(path, f"it looks truncated: it has {len(ids)} tokens, and the next id is {first_special}")
    reserved = range(len(ids), len(ids) + (_RESERVED_IDS if is_kimi else 0))
    return Source(path, express_byte_level(model, settings.model_type, pre, findings), ids, reserved=reserved)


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
    model = ByteLevelModel(path, ids, derive_merges(ids), QWEN2, why_unknown="", ignore_merges=True)
    return Source(path, express_byte_level(model, settings.model_type, pre, findings), ids, additions=additions)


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
        if len(token) > MAX_TOKEN_BYTES:
            raise damaged(path, f"the token on line {number} is over the limit of {MAX_TOKEN_BYTES} bytes")
        yield number, token, rank


def derive_merges(ids: dict[str, int]) -> list[str]:
    """tiktoken joins any two neighbours that spell a token, lowest rank first: list every such pair."""
    return [
        f"{token[:cut]} {token[cut:]}"
        for token in sorted(ids, key=ids.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
