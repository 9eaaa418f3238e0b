"""The parts of tokenizer.json that we use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizer.files import Schema
from tokenizer.findings import TokenizerError
from tokenizer.formats.pipeline import Step
from tokenizer.source import AddedToken


class NumberedToken(AddedToken):
    id: int


class BpeModel(Schema):
    type: str = "BPE"
    vocab: Any = None  # These two are too large to check through a schema.
    merges: Any = None
    dropout: float = 0.0
    unk_token: str | None = None
    continuing_subword_prefix: str = ""
    end_of_word_suffix: str = ""
    byte_fallback: bool = False
    ignore_merges: bool = False


class _Padding(Schema):
    pad_token: str | None = None


class Document(Schema):
    model: BpeModel
    added_tokens: tuple[NumberedToken, ...] = ()
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None
    padding: _Padding | None = None


@dataclass(frozen=True)
class BpeFile:
    path: Path
    model: BpeModel
    ids: dict[str, int]
    merges: list[str]
    added: dict[str, NumberedToken]
    normalizers: list[Step]
    pre_tokenizers: list[Step]


def unsupported(path: Path, problem: str) -> TokenizerError:
    return TokenizerError(
        f"{path}: {problem}. Only byte-level BPE and SentencePiece-style BPE can be converted; "
        "check that this is the model's own tokenizer."
    )
