"""Text to ids, from the `tokenizer.*` keys alone, so that every format of tokenizer is served alike."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gguf import Keys, TokenType

from tokenizer.bpe import encoder_of
from tokenizer.formats.spm import SPACE
from tokenizer.split_rules import LLAMA3, RULE_SETS, WHOLE_WORD_NAMES, WITH_NEXT


class Encoder:
    """It treats special tokens as llama.cpp does, and adds none."""

    def __init__(self, keys: Mapping[str, Any]) -> None:
        from tokenizers import Tokenizer

        tokens, types = keys[Keys.Tokenizer.LIST], keys[Keys.Tokenizer.TOKEN_TYPE]
        self._ids = {token: index for index, token in enumerate(tokens)}
        self._is_byte_level = keys[Keys.Tokenizer.MODEL] == "gpt2"
        self._prefix = " " if keys.get(Keys.Tokenizer.ADD_PREFIX) else ""
        pre = keys[Keys.Tokenizer.PRE]
        rules = next((rules for rules in RULE_SETS if pre in rules.names), None)
        # Llama 3's stand in for split rules that only llama.cpp knows.
        self.knows_split_rules = rules is not None or not self._is_byte_level

        def of_types(*wanted: TokenType) -> list[str]:
            return [token for token, kind in zip(tokens, types, strict=True) if kind in wanted]

        self._always_whole = _any_of(of_types(TokenType.USER_DEFINED))
        self._special = _any_of(of_types(TokenType.USER_DEFINED, TokenType.CONTROL, TokenType.UNKNOWN))
        if scores := keys.get(Keys.Tokenizer.SCORES):
            pairs = _pairs_by_score(of_types(TokenType.NORMAL), self._ids, scores)
        else:
            pairs = (merge.partition(" ")[::2] for merge in keys.get(Keys.Tokenizer.MERGES, ()))
        model = {
            "type": "BPE",
            "vocab": self._ids,
            "merges": [pair for pair in pairs if pair[0] in self._ids and pair[1] in self._ids],
            "byte_fallback": not self._is_byte_level,
            "ignore_merges": pre in WHOLE_WORD_NAMES,
        }
        splitting = _byte_level_pre_tokenizer((rules or LLAMA3).patterns) if self._is_byte_level else None
        document: dict[str, Any] = {"version": "1.0", "added_tokens": [], "pre_tokenizer": splitting, "model": model}
        self._bpe = encoder_of(Tokenizer.from_str(json.dumps(document)))

    def __call__(self, text: str, parse_special: bool) -> list[int]:
        """Without `parse_special`, the text of a control token is ordinary text."""
        ids: list[int] = []
        whole_tokens = self._special if parse_special else self._always_whole
        for position, piece in enumerate(whole_tokens.split(text)):
            if position % 2:  # `split` puts what the pattern matched between the other pieces
                ids.append(self._ids[piece])
            elif piece:
                spelt = piece if self._is_byte_level else (self._prefix + piece).replace(" ", SPACE)
                ids += self._bpe.encode(spelt, add_special_tokens=False).ids
        return ids


def _any_of(texts: Sequence[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"  # which never matches
    return re.compile(f"({alternatives})")


def _pairs_by_score(
    tokens: Sequence[str], ids: Mapping[str, int], scores: Sequence[float]
) -> Iterator[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the token with the best score."""
    for token in sorted(tokens, key=lambda token: -scores[ids[token]]):
        yield from ((token[:cut], token[cut:]) for cut in range(1, len(token)))


def _byte_level_pre_tokenizer(patterns: Sequence[str]) -> dict[str, Any]:
    splits = [
        {
            "type": "Split",
            "pattern": {"Regex": pattern.removeprefix(WITH_NEXT)},
            "behavior": "MergedWithNext" if pattern.startswith(WITH_NEXT) else "Isolated",
            "invert": False,
        }
        for pattern in patterns
    ]
    spelling = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [*splits, spelling]}
