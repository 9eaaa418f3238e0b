"""SentencePiece BPE, llama.cpp's `LLAMA_VOCAB_TYPE_SPM`: spaces are U+2581, and bytes are the fallback."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gguf import TokenType

from tokenizer.bpe import BYTE_LETTERS, products, unreachable_tokens
from tokenizer.files import damaged, read_bytes
from tokenizer.findings import Findings, TokenizerError, examples, quote
from tokenizer.formats.pipeline import BpeFile, Step, report_normalizers, unsupported
from tokenizer.source import LineBpe, SentencePieceBpe, Settings, Source

SPACE = "\u2581"
_MARKER = re.compile(r"<.+>|\[.+\]")  # Like <|user|> or [INST]: not found in ordinary text.

_ALTERNATIVE = re.compile(r"(?:\\.|[^\\|])+", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)

# llama.cpp's chat parser looks for these in the generated text, where a control token does not show.
_GEMMA4_MARKUP = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)


def read_sentencepiece_model(path: Path, settings: Settings, pre: str | None, findings: Findings) -> Source:
    """tokenizer.model, or Mistral's tokenizer.model.v3 and the like."""
    model = _parse_model(path)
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
            text = _as_raw_text(text)
        if ids.setdefault(text, token_id) != token_id:
            raise damaged(path, f"the piece {quote(text)} appears twice")
        scores[token_id] = piece.score
        if kind is not TokenType.NORMAL:
            types[token_id] = kind
    byte_types = _byte_token_types(ids, path)
    if any(kind is TokenType.BYTE and index not in byte_types for index, kind in types.items()):
        raise damaged(path, "a byte piece is not spelt like <0x41>")

    add_space_prefix = normalizer.add_dummy_prefix if settings.add_prefix_space is None else settings.add_prefix_space
    if add_space_prefix:
        user_defined = [model.pieces[index].piece for index, kind in types.items() if kind is TokenType.USER_DEFINED]
        _report_extra_spaces(user_defined, path, findings, space_after_special=settings.space_after_special)

    roles = {"unknown": trainer.unk_id, "bos": trainer.bos_id, "eos": trainer.eos_id, "padding": trainer.pad_id}
    return Source(
        path,
        SentencePieceBpe(scores, add_space_prefix),
        ids,
        types | byte_types,
        roles={role: token_id for role, token_id in roles.items() if 0 <= token_id < len(ids)},
        add_bos_by_default=True,
    )


def read_sentencepiece_style(file: BpeFile, settings: Settings, findings: Findings) -> Source:
    """A tokenizer.json that stands for a SentencePiece model."""
    _refuse_byte_level_vocabulary(file)
    user_defined = [piece for step in file.pre_tokenizers for piece in _isolated_pieces(step, file)]
    add_space_prefix = _read_space_handling(file, findings)
    if settings.tokenizer_class == "LlamaTokenizer" and settings.add_prefix_space is not None:
        add_space_prefix = settings.add_prefix_space  # That class rebuilds its steps from the flag.
    if add_space_prefix:
        _note_extra_spaces(file, findings)
        _report_extra_spaces(user_defined, file.path, findings, space_after_special=True)

    types = _byte_token_types(file.ids, file.path)
    names = {"bos": "<s>", "eos": "</s>", "unknown": file.model.unk_token}
    roles = {role: file.ids[text] for role, text in names.items() if text is not None and text in file.ids}
    if "unknown" in roles:
        types[roles["unknown"]] = TokenType.UNKNOWN
    types = {file.ids[piece]: TokenType.USER_DEFINED for piece in user_defined} | types
    raw_texts = {piece: _as_raw_text(piece) for piece in user_defined if _as_raw_text(piece) not in file.ids}
    ids = {raw_texts.get(text, text): token_id for text, token_id in file.ids.items()} if raw_texts else file.ids

    if file.model.ignore_merges and (words := list(_unreachable(file, types))):
        findings.warnings.append(
            f"llama.cpp will not apply the ignore_merges of {file.path.name}, which keeps {examples(words)} whole"
        )
    if settings.model_type.startswith("gemma4") and file.merges and not add_space_prefix:
        algorithm = _line_bpe(file, findings)
        return Source(file.path, algorithm, ids, types, roles=roles)
    scores = _scores_from_merges(file, types, findings)
    return Source(file.path, SentencePieceBpe(scores, add_space_prefix), ids, types, roles=roles)


