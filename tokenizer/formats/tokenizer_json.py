"""tokenizer.json: byte-level BPE, or SentencePiece-style BPE with byte fallback."""

import re
from dataclasses import replace
from pathlib import Path

from tokenizer.bpe import BYTE_LETTERS, ByteLevelModel, checked_ids, checked_merges, choose_pre_tokenizer
from tokenizer.files import parse_json, read_bytes
from tokenizer.findings import Findings, examples, quote
from tokenizer.formats.pipeline import (
    BpeFile,
    BpeModel,
    Document,
    NumberedToken,
    flatten,
    identify_rules,
    report_normalizers,
    surrounding_ids,
    unsupported,
)
from tokenizer.formats.spm import read_sentencepiece_style
from tokenizer.source import Addition, ByteLevelBpe, Settings, Source
from tokenizer.split_rules import TEKKEN

_BYTES_IN_UTF8 = (*range(0xC0), *range(0xC2, 0xF5))
_LEAST_TEKKEN_SIZE = 100_000  # transformers applies fix_mistral_regex only to larger vocabularies.
_FIRST_MERGE_PAIR = re.compile(rb'"merges": \[(\r?\n *)\[(\r?\n *)"')


def read_tokenizer_json(path: Path, settings: Settings, pre: str | None, findings: Findings) -> Source:
    document = Document.parse(parse_json(_fold_merge_pairs(read_bytes(path)), path), path)
    model = document.model
    _check_model(model, path, findings)
    ids = checked_ids(model.vocab, path)
    file = BpeFile(
        path,
        model,
        ids,
        merges=checked_merges(model.merges, ids, path),
        added={token.content: token for token in document.added_tokens},
        normalizers=list(flatten(document.normalizer)),
        pre_tokenizers=list(flatten(document.pre_tokenizer)),
    )
    _check_numbering(file, findings)

    if any(step.type == "ByteLevel" for step in file.pre_tokenizers):
        source = Source(path, _byte_level(file, settings, pre, findings), ids)
    elif model.byte_fallback:
        source = read_sentencepiece_style(file, settings, findings)
    else:
        raise unsupported(path, "its BPE model has neither a ByteLevel pre_tokenizer nor byte_fallback")

    prefix, suffix = surrounding_ids(document.post_processor, path, findings)
    additions = [Addition(path, token.id, token) for token in document.added_tokens]
    pad_text = document.padding.pad_token if document.padding else None
    return replace(source, additions=additions, prefix=prefix, suffix=suffix, heeds_add_eos=False, pad_text=pad_text)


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


def _check_model(model: BpeModel, path: Path, findings: Findings) -> None:
    if model.type != "BPE":
        raise unsupported(path, f"its model type is {quote(model.type)}")
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        raise unsupported(path, "it marks words with continuing_subword_prefix or end_of_word_suffix")
    if model.dropout:
        findings.warnings.append(f"llama.cpp will not apply the BPE dropout of {path.name}")


def _check_numbering(file: BpeFile, findings: Findings) -> None:
    new_tokens = [token for token in file.added.values() if token.content not in file.ids]
    count = len(file.ids) + len(new_tokens)
    if after_gap := [token.content for token in new_tokens if token.id >= count]:
        are_unused = all("reserved" in text for text in _renumbered(new_tokens, len(file.ids)))  # As in Kolibri.
        remarks = findings.notes if are_unused else findings.warnings
        remarks.append(
            f"{file.path.name} leaves a gap before the ids of {examples(after_gap)}: "
            "llama.cpp will use the ids as written, where transformers closes the gap"
        )


def _renumbered(tokens: list[NumberedToken], first_id: int) -> list[str]:
    """The tokens whose ids change when they are counted up from `first_id`."""
    return [token.content for token_id, token in enumerate(tokens, first_id) if token.id != token_id]


def _byte_level(file: BpeFile, settings: Settings, pre: str | None, findings: Findings) -> ByteLevelBpe:
    name = file.path.name
    report_normalizers([step.type for step in file.normalizers], file.path, findings)
    # transformers applies the config's flag only to a ByteLevel step that stands alone.
    by_config = settings.add_prefix_space and len(file.pre_tokenizers) == 1
    if by_config or any(step.type == "ByteLevel" and step.add_prefix_space for step in file.pre_tokenizers):
        findings.warnings.append(f"llama.cpp will not apply the add_prefix_space of {name}")
    has_fallback = file.model.unk_token is not None or file.model.byte_fallback
    if has_fallback and any(BYTE_LETTERS[byte] not in file.ids for byte in _BYTES_IN_UTF8):
        findings.warnings.append(f"{name} has no token for some bytes: llama.cpp will drop them, not use the unk_token")

    is_fixed = settings.fixes_mistral_regex and len(file.ids) > _LEAST_TEKKEN_SIZE
    rules = TEKKEN if is_fixed else identify_rules(file.pre_tokenizers)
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
    return choose_pre_tokenizer(model, settings.model_type, pre, findings)
