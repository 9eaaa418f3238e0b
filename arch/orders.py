"""Orders of rows. RoPE rotates either adjacent pairs of a head or its two halves, and these lead between the two."""

from collections.abc import Sequence

from arch.repack import Repacker


def interleaved_order(size: int) -> list[int]:
    """The order that turns rotated halves (i, i + size/2) into adjacent pairs."""
    return [index for pair in range(size // 2) for index in (pair, pair + size // 2)]


def evens_then_odds(size: int) -> list[int]:
    """The order that turns adjacent pairs into two halves."""
    return [*range(0, size, 2), *range(1, size, 2)]


def reorder_heads(tensor: Repacker, order: Sequence[int]) -> Repacker:
    """A weight or bias with the rows of each head in this order."""
    rows, *columns = tensor.shape
    head_size = len(order)
    heads = tensor.reshape(rows // head_size, head_size, *columns)
    return heads.take(1, order).reshape(*tensor.shape)
