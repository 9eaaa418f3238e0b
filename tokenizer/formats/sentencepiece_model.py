"""tokenizer.model: a SentencePiece BPE model."""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from tokenizer.files import damaged, read_bytes
from tokenizer.findings import Findings, TokenizerError, examples, quote
from tokenizer.formats.protobuf import fields
from tokenizer.settings import Settings
from tokenizer.source import SentencePieceBpe, Source, TokenType

SPACE = "\u2581"
_MARKER = re.compile(r"<.+>|\[.+\]")  # Like <|user|> or [INST]: not found in ordinary text.

# Field numbers, by message, of sentencepiece_model.proto.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _WHITESPACE_AS_SUFFIX = 3, 24
_ROLE_IDS = {"unknown": (40, 0), "bos": (41, 1), "eos": (42, 2), "padding": (43, -1)}  # With defaults.
_CHARACTER_MAP, _ADD_DUMMY_PREFIX, _REMOVE_EXTRA_WHITESPACES, _ESCAPE_WHITESPACES = 2, 3, 4, 5
_BPE = 2

_Message = dict[int, int | bytes]


@dataclass(frozen=True)
class _Piece:
    text: str
    score: float
    type: TokenType


def read_sentencepiece_model(path: Path, settings: Settings, pre: str | None, findings: Findings) -> Source:
    try:
        pieces, trainer, normalizer = _parse(read_bytes(path))
    except ValueError as error:
        raise damaged(path, f"it is not a SentencePiece model ({error})") from None
    _check_options(trainer, normalizer, path, findings)

    ids: dict[str, int] = {}
    for token_id, piece in enumerate(pieces):
        # llama.cpp looks for user-defined pieces in the raw text, before it marks the spaces.
        text = piece.text.replace(SPACE, " ") if piece.type is TokenType.USER_DEFINED else piece.text
        if ids.setdefault(text, token_id) != token_id:
            raise damaged(path, f"the piece {quote(text)} appears twice")
    types = {index: piece.type for index, piece in enumerate(pieces) if piece.type is not TokenType.NORMAL}
    byte_types = byte_token_types(ids, path)
    if any(kind is TokenType.BYTE and index not in byte_types for index, kind in types.items()):
        raise damaged(path, "a byte piece is not spelt like <0x41>")

    add_space_prefix = settings.add_prefix_space
    if add_space_prefix is None:
        add_space_prefix = bool(normalizer.get(_ADD_DUMMY_PREFIX, True))
    if add_space_prefix:
        _report_extra_spaces(pieces, settings, path, findings)

    role_ids = {role: trainer.get(*field) for role, field in _ROLE_IDS.items()}
    return Source(
        path,
        SentencePieceBpe({index: piece.score for index, piece in enumerate(pieces)}, add_space_prefix),
        ids,
        types | byte_types,
        roles={role: id_ for role, id_ in role_ids.items() if isinstance(id_, int) and id_ in range(len(ids))},
        add_bos_by_default=True,
    )


def byte_token_types(ids: dict[str, int], path: Path) -> dict[int, TokenType]:
    try:
        return {ids[f"<0x{byte:02X}>"]: TokenType.BYTE for byte in range(256)}
    except KeyError as error:
        raise TokenizerError(
            f"{path} has no byte token {error}, so llama.cpp would fail on any character outside "
            "the vocabulary. Use a tokenizer with byte fallback."
        ) from None


def _parse(data: bytes) -> tuple[list[_Piece], _Message, _Message]:
    pieces = []
    sections: dict[int, _Message] = {}
    for number, value in fields(data):
        if not isinstance(value, bytes):
            raise ValueError("it is in another format")
        if number == _PIECE:
            pieces.append(_parse_piece(dict(fields(value))))
        elif number in (_TRAINER, _NORMALIZER):
            sections[number] = dict(fields(value))
    if len(sections) < 2:  # Both follow the pieces.
        raise ValueError("it is truncated")
    return pieces, sections[_TRAINER], sections[_NORMALIZER]


def _parse_piece(message: _Message) -> _Piece:
    match message.get(_TEXT), message.get(_SCORE, bytes(4)), message.get(_TYPE, TokenType.NORMAL):
        case bytes(text), bytes(packed), int(kind) if len(packed) == 4:
            (score,) = struct.unpack("<f", packed)
            if not math.isnan(score):
                return _Piece(text.decode(), score, TokenType(kind))
    raise ValueError("a piece is malformed")


def _check_options(trainer: _Message, normalizer: _Message, path: Path, findings: Findings) -> None:
    if trainer.get(_MODEL_TYPE) != _BPE:
        raise TokenizerError(
            f"{path} is not a BPE model (it may be Unigram), and only BPE can be converted. "
            "Check that this is the model's own tokenizer."
        )
    if trainer.get(_WHITESPACE_AS_SUFFIX) or not normalizer.get(_ESCAPE_WHITESPACES, True):
        raise TokenizerError(
            f"{path} does not start words with {SPACE}, as llama.cpp assumes (treat_whitespace_as_suffix, "
            "escape_whitespaces). Check that this is the model's own tokenizer."
        )
    if normalizer.get(_CHARACTER_MAP):
        findings.warnings.append(f"llama.cpp will not apply the normalization rules of {path.name}")
    if normalizer.get(_REMOVE_EXTRA_WHITESPACES, True):
        findings.warnings.append(f"llama.cpp will not apply the remove_extra_whitespaces of {path.name}")


def _report_extra_spaces(pieces: list[_Piece], settings: Settings, path: Path, findings: Findings) -> None:
    """llama.cpp puts the space prefix after every token that it matches whole, not only at the start."""
    user_defined = [piece.text for piece in pieces if piece.type is TokenType.USER_DEFINED]
    if ordinary := [text for text in user_defined if not _MARKER.fullmatch(text)]:
        findings.warnings.append(
            f"llama.cpp will add a space after these user-defined pieces of {path.name}: {examples(ordinary)}"
        )
    elif user_defined or not settings.space_after_special:
        findings.notes.append("unlike this tokenizer, llama.cpp adds a space after each special token")
