"""One text as token ids."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from convert.arrays import Array
from convert.errors import InputError
from convert.remarks import Remarks
from convert.specs.texts import Text
from convert.texts import files
from convert.texts.conversations import RecordRenderer

Encode = Callable[[str, bool], list[int]]  # a text, and whether special tokens in it count as such

_UP_TO_LAST_WORD = re.compile(r".*\w(?=\s)", re.DOTALL)
_LEAD = "1"  # stands for the text before a piece, so that the piece does not count as the start of one


def files_of(text: Text, remarks: Remarks, for_calibrating: bool) -> list[files.File]:
    if not text.dataset:
        return [files.File(str(text), lambda: text.location.open("rb"))]
    from convert.texts.hub import dataset_files  # here, since huggingface_hub is slow to import

    return dataset_files(text.dataset, remarks, for_calibrating=for_calibrating)


class Reader:
    """One text, which is read and tokenised only as far as its chunks are taken."""

    def __init__(
        self, text: Text, parts: Sequence[files.File], encode: Encode, keys: Mapping[str, Any], bos: int | None
    ) -> None:
        self.name = str(text)
        self._parts, self._encode, self._bos = parts, encode, bos
        self.records = RecordRenderer(self.name, keys)
        self.is_plain = False
        self._tokens = 0

    def chunks(self, context: int) -> Generator[Array]:
        """At least one."""
        pending: list[int] = []
        has_chunks = False
        for ids in self._ids():
            pending += ids
            if whole := len(pending) // context * context:
                has_chunks = True
                yield from np.array(pending[:whole], np.int32).reshape(-1, context)
                del pending[:whole]
        if not self._tokens:
            raise InputError(f"{self.name} is empty. Give a file of text or conversations.")
        if not has_chunks:
            raise InputError(
                f"{self.name} is too short: it has {self._tokens:,} tokens, and one chunk takes {context:,}. Add text, "
                "or lower --context."
            )

    def _ids(self) -> Iterator[list[int]]:
        for file in self._parts:
            with files.contents(file) as found:
                if isinstance(found, files.PlainText):
                    self.is_plain = True
                    yield [] if self._bos is None else [self._bos]
                    yield from self._encoded(found.blocks, is_plain=True)
                else:
                    for text in map(self.records.text_of, found):
                        blocks = (text[start : start + files.BLOCK] for start in range(0, len(text), files.BLOCK))
                        yield from self._encoded(blocks, is_plain=False)

    def _encoded(self, blocks: Iterable[str], *, is_plain: bool) -> Iterator[list[int]]:
        """As in llama.cpp, plain text has no special tokens, and its last newline is dropped."""
        for number, piece in enumerate(_pieces(iter(blocks), "\n" if is_plain else "")):
            lead = _LEAD if number else ""
            ids = self._encode(lead + piece, not is_plain)[len(self._encode(lead, False)) if lead else 0 :]
            self._tokens += len(ids)
            yield ids


def _pieces(blocks: Iterator[str], dropped_end: str) -> Iterator[str]:
    """They end with a word, where tokenizers cut anyway. A tokenizer takes some 250 bytes for each character."""
    text = next(blocks, "")
    for following in blocks:
        last_word = _UP_TO_LAST_WORD.match(text)
        cut = last_word.end() if last_word else len(text)
        yield text[:cut]
        text = text[cut:] + following
    if text := text.removesuffix(dropped_end):
        yield text
