"""Which layers have which mechanism. A multi-token-prediction layer counts as the one after the last."""

from collections.abc import Collection, Sequence

from arch.config import MAX_LAYERS, unsupported

EVERY_LAYER = range(MAX_LAYERS + 1)


def layers_from(first: int) -> range:
    return EVERY_LAYER[first:]


def layers_except(others: Collection[int]) -> frozenset[int]:
    return frozenset(EVERY_LAYER).difference(others)


def layers_of(kind: str, kinds: Sequence[str]) -> list[int]:
    return [index for index, each in enumerate(kinds) if each == kind]


def leading_dense(is_dense: Sequence[bool], key: str, value: object) -> int:
    """How many layers have a plain MLP. `key` and its `value` are blamed if they do not come first."""
    count = sum(is_dense)
    if not all(is_dense[:count]):
        raise unsupported(key, value, "llama.cpp needs all dense layers before the sparse ones")
    return count
