"""Split rules as publishers write them, kept apart from the product's own table."""

import json

import pytest

from fixtures.quantised import PRODUCERS
from fixtures.tokenizers import GLM_PATTERN, TEKKEN_PATTERN, byte_level, sequence, split
from tests.support.real import real_file

_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
)
_O200K_SINGLE_DIGITS = O200K.replace("{1,3}", "")
TEKKEN_THOUSANDS = TEKKEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}|")
_QWEN35 = _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES
_LING = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s+"
)
_YOUTU_SCRIPTS = "[가-힣ㄱ-ㆎ]+|[！…“”‘’—：；，、-〿︰-﹏]+|[ㄅ-ㄯ]+|[一-龥぀-ゟ゠-ヿ]+"


def _splits(*patterns):
    return sequence(*map(split, patterns), byte_level())


# By family: the pre_tokenizer (or the publisher's file that has it), ignore_merges, llama.cpp's name.
FAMILIES = {
    "gpt-2": (byte_level(use_regex=True), False, "gpt-2"),
    "starcoder": (sequence({"type": "Digits", "individual_digits": True}, byte_level(True)), False, "smollm"),
    "llama-3": (_splits(GLM_PATTERN), True, "llama-bpe"),
    "phi-4": (sequence(split(GLM_PATTERN, "Removed", invert=True), byte_level()), False, "dbrx"),
    "glm": ("glm.json", True, "glm4"),
    "qwen3": ("qwen3.json", False, "qwen2"),
    "hunyuan": (_splits(GLM_PATTERN.replace("{1,3}", "")), False, "qwen2"),
    "ling": (_splits(_LING), False, "qwen2"),
    "qwen3.5": (_splits(_QWEN35), False, "qwen35"),
    "gpt-oss": (_splits(O200K), True, "gpt-4o"),
    "minimax-m2": (sequence(split(O200K, "Removed", invert=True), byte_level()), False, "gpt-4o"),
    "tekken": (_splits(_O200K_SINGLE_DIGITS.replace(_CONTRACTION + "?", "")), True, "tekken"),
    "tekken-num3": (_splits(TEKKEN_THOUSANDS), True, "tekken-num3"),
    "kimi": ("kimi-k2.json", False, "kimi-k2"),
    "deepseek-v2": ("deepseek-v2.json", False, "deepseek-llm"),
    "deepseek-v3": ("deepseek-v3.json", False, "deepseek-v3"),
    "youtu": (_splits(_YOUTU_SCRIPTS, _O200K_SINGLE_DIGITS), True, "youtu"),
}


def published_rules(name):
    return json.loads(real_file(f"pretokenizers/{name}").read_text(encoding="utf-8"))


def mistral_file(name):
    """One of the published tokenizers that mistral-common ships."""
    path = PRODUCERS / "mistral_common" / "data" / name
    if not path.exists():
        pytest.skip("mistral-common is absent; `make test` installs it")
    return path


def pre_tokenizer_of(family):
    rules = FAMILIES[family][0]
    if isinstance(rules, dict):
        return rules
    document = published_rules(rules)
    if "pat_str" in document:
        return _splits(document["pat_str"])
    *steps, last = document["pre_tokenizer"]["pretokenizers"]
    return sequence(*steps, {"trim_offsets": True, **last})
