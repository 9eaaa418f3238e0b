"""Texts, cut into chunks of equal length as llama-imatrix and llama-perplexity cut them, and checked for variety."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np
from gguf import Keys

from convert.arrays import Array
from convert.errors import InputError
from convert.remarks import Remarks, doing
from convert.specs import TextSpec
from convert.specs.values import Text

if TYPE_CHECKING:
    from convert.texts.reader import Encode

_NEARLY_ALL = 0.95
_FEW_TOKENS = 8  # a table of digits has more
_BLANK = re.compile(r"(\s|[ĠĊĉč▁]|<0x(09|0A|0D|20)>)+")  # as byte-level BPE and SentencePiece spell it
_GRAM = 8  # the tokens in an n-gram
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # odd, with its bits well mixed
_MANY_COPIES = 8
# A passage that is repeated is refused up to these lengths. Data sets may have whole records twice, so they are
# refused only for a mere phrase.
_LONGEST_PASSAGE, _LONGEST_PHRASE = 4096, 16


@doing("reading the text")
def read_chunks(
    texts: Sequence[Text],
    encode: "Encode",
    keys: Mapping[str, Any],
    spec: TextSpec,
    remarks: Remarks,
    *,
    for_calibrating: bool = False,
) -> Array:
    """An array of [chunks, context]. The texts take turns, so that --tokens leaves some of each.

    Where a model wants BOS, it takes the place of each chunk's first token.
    """
    from convert.texts.reader import Reader, parts_of  # here, so that other jobs start no later for them

    bos = keys.get(Keys.Tokenizer.BOS_ID) if keys.get(Keys.Tokenizer.ADD_BOS) else None
    readers = []
    for text in texts:
        parts = parts_of(text, remarks, for_calibrating=for_calibrating)
        readers.append(Reader(text, parts, encode, keys, bos))
    most_chunks = spec.tokens and spec.tokens // spec.context  # None for all
    with ExitStack() as stack:
        by_text = [stack.enter_context(closing(reader.chunks(spec.context))) for reader in readers]
        started = [chain([next(chunks)], chunks) for chunks in by_text]  # a bad file is refused, whatever the limit
        taken = list(islice(_in_turns(started), most_chunks))
    for number, reader in enumerate(readers):
        reader.records.report(remarks)
        if for_calibrating and (own := [chunk for owner, chunk in taken if owner == number]):
            vocabulary = keys[Keys.Tokenizer.LIST]
            _check_variety(reader.name, np.concatenate(own), vocabulary, remarks, is_plain=reader.is_plain)
    chunks = np.stack([chunk for _, chunk in taken])
    if bos is not None:
        chunks[:, 0] = bos
    return chunks


def digest_of(text: Text) -> str:
    """It changes when the text does: the SHA-256 of a local file, or an address on the Hub with its commit."""
    if text.is_builtin:
        from convert.texts import builtin

        return builtin.digest("calibration")
    if not text.dataset:
        with text.location.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    from convert.texts.hub import list_dataset

    commit, _ = list_dataset(text.dataset)
    return f"{text} {commit}"


def _in_turns(by_text: Sequence[Iterator[Array]]) -> Iterator[tuple[int, Array]]:
    """Each chunk with the number of its text. None is read before it is asked for."""
    waiting = dict(enumerate(by_text))
    while waiting:
        for number, chunks in list(waiting.items()):
            if (chunk := next(chunks, None)) is None:
                del waiting[number]
            else:
                yield number, chunk


def _check_variety(name: str, ids: Array, vocabulary: Sequence[str], remarks: Remarks, *, is_plain: bool) -> None:
    """Refuse degenerate text. `ids` are the tokens of one text that will be used, in their order.

    On such text a model sees only a few of the inputs that it will meet. Its imatrix calls the other columns
    unimportant, which can be worse than having none. Copies also raise an expert's count of tokens, by which the
    encoder knows how far to trust it.
    """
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
        hashes = hashes * _HASH_FACTOR + ids[offset : offset + len(hashes)].astype(np.uint64)
    _, first_places = np.unique(hashes, return_index=True)
    is_exhausted = np.count_nonzero(first_places > len(ids) // 2) <= len(ids) // 1000
    return len(first_places) if is_exhausted and len(first_places) * _MANY_COPIES <= len(ids) else None
