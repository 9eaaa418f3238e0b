"""Engram hashes classes of tokens, so that spellings of one word pick the same rows."""

from collections.abc import Sequence

_UNDECODABLE = "\N{REPLACEMENT CHARACTER}"


def token_classes(tokens: Sequence[str]) -> list[int]:
    """One number for byte-level tokens that differ only in case, accents or spaces, in order of first appearance."""
    from tokenizers import Regex, decoders, normalizers  # here, since few families need it

    decode = decoders.ByteLevel().decode
    steps = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    fold = normalizers.Sequence([*steps, normalizers.Replace(Regex(r"[ \t\r\n]+"), " ")]).normalize_str
    strip = normalizers.Strip().normalize_str

    def spelling(token: str) -> str:
        text: str = decode([token])
        if _UNDECODABLE in text:  # a part of a character
            return token
        folded: str = fold(text)
        # The publisher's code spells a lone space as U+E000 while it strips, so that character becomes a space too.
        return folded if folded == " " else strip(folded).replace("\ue000", " ") or text

    numbers: dict[str, int] = {}
    return [numbers.setdefault(spelling(token), len(numbers)) for token in tokens]
