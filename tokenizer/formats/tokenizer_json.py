"""tokenizer.json: byte-level BPE, or SentencePiece-style BPE with byte fallback."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizer.bpe import BYTE_LETTERS, checked_ids, checked_merges, products, unreachable_tokens
from tokenizer.byte_level import ByteLevelModel, express_byte_level
from tokenizer.files import Schema, parse_json, read_bytes
from tokenizer.findings import Findings, TokenizerError, examples, quote
from tokenizer.formats.pipeline import Step, flatten, identify_rules, report_normalizers, surrounding_ids
from tokenizer.formats.sentencepiece_model import SPACE, byte_token_types
from tokenizer.gemma import express_line_bpe
from tokenizer.settings import Settings
from tokenizer.source import AddedToken, Addition, Algorithm, ByteLevelBpe, SentencePieceBpe, Source, TokenType

_BYTES_IN_UTF8 = (*range(0xC0), *range(0xC2, 0xF5))
_FIRST_MERGE_PAIR = re.compile(rb'"merges": \[(\r?\n *)\[(\r?\n *)"')


class _NumberedToken(AddedToken):
    id: int


class _Model(Schema):
    type: str = "BPE"
    vocab: Any = None  # These two are too large to check through a schema.
    merges: Any = None
    dropout: float = 0.0
    unk_token: str | None = None
    continuing_subword_prefix: str = ""
    end_of_word_suffix: str = ""
    byte_fallback: bool = False
    ignore_merges: bool = False


class _Document(Schema):
    model: _Model
    added_tokens: tuple[_NumberedToken, ...] = ()
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


@dataclass(frozen=True)
class _File:
    path: Path
    model: _Model
    ids: dict[str, int]
    merges: list[str]
    added: dict[str, _NumberedToken]
    normalizers: list[Step]
    pre_tokenizers: list[Step]


def read_tokenizer_json(path: Path, settings: Settings, pre: str | None, findings: Findings) -> Source:
    document = _Document.parse(parse_json(_fold_merge_pairs(read_bytes(path)), path), path)
    model = document.model
    _check_model(model, path, findings)
    ids = checked_ids(model.vocab, path)
    file = _File(
        path,
        model,
        ids,
        merges=checked_merges(model.merges, ids, path),
        added={token.content: token for token in document.added_tokens},
        normalizers=list(flatten(document.normalizer)),
        pre_tokenizers=list(flatten(document.pre_tokenizer)),
    )
    _check_numbering(file, findings)

    algorithm: Algorithm
    types: dict[int, TokenType] = {}
    roles: dict[str, int] = {}
    if any(step.type == "ByteLevel" for step in file.pre_tokenizers):
        algorithm = _byte_level(file, settings, pre, findings)
    elif model.byte_fallback:
        algorithm = _sentencepiece_style(file, settings, findings)
        types = byte_token_types(ids, path)
        names = {"bos": "<s>", "eos": "</s>", "unknown": model.unk_token}
        roles = {role: ids[text] for role, text in names.items() if text is not None and text in ids}
        if "unknown" in roles:
            types[roles["unknown"]] = TokenType.UNKNOWN
    else:
        raise _unsupported(path, "its BPE model has neither a ByteLevel pre_tokenizer nor byte_fallback")

    prefix, suffix = surrounding_ids(document.post_processor, path, findings)
    additions = [Addition(path, token.id, token) for token in document.added_tokens]
    return Source(path, algorithm, ids, types, additions, roles=roles, prefix=prefix, suffix=suffix)


def _fold_merge_pairs(data: bytes) -> bytes:
    """Rewrite indented `["a", "b"]` merges as `"a b"`, to spare the parser a list and a string for each.

    A raw line break cannot occur inside a JSON string, so the text replaced is never part of a token.
    Any layout other than the one that `tokenizers` writes is returned as it is.
    """
    first = _FIRST_MERGE_PAIR.search(data)
    if first is None:
        return data
    pair_break, part_break = first.groups()
    close = b'"' + pair_break + b"]"
    end = data.rfind(close, first.end())
    pairs = data[first.end() : end].replace(close + b"," + pair_break + b"[" + part_break + b'"', b'","')
    merges = pairs.replace(b'",' + part_break + b'"', b" ")
    if end < 0 or b"\n" in merges:
        return data
    return b"".join([data[: first.start()], b'"merges": ["', merges, b'"', data[end + len(close) :]])


def _unsupported(path: Path, problem: str) -> TokenizerError:
    return TokenizerError(
        f"{path}: {problem}. Only byte-level BPE and SentencePiece-style BPE can be converted; "
        "check that this is the model's own tokenizer."
    )


def _check_model(model: _Model, path: Path, findings: Findings) -> None:
    if model.type != "BPE":
        raise _unsupported(path, f"its model type is {quote(model.type)}")
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        raise _unsupported(path, "it marks words with continuing_subword_prefix or end_of_word_suffix")
    if model.dropout:
        findings.warnings.append(f"llama.cpp will not apply the BPE dropout of {path.name}")


def _check_numbering(file: _File, findings: Findings) -> None:
    new_tokens = [token for token in file.added.values() if token.content not in file.ids]
    count = len(file.ids) + len(new_tokens)
    if after_gap := [token.content for token in new_tokens if token.id >= count]:
        findings.warnings.append(
            f"{file.path.name} leaves a gap before the ids of {examples(after_gap)}: "
            "llama.cpp will use the ids as written, where transformers closes the gap"
        )


def _byte_level(file: _File, settings: Settings, pre: str | None, findings: Findings) -> ByteLevelBpe:
    name = file.path.name
    report_normalizers([step.type for step in file.normalizers], file.path, findings)
    # transformers applies the config's flag only to a ByteLevel step that stands alone.
    by_config = settings.add_prefix_space and len(file.pre_tokenizers) == 1
    if by_config or any(step.type == "ByteLevel" and step.add_prefix_space for step in file.pre_tokenizers):
        findings.warnings.append(f"llama.cpp will not apply the add_prefix_space of {name}")
    has_fallback = file.model.unk_token is not None or file.model.byte_fallback
    if has_fallback and any(BYTE_LETTERS[byte] not in file.ids for byte in _BYTES_IN_UTF8):
        findings.warnings.append(f"{name} has no token for some bytes: llama.cpp will drop them, not use the unk_token")

    rules = identify_rules(file.pre_tokenizers)
    shown = "".join(f"\n  {step.describe()}" for step in file.pre_tokenizers)
    model = ByteLevelModel(
        file.path,
        file.ids,
        file.merges,
        rules,
        why_unknown=f"these split rules are not among those known to be in llama.cpp:{shown}",
        ignore_merges=file.model.ignore_merges,
        added_texts=file.added,
    )
    return express_byte_level(model, settings.model_type, pre, findings)


def _sentencepiece_style(file: _File, settings: Settings, findings: Findings) -> Algorithm:
    add_space_prefix = _read_space_handling(file, findings)
    if settings.tokenizer_class == "LlamaTokenizer" and settings.add_prefix_space is not None:
        add_space_prefix = settings.add_prefix_space  # That class rebuilds its steps from the flag.
    if add_space_prefix:
        _note_extra_spaces(file.pre_tokenizers, findings)
    if file.model.ignore_merges:
        findings.warnings.append(f"llama.cpp will not apply the ignore_merges of {file.path.name}")
    if settings.model_type.startswith("gemma4") and file.merges and not add_space_prefix:
        return express_line_bpe(file.path, file.ids, file.merges, file.added, findings)

    # llama.cpp joins any two neighbours that spell a token, best score first. That is BPE by rank,
    # except for a token whose two halves the source leaves apart.
    unreachable = unreachable_tokens(file.ids, file.merges)
    if apart := [token for token, pieces in unreachable.items() if pieces == 2 and token not in file.added]:
        findings.warnings.append(
            f"llama.cpp will form tokens that no merge in {file.path.name} makes: {examples(apart)}"
        )

    scores = dict.fromkeys(file.ids.values(), -float(len(file.merges)))
    for rank, token in reversed(list(enumerate(products(file.merges)))):
        scores[file.ids[token]] = float(-rank)
    return SentencePieceBpe(scores, add_space_prefix)


def _read_space_handling(file: _File, findings: Findings) -> bool:
    """Check that spaces become U+2581, and return whether one is put before the text."""
    marks_spaces = adds_prefix = False
    other_normalizers = []
    for step in file.normalizers:
        if step.type == "Replace" and step.pattern.String == " " and step.content == SPACE:
            marks_spaces = True
        elif step.type == "Prepend" and step.prepend == SPACE:
            adds_prefix = True
        else:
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
            adds_prefix |= step.add_prefix_space and step.prepend_scheme != "never"
            _check_metaspace_split(step, file, findings)
        elif not (marks_spaces and step.type == "Split" and step.pattern.String == " "):  # None are left.
            findings.warnings.append(
                f"llama.cpp will not apply the pre_tokenizer {quote(step.type)} of {file.path.name}"
            )
    if not marks_spaces:
        raise _unsupported(file.path, f"it has byte_fallback but does not write spaces as {SPACE}")
    return adds_prefix


def _check_metaspace_split(step: Step, file: _File, findings: Findings) -> None:
    if step.split and (spanning := [token for token in products(file.merges) if SPACE in token[1:]]):
        findings.warnings.append(
            f"{file.path.name} has a Metaspace split at every space, but llama.cpp will merge "
            f"across spaces into {examples(spanning)}"
        )


def _note_extra_spaces(pre_tokenizers: list[Step], findings: Findings) -> None:
    """Metaspace never doubles a leading space. The older Prepend does, exactly as llama.cpp does."""
    for step in pre_tokenizers:
        if step.type == "Metaspace":
            after_special = ", and after each special token" if step.prepend_scheme == "first" else ""
            findings.notes.append(
                "unlike this tokenizer, llama.cpp adds a space before text that starts with one" + after_special
            )
