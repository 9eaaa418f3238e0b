"""The split rules (pre-tokenizers) that llama.cpp has built in, spelt as publishers spell them.

llama.cpp reads no regex from a GGUF file: `tokenizer.ggml.pre` names one of these sets (`llama_vocab_pre_type`).
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class RuleSet:
    patterns: tuple[str, ...]
    """Applied in turn, each cutting the pieces that the one before left."""
    name: str | None = None
    """The name under which llama.cpp applies these rules and always merges."""
    whole_word_name: str | None = None
    """The name under which it takes a piece that is itself a token unmerged (`ignore_merges`)."""
    aliases: tuple[str, ...] = ()
    """Other names for the same rules, which `--tokenizer-pre` may choose."""
    limit: str | None = None
    """Where llama.cpp's version of the rules departs from the original."""
    is_rough: bool = False
    """Whether `limit` changes the tokens of everyday text, and so is a warning."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in (self.name, self.whole_word_name, *self.aliases) if name)


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UP_TO_3_DIGITS = r"\p{N}{1,3}"
_DIGITS_BY_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_PUNCTUATION = r" ?[\p{P}\p{S}]+[\r\n]*"
_DEEPSEEK_V3_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    f"|{_PUNCTUATION}|{_SPACES}"
)
_YOUTU_SCRIPTS = (
    "[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+"
    f"|[\u3105-\u312f]+|{_HAN_AND_KANA}"
)
_ASIAN_SCRIPTS = (
    "(?:[\u4e00-\u9fff\u3040-\u309f\u30a0-\u30ff\u3400-\u4dbf\uf900-\ufaff\uff65-\uff9f\u2f00-\u2fdf]+"
    "|[\u0e00-\u0e7f]+|[\u0e80-\u0eff]+|[\u1780-\u17ff]+|[\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff]+"
    "|[\uac00-\ud7af\u1100-\u11ff]+)"
)
WITH_NEXT = "merged with next: "
"""Before a pattern whose matches start a piece, and are not pieces of their own."""
DIGIT = r"\p{N}"
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

# Escaped, because an editor that normalises Unicode would change some of these letters.
_DEEPSEEK_V2_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3"
    "\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06"
    "\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"
    "\U0001e900-\U0001e943"
)


def _either(*alternatives: str) -> str:
    return "|".join(alternatives)


def _cased_words(*, ending: str = f"{_CONTRACTION}?", excluding: str = "") -> str:
    """Words that end where lower case turns to upper case."""
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}" + excluding + "]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}" + excluding + "]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_ASCII_CASE_ONLY = "it does not split words at a capital outside ASCII; b9222 also splits at combining marks"
_NO_CASE = "it does not split words at a capital, as in camelCase"

GPT2 = RuleSet((GPT2_PATTERN,), "gpt-2", aliases=("olmo", "mpt", "exaone4", "granite-docling"))
STARCODER = RuleSet((DIGIT, GPT2_PATTERN), "smollm", aliases=("starcoder", "refact", "command-r", "mellum2"))
LLAMA3 = RuleSet(
    (_either(_CONTRACTION, _LEAD + r"\p{L}+", _UP_TO_3_DIGITS, _SYMBOLS, _SPACES),),
    "dbrx",
    whole_word_name="llama-bpe",
    aliases=("glm4", "chatglm-bpe", "llama3", "smaug-bpe", "lfm2"),
)
QWEN2 = RuleSet(
    (_either(_CONTRACTION, _LEAD + r"\p{L}+", DIGIT, _SYMBOLS, _SPACES),),
    "qwen2",
    aliases=("hunyuan", "deepseek-r1-qwen", "bailingmoe", "bailingmoe2", "stablelm2", "solar-open"),
)
QWEN35 = RuleSet(
    (_either(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES),),
    "qwen35",
)
GPT4O = RuleSet(
    (_either(_cased_words(), _UP_TO_3_DIGITS, _SYMBOLS_AND_SLASHES, _SPACES),),
    "gpt-4o",
    aliases=("minimax-m2", "llama4", "inkling2"),
    limit=_ASCII_CASE_ONLY,
)
TEKKEN = RuleSet(
    (_either(_cased_words(ending=""), DIGIT, _SYMBOLS_AND_SLASHES, _SPACES),),
    whole_word_name="tekken",
    aliases=("pixtral",),
    limit=_ASCII_CASE_ONLY,
)
TEKKEN_THOUSANDS = RuleSet(
    (_either(_cased_words(ending=""), _DIGITS_BY_THOUSANDS, _SYMBOLS_AND_SLASHES, _SPACES),),
    whole_word_name="tekken-num3",
    limit="it does not split words at a capital outside ASCII; b9222 lacks these rules",
)
KIMI = RuleSet(
    (_either(r"[\p{Han}]+", _cased_words(excluding=r"&&[^\p{Han}]"), _UP_TO_3_DIGITS, _SYMBOLS, _SPACES),),
    "kimi-k2",
    limit="it does not split camelCase words, and splits words at combining marks, as in Hindi and Thai",
)
DEEPSEEK_V2 = RuleSet(
    (
        r"[\r\n]",
        rf"\s?[{_DEEPSEEK_V2_LETTERS}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        DIGIT,
    ),
    "deepseek-llm",
    limit="it splits differently at spaces outside ASCII",
)
DEEPSEEK_V3 = RuleSet(
    (_UP_TO_3_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3_WORDS), "deepseek-v3", aliases=("hunyuan-dense", "hy_v4")
)
YOUTU = RuleSet(
    (
        _either("[\uac00-\ud7a3\u3131-\u318e]+", _YOUTU_SCRIPTS),
        _either(_cased_words(), DIGIT, _SYMBOLS_AND_SLASHES, _SPACES),
    ),
    whole_word_name="youtu",
    limit=_NO_CASE,
)
YOUTU_WITH_ALL_HANGUL = replace(
    YOUTU,
    patterns=(_either(r"\p{Hangul}+", _YOUTU_SCRIPTS), YOUTU.patterns[1]),
    limit=f"{_NO_CASE}, or around decomposed Hangul",
)
FLINT = RuleSet(
    (_UP_TO_3_DIGITS, _HAN_AND_KANA, _either(_cased_words(), _PUNCTUATION, _SPACES)),
    "flint",
    limit=_NO_CASE,
)
LAGUNA = RuleSet(
    (WITH_NEXT + r"(?:\r?\n)+(?!\r?\n)", *QWEN2.patterns),
    "laguna",
    limit="it splits Windows line endings between CR and LF",
    is_rough=True,
)
COHERE = RuleSet(
    (r"\d{1,3}(?=(?:\d{3})*\b)", *GPT4O.patterns),
    "tiny_aya",
    aliases=("cohere2moe",),
    limit=f"{_NO_CASE}; it differs at several spaces before a number, and in long numbers before a letter",
    is_rough=True,
)
AFMOE = RuleSet(
    (
        DIGIT + "+",
        # These three group the digits by thousands.
        r"\p{Nd}{1,510}(?=(?>\p{Nd}{510})*(?:\P{Nd}|$))|\G\p{Nd}{510}",
        r"\A\p{Nd}{1,2}(?=\p{Nd}{3}+\z)",
        r"\A\p{Nd}{3}|\G\p{Nd}{3}",
        _ASIAN_SCRIPTS,
        _DEEPSEEK_V3_WORDS,
    ),
    "afmoe",
    limit="it differs at several spaces before a number, and where one Asian script meets another",
    is_rough=True,
)
EXAONE_MOE = RuleSet(
    (
        _either(
            _CONTRACTION, _LEAD + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n/]?", _SPACES
        ),
    ),
    "exaone-moe",
)
K2_HORIZON = RuleSet(
    (_either(_CONTRACTION, _LEAD + "(?:\\p{L}|\\p{M}|\u200c|\u200d)+", _UP_TO_3_DIGITS, _SYMBOLS, _SPACES),),
    "k2-horizon",
)

RULE_SETS = (
    *(GPT2, STARCODER, LLAMA3, QWEN2, QWEN35, GPT4O, TEKKEN, TEKKEN_THOUSANDS, KIMI, DEEPSEEK_V2, DEEPSEEK_V3),
    *(YOUTU, YOUTU_WITH_ALL_HANGUL, FLINT, LAGUNA, COHERE, AFMOE, EXAONE_MOE, K2_HORIZON),
)

WHOLE_WORD_NAMES = (
    *("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano", "lfm2", "minicpm5"),
    *("glm4", "glm5", "tekken", "tekken-num3", "pixtral", "youtu", "inkling2", "granite-embed-multi-97m"),
    "nemotron-3.5-embed",
)
"""The names of split rules under which a piece that is itself a token is taken unmerged (`ignore_merges`)."""

OTHER_EFFECTS = {
    **dict.fromkeys(
        ("gemma4", "granite-embed-multi-311m", "mmbert", "sarvam-moe", "domyn-small"),
        "write spaces as \u2581, which a byte-level vocabulary does not",
    ),
    **dict.fromkeys(("jina-v2-de", "jina-v2-es", "jina-v2-code"), "drop the spaces before <mask>"),
}
"""What else the name of a split rule makes llama.cpp do."""

# The names that older runtimes lack, each with the nearest that they have.
LACKING_IN_B9222 = {
    "tekken-num3": "tekken",
    "flint": "deepseek-v3",
    "laguna": "qwen2",
    "inkling2": "gpt-4o",
    "cohere2moe": "tiny_aya",
    "hy_v4": "deepseek-v3",
    "mellum2": "smollm",
    "k2-horizon": "dbrx",
}
LACKING_IN_OLLAMA = {
    **LACKING_IN_B9222,
    **dict.fromkeys(("youtu", "tiny_aya", "cohere2moe"), "gpt-4o"),
    **dict.fromkeys(("exaone-moe", "solar-open"), "qwen2"),
}
# The publisher lists no merges, and converters derive different lists that tokenise alike.
WITH_DERIVED_MERGES = ("kimi-k2",)

_EQUIVALENT_SPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _CONTRACTION,
    r"'(?i:[sdmt]|ll|ve|re)": _CONTRACTION,
    r"'(?:[sdmt]|ll|ve|re)": r"'s|'t|'re|'ve|'m|'ll|'d",
    r"\p{N}{1}": DIGIT,
    r"|\s*[\r\n]|": r"|\s*[\r\n]+|",
    # Possessive forms, where giving a character back could never help the match.
    _LEAD + r"+\p{L}": _LEAD + r"\p{L}",
    r"[^\s\p{L}\p{N}]++": r"[^\s\p{L}\p{N}]+",
}
_NON_ASCII_ESCAPE = re.compile(r"\\u(?!00[0-7])([0-9a-fA-F]{4})")


def _usual_spelling(pattern: str) -> str:
    for spelling, usual in _EQUIVALENT_SPELLINGS.items():
        pattern = pattern.replace(spelling, usual)
    if pattern.endswith(r"|\s+(?!\S)|\s"):  # Only a single space is left for the last alternative.
        pattern += "+"
    return _NON_ASCII_ESCAPE.sub(lambda match: chr(int(match[1], 16)), pattern)


def find_rule_set(patterns: Sequence[str]) -> RuleSet | None:
    wanted = tuple(map(_usual_spelling, patterns))
    return next((rules for rules in RULE_SETS if rules.patterns == wanted), None)
