"""The runs of whole rows that all work on a tensor is done in."""

from collections.abc import Iterator
from math import prod

from arch.repack import Shape

CHUNK_WEIGHTS = 2**20


def row_ranges(shape: Shape) -> Iterator[range]:
    """Runs of about CHUNK_WEIGHTS values, each within one expert or head."""
    *leading, height, columns = (1, 1, *shape)
    if height == 1:  # a convolution's kernels are no matrices, and would make a chunk of each row
        leading, height = [], prod(leading)
    step = max(1, CHUNK_WEIGHTS // max(1, columns))
    for first in range(0, prod(leading) * height if columns else 0, max(1, height)):
        for start in range(first, first + height, step):
            yield range(start, min(start + step, first + height))
