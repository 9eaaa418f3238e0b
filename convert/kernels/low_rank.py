"""A product with a short inner axis. Unlike BLAS, it starts no threads and gives the same bits for any chunking."""

import numpy as np

from convert.arrays import Array
from convert.kernels.bits import kernel


def add_product(values: Array, left: Array, right: Array, scale: np.float32) -> None:
    """values += scale * left @ right, all F32."""
    _add_product(values, left, right, scale, np.empty(right.shape[1], np.float32))


@kernel
def _add_product(values: Array, left: Array, right: Array, scale: np.float32, total: Array) -> None:
    rank, columns = right.shape
    for row in range(len(values)):
        for column in range(columns):
            total[column] = 0
        for k in range(0, rank - 3, 4):  # four at a time, to load and store the total less often
            w, x, y, z = left[row, k], left[row, k + 1], left[row, k + 2], left[row, k + 3]
            first, second, third, fourth = right[k], right[k + 1], right[k + 2], right[k + 3]
            for column in range(columns):
                total[column] += (w * first[column] + x * second[column]) + (y * third[column] + z * fourth[column])
        for k in range(rank - rank % 4, rank):
            w, first = left[row, k], right[k]
            for column in range(columns):
                total[column] += w * first[column]
        target = values[row]
        for column in range(columns):
            target[column] += scale * total[column]