def _as_raw_text(piece: str) -> str:
    """llama.cpp looks for user-defined pieces in the raw text, before it marks the spaces."""
    return piece.replace(SPACE, " ")


def _byte_token_types(ids: dict[str, int], path: Path) -> dict[int, TokenType]:
    try:
        return {ids[f"<0x{byte:02X}>"]: TokenType.BYTE for byte in range(256)}
    except KeyError as error:
        raise TokenizerError(
            f"{path} has no byte token {error}, so llama.cpp would fail on any character outside "
            "the vocabulary. Use a tokenizer with byte fallback."
        ) from None


def _report_extra_spaces(
    user_defined: Sequence[str], path: Path, findings: Findings, *, space_after_special: bool
) -> None:
    """llama.cpp puts the space prefix after every token that it matches whole, not only at the start."""
    if ordinary := [text for text in user_defined if not _MARKER.fullmatch(text)]:
        findings.warnings.append(
            f"llama.cpp will add a space after these user-defined pieces of {path.name}: {examples(ordinary)}"
        )
    elif user_defined or not space_after_special:
        findings.notes.append("unlike this tokenizer, llama.cpp adds a space after each special token")


def _parse_model(path: Path) -> Any:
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


def _refuse_byte_level_vocabulary(file: BpeFile) -> None:
    if "<0x00>" not in file.ids and all(letter in file.ids for letter in BYTE_LETTERS.values()):
        raise TokenizerError(
            f"{file.path} has a byte-level vocabulary under SentencePiece's steps, so it loses spaces. That is "
            "what the LlamaTokenizer class of transformers 5 saves. Copy tokenizer.json from the base model."
        )


def _isolated_pieces(step: Step, file: BpeFile) -> list[str]:
    """SentencePiece's user-defined pieces, which transformers 5 saves as a Split at each, with ignore_merges."""
    regex = step.pattern.Regex
    if not (step.type == "Split" and step.behavior == "Isolated" and regex and file.model.ignore_merges):
        return []
    pieces = [_ESCAPE.sub(r"\1", alternative) for alternative in _ALTERNATIVE.findall(regex)]
    is_list_of_tokens = "|".join(map(re.escape, pieces)) == regex and all(piece in file.ids for piece in pieces)
    return pieces if is_list_of_tokens else []


def _unreachable(file: BpeFile, types: dict[int, TokenType]) -> dict[str, int]:
    """The ordinary tokens that merging does not rebuild, with the pieces that it leaves."""
    unreachable = unreachable_tokens(file.ids, file.merges).items()
    return {token: pieces for token, pieces in unreachable if token not in file.added and file.ids[token] not in types}


def _scores_from_merges(file: BpeFile, types: dict[int, TokenType], findings: Findings) -> dict[int, float]:
    # llama.cpp joins any two neighbours that spell a token, best score first. That is BPE by rank,
    # except for a token whose two halves the source leaves apart.
    if apart := [token for token, pieces in _unreachable(file, types).items() if pieces == 2]:
        findings.warnings.append(
            f"llama.cpp will form tokens that no merge in {file.path.name} makes: {examples(apart)}"
        )

    scores = dict.fromkeys(file.ids.values(), -float(len(file.merges)))
    # Backwards, so that a token which several merges make keeps the best of their ranks.
    for rank, token in reversed(list(enumerate(products(file.merges)))):
        scores[file.ids[token]] = float(-rank)
    return scores


