"""Checks on a BPE vocabulary and its merges. A merge is its two parts with a space between.

Vocabularies have hundreds of thousands of entries, so each pass over one is a builtin's loop.
"""

import codecs
from collections.abc import Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

from tokenizer.files import damaged
from tokenizer.findings import quote

_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(256)).difference(_PRINTABLE_BYTES))
BYTE_LETTERS = {byte: chr(byte) for byte in _PRINTABLE_BYTES} | {
    byte: chr(0x100 + index) for index, byte in enumerate(_OTHER_BYTES)
}
"""The printable character that stands for each byte in a byte-level vocabulary."""
_LETTERS = "".join(BYTE_LETTERS[byte] for byte in range(256))
_LETTER_BYTES = {ord(letter): byte for byte, letter in BYTE_LETTERS.items()}


def spell_bytes(data: bytes) -> str:
    return codecs.charmap_decode(data, "strict", _LETTERS)[0]


def text_of(token: str) -> str:
    """The text of a byte-level token; empty unless it is made of whole characters."""
    try:
        return token.translate(_LETTER_BYTES).encode("latin-1").decode()
    except UnicodeError:
        return ""


def checked_ids(vocab: object, path: Path) -> dict[str, int]:
    if not isinstance(vocab, dict) or not vocab:
        raise damaged(path, "the vocabulary is not a map from tokens to ids")
    if set(map(type, vocab.values())) != {int}:
        for token, token_id in vocab.items():
            if type(token_id) is float and token_id.is_integer():
                vocab[token] = int(token_id)
            elif type(token_id) is not int:
                raise damaged(path, f"the id of {quote(token)} is {quote(token_id)}, not a whole number")
    return vocab


def checked_merges(entries: object, ids: dict[str, int], path: Path) -> list[str]:
    """Accept both `"a b"` and `["a", "b"]`."""
    if not isinstance(entries, list):
        raise damaged(path, "the merges are not a list")
    merges: list[str] = entries if set(map(type, entries)) <= {str} else list(map(_joined, entries))
    if set(map(str.count, merges, repeat(" "))) - {1}:
        rank = next(rank for rank, merge in enumerate(merges) if merge.count(" ") != 1)
        raise damaged(path, f"merge {rank + 1} is {quote(entries[rank])}, not two tokens without spaces")
    if not all(map(ids.__contains__, products(merges))):
        merge = next(merge for merge in merges if merge.replace(" ", "") not in ids)
        raise damaged(path, f"the merge {quote(merge)} makes a token that is not in the vocabulary")
    return merges


def _joined(entry: Any) -> str:
    try:
        return entry if isinstance(entry, str) else " ".join(entry)
    except TypeError:
        return ""


def products(merges: Sequence[str]) -> Iterator[str]:
    return map(str.replace, merges, repeat(" "), repeat(""))


def encoder_of(tokenizer: Any) -> Any:
    """What encodes for a `tokenizers.Tokenizer`: itself before version 1.0, and its compiled form since."""
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def unreachable_tokens(ids: dict[str, int], merges: Sequence[str]) -> dict[str, int]:
    """The tokens that merging their own characters does not rebuild, with the pieces it leaves.

    Only these can tell apart the variants of BPE: by rank or by score, with or without `ignore_merges`.
    """
    from tokenizers import Tokenizer
    from tokenizers.models import BPE

    parted = map(str.partition, merges, repeat(" "))
    pairs = [(left, right) for left, _, right in parted if left in ids and right in ids]
    model = BPE(dict(zip(ids, range(len(ids)), strict=True)), pairs)
    # The model's own method is twice as fast, but tokenizers 1.0 lacks it.
    encode = getattr(model, "tokenize", None) or encoder_of(Tokenizer(model)).encode
    counts = map(len, map(encode, ids))
    return {token: count for token, count in zip(ids, counts, strict=True) if count > 1}
