"""Tensors as rows: the runs that work is done in, and the interpreter of repackers.

Every tensor counts as a matrix here: the last axis is the columns, and all others together are the rows.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import pairwise
from math import prod

import numpy as np

from arch.repack import Combine, Concat, Constant, Formula, Map, Repacker, Reshape, Shape, Source, Take, Transpose
from convert.arrays import F32, Array, Scratch

RUN_WEIGHTS = 2**20
_LARGEST_KERNEL = 128**2

Load = Callable[[str, int, int], Array]  # a source's name, its first row and the row after its last


def row_ranges(shape: Shape, most_weights: int | None = None) -> Iterator[range]:
    """Runs of at most so many values, by default RUN_WEIGHTS, each within one expert or head."""
    *leading, height, columns = (1, 1, *shape)
    is_kernel = height == 1 or (len(shape) == 4 and height * columns <= _LARGEST_KERNEL)
    if is_kernel:  # a convolution's kernels are no matrices, and would make millions of tiny runs
        leading, height = [], prod(leading) * height
    if not height or not columns:
        return
    stride = max(1, (most_weights or RUN_WEIGHTS) // columns)
    for first in range(0, prod(leading) * height, height):
        for start in range(first, first + height, stride):
            yield range(start, min(start + stride, first + height))


class RowReader:
    """The interpreter of repackers. It computes chosen rows of a node, and reads only what those need."""

    def __init__(self, load: Load, scratch: Scratch) -> None:
        self._load = load
        self._scratch = scratch

    def run(self, node: Repacker, rows: range) -> Array:
        """Like `rows`, but for successive rows, which often need just one read."""
        if found := source_run(node, rows.start, len(rows)):
            name, first = found
            return self._load(name, first, first + len(rows))
        return self.rows(node, np.arange(rows.start, rows.stop))

    def rows(self, node: Repacker, wanted: Array) -> Array:
        """The rows of `node` whose numbers are in `wanted`, in that order, as a contiguous matrix."""
        match node:
            case Source():
                return self._source(node, wanted)
            case Constant():
                return np.tile(np.array(node.row, F32), (len(wanted), 1))
            case Reshape():
                return self._reshape(node, wanted)
            case Take():
                return self._take(node, wanted)
            case Transpose():
                return self._transpose(node, wanted)
            case Concat():
                return self._concat(node, wanted)
            case Map():
                values = self._widened(self.rows(node.of, wanted))
                operands = () if node.operand is None else (np.float32(node.operand),)
                with np.errstate(all="ignore"):  # the encoder reports what is not finite
                    getattr(np, node.function)(values, *operands, out=values)
                return values
            case Combine():
                left, right = (self._widened(self.rows(side, wanted)) for side in node.inputs)
                with np.errstate(all="ignore"):
                    getattr(np, node.function)(left, right, out=left)
                return left
            case Formula():
                return self._formula(node)[wanted]
        raise TypeError(f"{type(node).__name__} is not a known repacker")

    def _formula(self, node: Formula) -> Array:
        operands = []
        for each in node.operands:
            values = self._widened(self.rows(each, np.arange(prod(each.shape[:-1]))))
            operands.append(values.astype(np.float64).reshape(each.shape))
        with np.errstate(all="ignore"):
            return node.compute(*operands).astype(F32).reshape(-1, node.shape[-1])

    def _source(self, node: Source, wanted: Array) -> Array:
        if (np.diff(wanted) == 1).all():
            return self._load(node.name, int(wanted[0]), int(wanted[-1]) + 1)
        # Reading across gaps beats many small reads, up to the point where it multiplies the work.
        ordered = np.unique(wanted)
        is_dense = ordered[-1] - ordered[0] < 4 * len(ordered)
        runs = [ordered] if is_dense else np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
        spans = [np.arange(run[0], run[-1] + 1) for run in runs]
        loaded = self._join([self._load(node.name, int(span[0]), int(span[-1]) + 1) for span in spans], axis=0)
        return self._gather(loaded, np.searchsorted(np.concatenate(spans), wanted), axis=0)

    def _reshape(self, node: Reshape, wanted: Array) -> Array:
        columns, inner_columns = node.shape[-1], node.of.shape[-1]
        if columns == inner_columns:
            return self.rows(node.of, wanted)
        # Cut both kinds of row into the longest runs that they share.
        unit = int(np.gcd(columns, inner_columns))
        parts = (wanted[:, None] * (columns // unit) + np.arange(columns // unit)).ravel()
        inner_row, within = np.divmod(parts, inner_columns // unit)
        needed, position = np.unique(inner_row, return_inverse=True)
        loaded = self.rows(node.of, needed).reshape(-1, unit)
        return self._gather(loaded, position * (inner_columns // unit) + within, axis=0).reshape(-1, columns)

    def _take(self, node: Take, wanted: Array) -> Array:
        chosen, shape = node.indices, node.of.shape
        indices = np.arange(chosen.start, chosen.stop, chosen.step) if isinstance(chosen, range) else np.array(chosen)
        if node.axis == len(shape) - 1:
            return self._gather(self.rows(node.of, wanted), indices, axis=1)
        outer, position, inner = _coordinates(node, node.axis, wanted)
        return self.rows(node.of, _row_numbers(node.of, node.axis, outer, indices[position], inner))

    def _transpose(self, node: Transpose, wanted: Array) -> Array:
        height, width = node.of.shape[-2:]
        matrices, columns = np.divmod(wanted, width)
        parts = []
        for start, stop in _runs(matrices):
            first = int(matrices[start]) * height

            def load(first: int = first) -> Array:
                return self.rows(node.of, np.arange(first, first + height)).T.copy()

            transposed = self._scratch.keep(node, first, load)
            parts.append(self._gather(transposed, columns[start:stop], axis=0))
        return self._join(parts, axis=0)

    def _concat(self, node: Concat, wanted: Array) -> Array:
        if node.axis == len(node.shape) - 1:
            return self._join([self.rows(part, wanted) for part in node.parts], axis=1)
        outer, position, inner = _coordinates(node, node.axis, wanted)
        owners = np.searchsorted(node.starts, position, side="right") - 1
        parts = []
        for start, stop in _runs(owners):
            part, run = node.parts[owners[start]], slice(start, stop)
            within = position[run] - node.starts[owners[start]]
            parts.append(self.rows(part, _row_numbers(part, node.axis, outer[run], within, inner[run])))
        return self._join(parts, axis=0)

    def _gather(self, matrix: Array, indices: Array, axis: int) -> Array:
        shape = (len(indices), matrix.shape[1]) if axis == 0 else (len(matrix), len(indices))
        # The default mode would copy through a buffer of its own.
        return np.take(matrix, indices, axis, self._scratch.empty(shape, matrix.dtype), mode="clip")

    def _widened(self, values: Array) -> Array:
        from convert.kernels.floats import widened  # here, since copying needs no numba

        return widened(values, self._scratch)

    def _join(self, parts: list[Array], axis: int) -> Array:
        if len(parts) == 1:
            return parts[0]
        if len({part.dtype for part in parts}) > 1:
            parts = [self._widened(part) for part in parts]
        return np.concatenate(parts, axis)


def _coordinates(node: Repacker, axis: int, rows: Array) -> tuple[Array, Array, Array]:
    """Split row numbers into what lies before `axis`, on it, and after it."""
    rest, inner = np.divmod(rows, prod(node.shape[axis + 1 : -1]))
    outer, position = np.divmod(rest, node.shape[axis])
    return outer, position, inner


def _row_numbers(node: Repacker, axis: int, outer: Array, position: Array, inner: Array) -> Array:
    rows: Array = (outer * node.shape[axis] + position) * prod(node.shape[axis + 1 : -1]) + inner
    return rows


def _runs(values: Array) -> list[tuple[int, int]]:
    """The start and stop of each run of equal values."""
    return list(pairwise([0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]))


def source_run(node: Repacker, start: int, count: int) -> tuple[str, int] | None:
    """The source and its first row if these rows are a run of one source's, which is the common case.

    Plain integers find that several times faster than the interpreter's arrays, and all threads wait for either.
    """
    if isinstance(node, Source):
        return node.name, start
    if isinstance(node, Reshape) and node.shape[-1] == node.of.shape[-1]:
        return source_run(node.of, start, count)
    if not isinstance(node, Concat | Take) or node.axis == len(node.shape) - 1:
        return None
    rows_per_index = prod(node.shape[node.axis + 1 : -1])
    outer, within = divmod(start, node.shape[node.axis] * rows_per_index)
    if isinstance(node, Concat):
        number = bisect_right(node.starts, within // rows_per_index) - 1
        part = node.parts[number]
        within -= int(node.starts[number]) * rows_per_index
        room = part.shape[node.axis] * rows_per_index - within
    elif isinstance(node.indices, range) and node.indices.step == 1:
        part, room = node.of, len(node.indices) * rows_per_index - within
        within += node.indices.start * rows_per_index
    else:
        return None
    first = outer * part.shape[node.axis] * rows_per_index + within
    return source_run(part, first, count) if count <= room else None