def _read_space_handling(file: BpeFile, findings: Findings) -> bool:
    """Check that spaces become U+2581, and return whether one is put before the text."""
    marks_spaces = adds_prefix = False
    other_normalizers = []
    has_metaspace_prefix = any(_is_prefixing_metaspace(step) for step in file.pre_tokenizers)
    for step in file.normalizers:
        if step.type == "Replace" and step.pattern.String == " " and step.content == SPACE:
            marks_spaces = True
        elif step.type == "Prepend" and step.prepend == SPACE:
            adds_prefix = True
        elif not (marks_spaces and has_metaspace_prefix and _doubles_leading_space(step)):
            other_normalizers.append(step.type)
    report_normalizers(other_normalizers, file.path, findings)

    normalized = [text for text, token in file.added.items() if token.normalized]
    if adds_prefix and normalized:
        findings.warnings.append(
            f"{file.path.name} matches the normalized tokens {examples(normalized)} only after a space, "
            "but llama.cpp will match them anywhere"
        )

    for step in file.pre_tokenizers:
        if step.type == "Metaspace" and step.replacement == SPACE:
            marks_spaces = True
            adds_prefix |= _is_prefixing_metaspace(step)
            _check_metaspace_split(step, file, findings)
        elif marks_spaces and step.type == "Split" and step.pattern.String == " ":
            continue  # None are left.
        elif not _isolated_pieces(step, file):
            findings.warnings.append(
                f"llama.cpp will not apply the pre_tokenizer {quote(step.type)} of {file.path.name}"
            )
    if not marks_spaces:
        raise unsupported(file.path, f"it has byte_fallback but does not write spaces as {SPACE}")
    return adds_prefix


def _is_prefixing_metaspace(step: Step) -> bool:
    return step.type == "Metaspace" and step.add_prefix_space and step.prepend_scheme != "never"


def _check_metaspace_split(step: Step, file: BpeFile, findings: Findings) -> None:
    if step.split and (spanning := [token for token in products(file.merges) if SPACE in token[1:]]):
        findings.warnings.append(
            f"{file.path.name} has a Metaspace split at every space, but llama.cpp will merge "
            f"across spaces into {examples(spanning)}"
        )


def _doubles_leading_space(step: Step) -> bool:
    """transformers 5 puts this before Metaspace, so that a text with a leading space gets the prefix too."""
    return step.type == "Replace" and step.pattern.Regex == rf"\A{SPACE}" and step.content == 2 * SPACE


def _note_extra_spaces(file: BpeFile, findings: Findings) -> None:
    """Metaspace alone never doubles a leading space. The older Prepend does, exactly as llama.cpp does."""
    is_doubled = any(map(_doubles_leading_space, file.normalizers))
    for step in file.pre_tokenizers:
        if step.type == "Metaspace" and not (is_doubled and step.prepend_scheme == "always"):
            after_special = ", and after each special token" if step.prepend_scheme == "first" else ""
            findings.notes.append(
                "unlike this tokenizer, llama.cpp adds a space before text that starts with one" + after_special
            )


def _line_bpe(file: BpeFile, findings: Findings) -> LineBpe:
    """Gemma 4's tokenizer: BPE by rank over whole lines, with spaces as U+2581 and bytes as a fallback."""
    path = file.path
    with_breaks = [merge for merge in file.merges if "\n" in merge]
    if crossing := [token for token in products(with_breaks) if token.strip("\n")]:
        findings.warnings.append(
            f"{path.name} merges line breaks with other text, but llama.cpp will not form {examples(crossing)}"
        )
    # llama.cpp takes a run of line breaks whole if that is a token.
    runs = {token: token_id for token, token_id in file.ids.items() if not token.strip("\n")}
    merges_of_runs = [merge for merge in with_breaks if not merge.strip("\n ")]
    if unmerged := [token for token in unreachable_tokens(runs, merges_of_runs) if token not in file.added]:
        findings.warnings.append(f"llama.cpp will form tokens that no merge in {path.name} makes: {examples(unmerged)}")
    return LineBpe(file.merges, visible=_GEMMA4_MARKUP)
