"""Which layers have which mechanism. A multi-token-prediction layer counts as the one after the last."""

from collections.abc import Collection, Sequence

from arch.base.config import MAX_LAYERS, unsupported

EVERY_LAYER = range(MAX_LAYERS + 1)


def layers_from(first: int) -> range:
    return EVERY_LAYER[first:]


def layers_except(others: Collection[int]) -> frozenset[int]:
    return frozenset(EVERY_LAYER).difference(others)


def all_but_every(period: int, count: int) -> list[int]:
    """Of `count` layers, those that are not the last of their period."""
    return [index for index in range(count) if (index + 1) % period]


def layers_of(kind: str, kinds: Sequence[str]) -> list[int]:
    return [index for index, each in enumerate(kinds) if each == kind]


def leading_count(is_of_kind: Sequence[bool], key: str, value: object, kind: str = "dense") -> int:
    """How many layers are of a kind. `key` and its `value` are blamed if they do not come first."""
    count = sum(is_of_kind)
    if not all(is_of_kind[:count]):
        raise unsupported(key, value, f"llama.cpp needs all {kind} layers before the others")
    return count
