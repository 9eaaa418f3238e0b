"""tokenizer.model, or Mistral's tokenizer.model.v3 and the like: a SentencePiece BPE model."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gguf import TokenType

from tokenizer.files import damaged, read_bytes
from tokenizer.findings import Findings, TokenizerError, examples, quote
from tokenizer.settings import Settings
from tokenizer.source import SentencePieceBpe, Source

SPACE = "\u2581"
_MARKER = re.compile(r"<.+>|\[.+\]")  # Like <|user|> or [INST]: not found in ordinary text.


def read_sentencepiece_model(path: Path, settings: Settings, pre: str | None, findings: Findings) -> Source:
    model = _parse(path)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    _check_options(trainer, normalizer, path, findings)

    ids: dict[str, int] = {}
    scores: dict[int, float] = {}
    types: dict[int, TokenType] = {}
    for token_id, piece in enumerate(model.pieces):
        text, kind = piece.piece, TokenType(piece.type)  # GGUF numbers the types as SentencePiece does.
        if not isinstance(text, str) or math.isnan(piece.score):  # protobuf gives bytes for invalid UTF-8.
            raise damaged(path, f"piece {token_id} is malformed")
        if kind is TokenType.USER_DEFINED:
            text = as_raw_text(text)
        if ids.setdefault(text, token_id) != token_id:
            raise damaged(path, f"the piece {quote(text)} appears twice")
        scores[token_id] = piece.score
        if kind is not TokenType.NORMAL:
            types[token_id] = kind
    byte_types = byte_token_types(ids, path)
    if any(kind is TokenType.BYTE and index not in byte_types for index, kind in types.items()):
        raise damaged(path, "a byte piece is not spelt like <0x41>")

    add_space_prefix = normalizer.add_dummy_prefix if settings.add_prefix_space is None else settings.add_prefix_space
    if add_space_prefix:
        user_defined = [model.pieces[index].piece for index, kind in types.items() if kind is TokenType.USER_DEFINED]
        report_extra_spaces(user_defined, path, findings, space_after_special=settings.space_after_special)

    roles = {"unknown": trainer.unk_id, "bos": trainer.bos_id, "eos": trainer.eos_id, "padding": trainer.pad_id}
    return Source(
        path,
        SentencePieceBpe(scores, add_space_prefix),
        ids,
        types | byte_types,
        roles={role: token_id for role, token_id in roles.items() if 0 <= token_id < len(ids)},
        add_bos_by_default=True,
    )


def as_raw_text(piece: str) -> str:
    """llama.cpp looks for user-defined pieces in the raw text, before it marks the spaces."""
    return piece.replace(SPACE, " ")


def byte_token_types(ids: dict[str, int], path: Path) -> dict[int, TokenType]:
    try:
        return {ids[f"<0x{byte:02X}>"]: TokenType.BYTE for byte in range(256)}
    except KeyError as error:
        raise TokenizerError(
            f"{path} has no byte token {error}, so llama.cpp would fail on any character outside "
            "the vocabulary. Use a tokenizer with byte fallback."
        ) from None


def report_extra_spaces(
    user_defined: Sequence[str], path: Path, findings: Findings, *, space_after_special: bool
) -> None:
    """llama.cpp puts the space prefix after every token that it matches whole, not only at the start."""
    if ordinary := [text for text in user_defined if not _MARKER.fullmatch(text)]:
        findings.warnings.append(
            f"llama.cpp will add a space after these user-defined pieces of {path.name}: {examples(ordinary)}"
        )
    elif user_defined or not space_after_special:
        findings.notes.append("unlike this tokenizer, llama.cpp adds a space after each special token")


def _parse(path: Path) -> Any:
    # Only the message itself shows the user-defined pieces and the options; SentencePieceProcessor hides them.
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    unreadable = damaged(path, "it is truncated, or is not a SentencePiece model")
    try:
        model = ModelProto.FromString(read_bytes(path))
    except DecodeError:
        raise unreadable from None
    if not (model.HasField("trainer_spec") and model.HasField("normalizer_spec")):  # Both follow the pieces.
        raise unreadable
    return model


def _check_options(trainer: Any, normalizer: Any, path: Path, findings: Findings) -> None:
    if trainer.model_type != trainer.BPE:
        raise TokenizerError(
            f"{path} is not a BPE model (it may be Unigram), and only BPE can be converted. "
            "Check that this is the model's own tokenizer."
        )
    if trainer.treat_whitespace_as_suffix or not normalizer.escape_whitespaces:
        raise TokenizerError(
            f"{path} does not start words with {SPACE}, as llama.cpp assumes (treat_whitespace_as_suffix, "
            "escape_whitespaces). Check that this is the model's own tokenizer."
        )
    if normalizer.precompiled_charsmap:
        findings.warnings.append(f"llama.cpp will not apply the normalization rules of {path.name}")
    if normalizer.remove_extra_whitespaces:
        findings.warnings.append(f"llama.cpp will not apply the remove_extra_whitespaces of {path.name}")
