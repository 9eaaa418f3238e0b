"""The runs of whole rows that all work on a tensor is done in."""

from collections.abc import Iterator
from math import prod

from arch.repack import Shape

CHUNK_WEIGHTS = 2**20
_LARGEST_KERNEL = 128**2


def row_ranges(shape: Shape, most_weights: int | None = None) -> Iterator[range]:
    """Runs of at most so many values, by default CHUNK_WEIGHTS, each within one expert or head."""
    *leading, height, columns = (1, 1, *shape)
    is_kernel = height == 1 or (len(shape) == 4 and height * columns <= _LARGEST_KERNEL)
    if is_kernel:  # a convolution's kernels are no matrices, and would make millions of tiny runs
        leading, height = [], prod(leading) * height
    if not height or not columns:
        return
    step = max(1, (most_weights or CHUNK_WEIGHTS) // columns)
    for first in range(0, prod(leading) * height, height):
        for start in range(first, first + height, step):
            yield range(start, min(start + step, first + height))
