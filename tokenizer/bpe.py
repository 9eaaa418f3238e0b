"""BPE: checks on a vocabulary and its merges, and the choice of `tokenizer.ggml.pre` for byte-level BPE.

Byte-level BPE is llama.cpp's `LLAMA_VOCAB_TYPE_BPE`. A merge is its two parts with a space between. Vocabularies have
hundreds of thousands of entries, so each pass over one is a builtin's loop.
"""

import codecs
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

from tokenizer.files import damaged
from tokenizer.findings import Findings, TokenizerError, examples, quote
from tokenizer.source import ByteLevelBpe
from tokenizer.split_rules import DEEPSEEK_V2, GPT4O, LLAMA3, OTHER_EFFECTS, WHOLE_WORD_NAMES, RuleSet

_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(256)).difference(_PRINTABLE_BYTES))
BYTE_LETTERS = {byte: chr(byte) for byte in _PRINTABLE_BYTES} | {
    byte: chr(0x100 + index) for index, byte in enumerate(_OTHER_BYTES)
}
"""The printable character that stands for each byte in a byte-level vocabulary."""
_LETTERS = "".join(BYTE_LETTERS[byte] for byte in range(256))
_LETTER_BYTES = {ord(letter): byte for byte, letter in BYTE_LETTERS.items()}


def spell_bytes(data: bytes) -> str:
    return codecs.charmap_decode(data, "strict", _LETTERS)[0]


def _text_of(token: str) -> str:
    """The text of a byte-level token; empty unless it is made of whole characters."""
    try:
        return token.translate(_LETTER_BYTES).encode("latin-1").decode()
    except UnicodeError:
        return ""


def checked_ids(vocab: object, path: Path) -> dict[str, int]:
    if not isinstance(vocab, dict) or not vocab:
        raise damaged(path, "the vocabulary is not a map from tokens to ids")
    if set(map(type, vocab.values())) != {int}:
        for token, token_id in vocab.items():
            if type(token_id) is float and token_id.is_integer():
                vocab[token] = int(token_id)
            elif type(token_id) is not int:
                raise damaged(path, f"the id of {quote(token)} is {quote(token_id)}, not a whole number")
    return vocab


def checked_merges(entries: object, ids: dict[str, int], path: Path) -> list[str]:
    """Accept both `"a b"` and `["a", "b"]`."""
    if not isinstance(entries, list):
        raise damaged(path, "the merges are not a list")
    merges: list[str] = entries if set(map(type, entries)) <= {str} else list(map(_joined, entries))
    if set(map(str.count, merges, repeat(" "))) - {1}:
        rank = next(rank for rank, merge in enumerate(merges) if merge.count(" ") != 1)
        raise damaged(path, f"merge {rank + 1} is {quote(entries[rank])}, not two tokens without spaces")
    if not all(map(ids.__contains__, products(merges))):
        merge = next(merge for merge in merges if merge.replace(" ", "") not in ids)
        raise damaged(path, f"the merge {quote(merge)} makes a token that is not in the vocabulary")
    return merges


def _joined(entry: Any) -> str:
    try:
        return entry if isinstance(entry, str) else " ".join(entry)
    except TypeError:
        return ""


def products(merges: Sequence[str]) -> Iterator[str]:
    """The token that each merge makes."""
    return map(str.replace, merges, repeat(" "), repeat(""))


def encoder_of(tokenizer: Any) -> Any:
    """What encodes for a `tokenizers.Tokenizer`: itself before version 1.0, and its compiled form since."""
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def unreachable_tokens(ids: dict[str, int], merges: Sequence[str]) -> dict[str, int]:
    """The tokens that merging their own characters does not rebuild, with the pieces it leaves.

    Only these can tell apart the variants of BPE: by rank or by score, with or without `ignore_merges`.
    """
    from tokenizers import Tokenizer
    from tokenizers.models import BPE

    parted = map(str.partition, merges, repeat(" "))
    pairs = [(left, right) for left, _, right in parted if left in ids and right in ids]
    model = BPE(dict(zip(ids, range(len(ids)), strict=True)), pairs)
    # The model's own method is twice as fast, but tokenizers 1.0 lacks it.
    encode = getattr(model, "tokenize", None) or encoder_of(Tokenizer(model)).encode
    counts = map(len, map(encode, ids))
    return {token: count for token, count in zip(ids, counts, strict=True) if count > 1}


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


def choose_pre_tokenizer(
    model: ByteLevelModel, model_type: str, requested: str | None, findings: Findings
) -> ByteLevelBpe:
    """Choose `tokenizer.ggml.pre`, or check the `requested` one, and report where llama.cpp then differs."""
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
        _compare_other_effects(model, name, findings)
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


def _compare_other_effects(model: ByteLevelModel, name: str, findings: Findings) -> None:
    """Warn of what the name makes llama.cpp do beyond splitting the text."""
    if name in OTHER_EFFECTS:
        findings.warnings.append(f"--tokenizer-pre {name} also makes llama.cpp {OTHER_EFFECTS[name]}")
    if model.ignore_merges == (name in WHOLE_WORD_NAMES):
        return
    unreachable = unreachable_tokens(model.ids, model.merges)
    texts = (_text_of(token) for token in unreachable if token not in model.added_texts)
    words = [text for text in texts if text]
    if not words:
        return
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
    return [text for text in map(_text_of, model.ids) if len(text) > 1 and text.isdecimal()]
