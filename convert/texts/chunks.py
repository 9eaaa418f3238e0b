"""Texts, cut into chunks of equal length as llama-imatrix and llama-perplexity cut them."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np
from gguf import Keys

from convert.arrays import Array
from convert.remarks import Remarks
from convert.specs import TextSpec
from convert.specs.values import Text

if TYPE_CHECKING:
    from convert.texts.reader import Encode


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
    from convert.texts.reader import Reader, files_of  # here, so that other jobs start no later for them
    from convert.texts.variety import check_variety

    bos = keys.get(Keys.Tokenizer.BOS_ID) if keys.get(Keys.Tokenizer.ADD_BOS) else None
    readers = [Reader(text, files_of(text, remarks, for_calibrating), encode, keys, bos) for text in texts]
    with ExitStack() as stack:
        by_text = [stack.enter_context(closing(reader.chunks(spec.context))) for reader in readers]
        started = [chain([next(chunks)], chunks) for chunks in by_text]  # a bad file is refused, whatever the limit
        taken = list(islice(_in_turns(started), spec.tokens and spec.tokens // spec.context))
    for number, reader in enumerate(readers):
        reader.records.report(remarks)
        if for_calibrating and (own := [chunk for owner, chunk in taken if owner == number]):
            vocabulary = keys[Keys.Tokenizer.LIST]
            check_variety(reader.name, np.concatenate(own), vocabulary, remarks, is_plain=reader.is_plain)
    chunks = np.stack([chunk for _, chunk in taken])
    if bos is not None:
        chunks[:, 0] = bos
    return chunks


def digest_of(text: Text) -> str:
    """It changes when the text does: the SHA-256 of a local file, or an address on the Hub with its commit."""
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
