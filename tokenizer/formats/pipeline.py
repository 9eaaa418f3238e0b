"""The parts of tokenizer.json that we use: its model, and the normalizers, pre-tokenizers and post-processors."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from tokenizer.files import Schema, damaged
from tokenizer.findings import Findings, TokenizerError, examples, quote
from tokenizer.source import AddedToken
from tokenizer.split_rules import DIGIT, GPT2_PATTERN, WITH_NEXT, RuleSet, find_rule_set


class Pattern(Schema):
    Regex: str | None = None
    String: str | None = None


class _Reference(Schema):
    id: str


class _TemplateItem(Schema):
    SpecialToken: _Reference | None = None


class _TemplateToken(Schema):
    ids: list[int]


class Step(Schema):
    """Any step. Each type uses a few of these keys; the defaults are those of `tokenizers`."""

    type: str
    # Sequence
    normalizers: tuple["Step", ...] = ()
    pretokenizers: tuple["Step", ...] = ()
    processors: tuple["Step", ...] = ()
    # Split, Replace, Prepend, Digits
    pattern: Pattern = Pattern.model_construct()
    behavior: str = ""
    invert: bool = False
    content: str = ""
    prepend: str = ""
    individual_digits: bool = False
    # ByteLevel, Metaspace
    add_prefix_space: bool = True
    use_regex: bool = True
    replacement: str = ""
    prepend_scheme: str = "always"
    split: bool = True
    # TemplateProcessing, RobertaProcessing, BertProcessing
    single: tuple[_TemplateItem, ...] = ()
    special_tokens: dict[str, _TemplateToken] = Field(default_factory=dict)
    cls: tuple[str, int] | None = None
    sep: tuple[str, int] | None = None

    def describe(self) -> str:
        return json.dumps(self.model_dump(exclude_unset=True), ensure_ascii=False)[:2000]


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


def flatten(step: Step | None) -> Iterator[Step]:
    if step and step.type == "Sequence":
        for inner in (*step.normalizers, *step.pretokenizers, *step.processors):
            yield from flatten(inner)
    elif step:
        yield step


def identify_rules(pre_tokenizers: Sequence[Step]) -> RuleSet | None:
    *splits, last = pre_tokenizers
    if last.type != "ByteLevel":
        return None
    patterns = []
    for step in splits:
        pattern = _pattern_of(step)
        if pattern is None:
            return None
        patterns.append(pattern)
    return find_rule_set([*patterns, GPT2_PATTERN] if last.use_regex else patterns)


def _pattern_of(step: Step) -> str | None:
    """The regex at whose matches this step cuts the text, if that is all it does."""
    regex = step.pattern.Regex
    if step.type == "Digits":
        return DIGIT if step.individual_digits else DIGIT + "+"
    if step.type != "Split" or regex is None:
        return None
    if step.behavior == "MergedWithNext" and not step.invert:
        return WITH_NEXT + regex
    # Keeping only the matches drops nothing if the regex matches all text, as each one-regex set does.
    keeps_all = step.behavior == "Removed" and step.invert and find_rule_set([regex])
    return regex if step.behavior == "Isolated" or keeps_all else None


def report_normalizers(names: Sequence[str], path: Path, findings: Findings) -> None:
    """llama.cpp normalises nothing."""
    if "NFC" in names:
        findings.notes.append(
            "llama.cpp does not apply this tokenizer's NFC normalisation, "
            "so text with decomposed accents is tokenised differently"
        )
    if others := [name for name in names if name != "NFC"]:
        findings.warnings.append(f"llama.cpp will not apply the normalizer {examples(others)} of {path.name}")


def surrounding_ids(post_processor: Step | None, path: Path, findings: Findings) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before and after a text."""
    prefix: list[int] = []
    suffix: list[int] = []
    for step in flatten(post_processor):
        if step.type == "TemplateProcessing":
            before, after = _template_ids(step, path)
            prefix, suffix = before + prefix, suffix + after
        elif step.cls and step.sep:
            prefix, suffix = [step.cls[1], *prefix], [*suffix, step.sep[1]]
        elif step.type != "ByteLevel":  # That one only adjusts offsets.
            findings.warnings.append(f"llama.cpp will not apply the post_processor {quote(step.type)} of {path.name}")
    return prefix, suffix


def _template_ids(step: Step, path: Path) -> tuple[list[int], list[int]]:
    before: list[int] = []
    after: list[int] = []
    side = before
    for item in step.single:
        if item.SpecialToken is None:
            side = after
        elif token := step.special_tokens.get(item.SpecialToken.id):
            side += token.ids
        else:
            raise damaged(path, f"the post_processor uses {quote(item.SpecialToken.id)} but gives it no id")
    return before, after
