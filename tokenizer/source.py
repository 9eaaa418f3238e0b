"""What every file format is read into, before the config files have their say."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gguf import TokenType

from tokenizer.files import Schema


class AddedToken(Schema):
    """A token that is matched in the raw text, before any splitting or merging."""

    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


@dataclass(frozen=True)
class Addition:
    """One file's claim that an added token has this id."""

    path: Path
    id: int
    token: AddedToken


@dataclass(frozen=True)
class ByteLevelBpe:
    pre: str
    merges: Sequence[str]


@dataclass(frozen=True)
class SentencePieceBpe:
    scores: dict[int, float]
    add_space_prefix: bool


@dataclass(frozen=True)
class LineBpe:
    """BPE by rank over whole lines, as Gemma 4 has it."""

    merges: Sequence[str]
    visible: Sequence[str]
    """Special tokens that must show in generated text."""


Algorithm = ByteLevelBpe | SentencePieceBpe | LineBpe


@dataclass(frozen=True)
class Source:
    path: Path
    algorithm: Algorithm
    ids: dict[str, int]
    """The base vocabulary."""
    types: dict[int, TokenType] = field(default_factory=dict)
    """Only for tokens that are not NORMAL."""
    additions: Sequence[Addition] = ()
    reserved: range = range(0)
    """Ids that are control tokens even where no file names them."""
    roles: dict[str, int] = field(default_factory=dict)
    """The `bos`, `eos`, `unknown` and `padding` ids, where the file itself gives them."""
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()
    """The ids that the file puts around every text."""
    add_bos_by_default: bool = False
    heeds_add_eos: bool = True
    """Whether the library that reads this file applies the `add_eos_token` of tokenizer_config.json."""
    pad_text: str | None = None
    """The token that the file itself pads batches with."""
