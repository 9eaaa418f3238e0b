"""Files of text, cut into chunks of equal length as llama-imatrix and llama-perplexity cut them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from gguf import Keys

from convert.arrays import Array
from convert.errors import InputError
from convert.remarks import Remarks
from convert.specs import TextSpec
from convert.specs.texts import Text
from convert.texts.conversations import is_conversations, rendered_conversations

Encode = Callable[[str, bool], list[int]]  # a text, and whether special tokens in it count as such

_PIECE = 2**17  # characters that are tokenised at once
_UP_TO_LAST_WORD = re.compile(r".*\w(?=\s)", re.DOTALL)
_LEAD = "1"  # stands for the text before a piece, so that the piece does not count as the start of one


def read_chunks(
    texts: Sequence[Text],
    encode: Encode,
    keys: Mapping[str, Any],
    spec: TextSpec,
    remarks: Remarks,
    *,
    for_calibrating: bool = False,
) -> Array:
    """An array of [chunks, context]. The files take turns, so that --tokens leaves some of each."""
    context, most_tokens = spec.context, spec.tokens
    by_file = [_chunks_of(text.location, encode, keys, context) for text in texts]
    started = [chain([next(chunks)], chunks) for chunks in by_file]  # a bad file is refused, whatever the limit
    in_turns = (chunk for turn in zip_longest(*started) for chunk in turn if chunk is not None)
    return np.stack(list(islice(in_turns, most_tokens and most_tokens // context)))


def _chunks_of(path: Path, encode: Encode, keys: Mapping[str, Any], context: int) -> Iterator[Array]:
    """At least one. Where a model wants BOS, it takes the place of each chunk's first token."""
    bos = keys.get(Keys.Tokenizer.BOS_ID) if keys.get(Keys.Tokenizer.ADD_BOS) else None
    pending = [] if bos is None or is_conversations(path) else [bos]
    total, start = 0, len(pending)
    for ids in _ids_of(path, encode, keys):
        total += len(ids)
        pending += ids
        whole = len(pending) // context * context
        chunks, pending = np.array(pending[:whole], np.int32).reshape(-1, context), pending[whole:]
        if bos is not None:
            chunks[:, 0] = bos
        yield from chunks
    if not total:
        raise InputError(f"{path} is empty. Give a file of text, or JSONL conversations.")
    if start + total < context:
        raise InputError(
            f"{path} is too short: it has {total:,} tokens, and one chunk takes {context:,}. Add text, or lower "
            "--context."
        )


def _ids_of(path: Path, encode: Encode, keys: Mapping[str, Any]) -> Iterator[list[int]]:
    if path.suffix.lower() == ".json":
        raise InputError(
            f"{path} may hold conversations or plain text. Name it .jsonl, with one conversation on each line, or .txt."
        )
    try:
        with path.open(encoding="utf-8-sig") as file:
            if is_conversations(path):
                yield from (encode(text, True) for text in rendered_conversations(file, path, keys))
                return
            lead = len(encode(_LEAD, False))
            for number, piece in enumerate(_pieces(file)):
                if "\0" in piece:
                    raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
                yield encode(_LEAD + piece, False)[lead:] if number else encode(piece, False)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _pieces(file: TextIO) -> Iterator[str]:
    """They end with a word, where tokenizers cut anyway. As in llama.cpp, the file's last newline is dropped."""
    text = file.read(_PIECE)
    while following := file.read(_PIECE):
        last_word = _UP_TO_LAST_WORD.match(text)
        cut = last_word.end() if last_word else len(text)
        yield text[:cut]
        text = text[cut:] + following
    yield text.removesuffix("\n")
