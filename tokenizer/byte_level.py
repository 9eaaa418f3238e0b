"""Chooses `tokenizer.ggml.pre` for a byte-level BPE tokenizer, and checks what the name implies."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tokenizer.bpe import text_of, unreachable_tokens
from tokenizer.findings import Findings, TokenizerError, examples, quote
from tokenizer.implied import OTHER_EFFECTS, WHOLE_WORD_NAMES
from tokenizer.source import ByteLevelBpe
from tokenizer.split_rules import DEEPSEEK_V2, GPT4O, LLAMA3, RuleSet


@dataclass(frozen=True)
class ByteLevelModel:
    """A byte-level tokenizer as its files describe it."""

    path: Path
    ids: dict[str, int]
    merges: list[str]
    rules: RuleSet | None
    why_unknown: str
    """What to tell the user if `rules` is None."""
    ignore_merges: bool = False
    added_texts: Collection[str] = ()


def express_byte_level(
    model: ByteLevelModel, model_type: str, requested: str | None, findings: Findings
) -> ByteLevelBpe:
    if not model.merges:
        raise TokenizerError(f"{model.path} has no merges, which llama.cpp needs. Download it again.")
    if requested is not None:
        name = _check_requested(model, requested, findings)
    elif model.rules:
        name = _choose_name(model, model.rules, model_type)
    else:
        raise TokenizerError(
            f"{model.path}: {model.why_unknown}\n"
            "If llama.cpp has these split rules under some name, pass --tokenizer-pre NAME."
        )
    if model.rules and name in model.rules.names:
        _compare_rules(model, model.rules, name, findings)
    if model.rules is None or name in model.rules.names:  # Any other name has drawn a warning already.
        _compare_implied(model, name, findings)
    return ByteLevelBpe(name, model.merges)


def _choose_name(model: ByteLevelModel, rules: RuleSet, model_type: str) -> str:
    if model.ignore_merges and rules.whole_word_name:
        # GLM shares Llama 3's rules, but has no BOS, and Ollama knows it only by its own name.
        is_glm = model_type.startswith(("glm", "chatglm")) or "[gMASK]" in model.added_texts
        return "glm4" if rules is LLAMA3 and is_glm else rules.whole_word_name
    # Older runtimes lack this name, so it is only for a family that they lack too.
    if model.ignore_merges and rules is GPT4O and model_type.startswith("inkling"):
        return "inkling2"
    return rules.names[0]


def _check_requested(model: ByteLevelModel, name: str, findings: Findings) -> str:
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise TokenizerError(f"--tokenizer-pre {quote(name)} is not a name. Give one such as llama-bpe.")
    if model.rules is None:
        findings.notes.append(
            f"--tokenizer-pre {name} is taken on trust: it was not checked against the split rules "
            "of this tokenizer, and llama.cpp will not load a name that it does not know"
        )
    elif name not in model.rules.names:
        findings.warnings.append(
            f"--tokenizer-pre {name} is not a known name for the split rules in {model.path.name}, "
            f"which llama.cpp calls {model.rules.names[0]}"
        )
    return name


def _compare_implied(model: ByteLevelModel, name: str, findings: Findings) -> None:
    if name in OTHER_EFFECTS:
        findings.warnings.append(f"--tokenizer-pre {name} also makes llama.cpp {OTHER_EFFECTS[name]}")
    if model.ignore_merges != (name in WHOLE_WORD_NAMES):
        unreachable = unreachable_tokens(model.ids, model.merges)
        texts = (text_of(token) for token in unreachable if token not in model.added_texts)
        if words := [text for text in texts if text]:
            names = model.rules.names if model.rules else ()
            better = [other for other in names if (other in WHOLE_WORD_NAMES) == model.ignore_merges]
            advice = f"; with --tokenizer-pre {better[0]}, a current llama.cpp agrees" if better else ""
            findings.warnings.append(
                f"{model.path.name} has ignore_merges {'on' if model.ignore_merges else 'off'}, unlike "
                f"llama.cpp's {name}, so these words may be tokenised differently: {examples(words)}{advice}"
            )


def _compare_rules(model: ByteLevelModel, rules: RuleSet, name: str, findings: Findings) -> None:
    if rules.limit:
        remarks = findings.warnings if rules.is_rough else findings.notes
        remarks.append(f"llama.cpp only approximates the {name} split rules: {rules.limit}")
    if rules is LLAMA3 and "<|im_middle|>" in model.added_texts:
        findings.notes.append(
            f"{model.path.name} has Kimi's tokens but Llama 3's split rules, as transformers saves a tiktoken.model "
            "without Kimi's code; for Kimi's own rules, convert with the publisher's tokenizer files"
        )
    # llama.cpp keeps a run of digits together here, which matters only if digits can merge.
    if rules is DEEPSEEK_V2 and (numbers := _tokens_of_several_digits(model)):
        findings.warnings.append(
            f"{model.path.name} splits numbers into single digits, but llama.cpp's {name} "
            f"will merge them into {examples(numbers)}"
        )


def _tokens_of_several_digits(model: ByteLevelModel) -> list[str]:
    return [text for text in map(text_of, model.ids) if len(text) > 1 and text.isdecimal()]
