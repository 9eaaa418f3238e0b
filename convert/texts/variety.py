"""Degenerate text, on which a model sees only a few of the inputs that it will meet.

Its importance matrix calls the other columns unimportant, which can be worse than having none. Copies also raise an
expert's count of tokens, by which the encoder knows how far to trust it. docs/texts.md has the measurements.
"""

import re
from collections.abc import Sequence

import numpy as np

from convert.arrays import Array
from convert.errors import InputError
from convert.remarks import Remarks

_NEARLY_ALL = 0.95
_FEW_TOKENS = 8  # a table of digits has more
_BLANK = re.compile(r"(\s|[ĠĊĉč▁]|<0x(09|0A|0D|20)>)+")  # as byte-level BPE and SentencePiece spell it
_GRAM = 8
_MANY_COPIES = 8
# A passage that is repeated is refused up to these lengths. Data sets may have whole records twice, so they are
# refused only for a mere phrase.
_LONGEST_PASSAGE, _LONGEST_PHRASE = 4096, 16


def check_variety(name: str, ids: Array, vocabulary: Sequence[str], remarks: Remarks, *, is_plain: bool) -> None:
    """`ids` are the tokens of one text that will be used, in their order."""
    fault = _few_tokens(ids, vocabulary)
    if not fault and (length := _repeated_length(ids)):
        fault = f"repeat the same {length:,} or so over and over"
        if length > (_LONGEST_PASSAGE if is_plain else _LONGEST_PHRASE):
            remarks.note(f"the first {len(ids):,} tokens of {name} {fault}. Varied text would calibrate better.")
            return
    if fault:
        raise InputError(
            f"{name} is too repetitive to calibrate on: its first {len(ids):,} tokens {fault}. That can make a worse "
            "file than no calibration. Give varied text, such as prose, code and conversations, even if it is short."
        )


def _few_tokens(ids: Array, vocabulary: Sequence[str]) -> str | None:
    tokens, counts = np.unique(ids, return_counts=True)
    is_blank = [bool(_BLANK.fullmatch(vocabulary[token])) for token in tokens]
    if counts[is_blank].sum() >= _NEARLY_ALL * len(ids):
        return "are nearly all whitespace"
    needed = int(np.searchsorted(np.sort(counts)[::-1].cumsum(), _NEARLY_ALL * len(ids))) + 1
    if needed <= min(_FEW_TOKENS, len(ids) // _MANY_COPIES):
        return "are nearly all the same one" if needed == 1 else f"are nearly all the same {needed}"
    return None


def _repeated_length(ids: Array) -> int | None:
    """The number of different n-grams, if the text is many copies of them.

    Its second half must bring next to no new one. That spares chats under one long system prompt, and logs.
    """
    if len(ids) < 2 * _GRAM:
        return None
    hashes = np.zeros(len(ids) - _GRAM + 1, np.uint64)
    for offset in range(_GRAM):
        hashes = hashes * np.uint64(0x9E3779B97F4A7C15) + ids[offset : offset + len(hashes)].astype(np.uint64)
    _, first_places = np.unique(hashes, return_index=True)
    is_exhausted = np.count_nonzero(first_places > len(ids) // 2) <= len(ids) // 1000
    return len(first_places) if is_exhausted and len(first_places) * _MANY_COPIES <= len(ids) else None
