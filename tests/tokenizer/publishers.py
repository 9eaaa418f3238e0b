"""Split rules as publishers write them, kept apart from the product's own table."""

import json

from fixtures.quantised import PRODUCERS
from fixtures.tokenizers import GLM_PATTERN, TEKKEN_PATTERN, byte_level, sequence, split
from tests.support.real import real_file, skip_or_fail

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
_LFM25 = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s"
_QWEN2 = GLM_PATTERN.replace("{1,3}", "")
_FLINT_WORDS = O200K.replace(r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*", r" ?[\p{P}\p{S}]+[\r\n]*")
_EXAONE = (
    _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]?"
    r"|\s*[\r\n]|\s+(?!\S)|\s+"
)
_TRINITY = (
    r"\p{Nd}{1,510}(?=(?>\p{Nd}{510})*(?:\P{Nd}|$))|\G\p{Nd}{510}",
    r"\A\p{Nd}{1,2}(?=\p{Nd}{3}+\z)",
    r"\A\p{Nd}{3}|\G\p{Nd}{3}",
    r"(?:[\u4E00-\u9FFF\u3040-\u309F\u30A0-\u30FF\u3400-\u4DBF\uf900-\uFAFF\uFF65-\uFF9F\u2F00-\u2FDF]+"
    r"|[\u0E00-\u0E7F]+|[\u0E80-\u0EFF]+|[\u1780-\u17FF]+|[\u1000-\u109F\uAA60-\uAA7F\uA9E0-\uA9FF]+"
    r"|[\uAC00-\uD7AF\u1100-\u11FF]+)",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)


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
    "hunyuan": (_splits(_QWEN2), False, "qwen2"),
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
    "youtu-2b": (_splits(_YOUTU_SCRIPTS.replace("[가-힣ㄱ-ㆎ]", r"\p{Hangul}"), _O200K_SINGLE_DIGITS), True, "youtu"),
    "lfm2.5": (_splits(_LFM25), True, "llama-bpe"),
    "inkling2": (_splits(O200K), True, "inkling2"),
    "flint": (_splits(r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", _FLINT_WORDS), False, "flint"),
    "laguna": (sequence(split(r"(?:\r?\n)+(?!\r?\n)", "MergedWithNext"), _splits(_QWEN2)), False, "laguna"),
    "cohere2_moe": (_splits(r"\d{1,3}(?=(?:\d{3})*\b)", O200K), False, "tiny_aya"),
    "afmoe": (sequence({"type": "Digits", "individual_digits": False}, _splits(*_TRINITY)), False, "afmoe"),
    "k2_horizon": (_splits(GLM_PATTERN.replace(r"\p{L}+", r"(?:\p{L}|\p{M}|\u200C|\u200D)+")), False, "k2-horizon"),
    "exaone_moe": (_splits(_EXAONE), False, "exaone-moe"),
}


def published_rules(name):
    return json.loads(real_file(f"pretokenizers/{name}").read_text(encoding="utf-8"))


def mistral_file(name):
    """One of the published tokenizers that mistral-common ships."""
    path = PRODUCERS / "mistral_common" / "data" / name
    if not path.exists():
        skip_or_fail("mistral-common is absent; `make test` installs it")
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
