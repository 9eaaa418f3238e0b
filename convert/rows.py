"""Tensors as rows: the runs that work is done in, and the interpreter of repackers."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import pairwise
from math import prod

import numpy as np

from arch.repack import Combine, Concat, Constant, Map, Repacker, Reshape, Shape, Source, Take, Transpose
from convert.arrays import F32, Array, Scratch

# The runs of whole rows that all work on a tensor is done in.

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


# The interpreter of repackers. It computes chosen rows of a tensor, and reads only what those need.
#
# Every tensor counts as a matrix here: the last axis is the columns, and all others together are the rows.

Load = Callable[[str, int, int], Array]  # a source's name, its first row and the row after its last


class RowReader:
    def __init__(self, load: Load, scratch: Scratch) -> None:
        self._load = load
        self._scratch = scratch

    def run(self, step: Repacker, rows: range) -> Array:
        """Like `rows`, but for successive rows, which often need just one read."""
        if found := source_run(step, rows.start, len(rows)):
            name, first = found
            return self._load(name, first, first + len(rows))
        return self.rows(step, np.arange(rows.start, rows.stop))

    def rows(self, step: Repacker, wanted: Array) -> Array:
        """The rows of `step` whose numbers are in `wanted`, in that order, as a contiguous matrix."""
        match step:
            case Source():
                return self._source(step, wanted)
            case Constant():
                return np.tile(np.array(step.row, F32), (len(wanted), 1))
            case Reshape():
                return self._reshape(step, wanted)
            case Take():
                return self._take(step, wanted)
            case Transpose():
                return self._transpose(step, wanted)
            case Concat():
                return self._concat(step, wanted)
            case Map():
                values = self._widened(self.rows(step.of, wanted))
                operands = () if step.operand is None else (np.float32(step.operand),)
                with np.errstate(all="ignore"):  # the encoder reports what is not finite
                    getattr(np, step.function)(values, *operands, out=values)
                return values
            case Combine():
                left, right = (self._widened(self.rows(side, wanted)) for side in step.inputs)
                with np.errstate(all="ignore"):
                    getattr(np, step.function)(left, right, out=left)
                return left
        raise TypeError(f"{type(step).__name__} is not a known repacker")

    def _source(self, step: Source, wanted: Array) -> Array:
        if (np.diff(wanted) == 1).all():
            return self._load(step.name, int(wanted[0]), int(wanted[-1]) + 1)
        # Reading across gaps beats many small reads, up to the point where it multiplies the work.
        ordered = np.unique(wanted)
        is_dense = ordered[-1] - ordered[0] < 4 * len(ordered)
        runs = [ordered] if is_dense else np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
        spans = [np.arange(run[0], run[-1] + 1) for run in runs]
        loaded = self._join([self._load(step.name, int(span[0]), int(span[-1]) + 1) for span in spans], axis=0)
        return self._gather(loaded, np.searchsorted(np.concatenate(spans), wanted), axis=0)

    def _reshape(self, step: Reshape, wanted: Array) -> Array:
        columns, inner_columns = step.shape[-1], step.of.shape[-1]
        if columns == inner_columns:
            return self.rows(step.of, wanted)
        # Cut both kinds of row into the longest pieces that they share.
        piece = int(np.gcd(columns, inner_columns))
        pieces = (wanted[:, None] * (columns // piece) + np.arange(columns // piece)).ravel()
        inner_row, within = np.divmod(pieces, inner_columns // piece)
        needed, position = np.unique(inner_row, return_inverse=True)
        loaded = self.rows(step.of, needed).reshape(-1, piece)
        return self._gather(loaded, position * (inner_columns // piece) + within, axis=0).reshape(-1, columns)

    def _take(self, step: Take, wanted: Array) -> Array:
        chosen, shape = step.indices, step.of.shape
        indices = np.arange(chosen.start, chosen.stop, chosen.step) if isinstance(chosen, range) else np.array(chosen)
        if step.axis == len(shape) - 1:
            return self._gather(self.rows(step.of, wanted), indices, axis=1)
        outer, position, inner = _coordinates(step, step.axis, wanted)
        return self.rows(step.of, _row_numbers(step.of, step.axis, outer, indices[position], inner))

    def _transpose(self, step: Transpose, wanted: Array) -> Array:
        height, width = step.of.shape[-2:]
        matrices, columns = np.divmod(wanted, width)
        pieces = []
        for start, stop in _runs(matrices):
            first = int(matrices[start]) * height

            def load(first: int = first) -> Array:
                return self.rows(step.of, np.arange(first, first + height)).T.copy()

            transposed = self._scratch.keep(step, first, load)
            pieces.append(self._gather(transposed, columns[start:stop], axis=0))
        return self._join(pieces, axis=0)

    def _concat(self, step: Concat, wanted: Array) -> Array:
        if step.axis == len(step.shape) - 1:
            return self._join([self.rows(part, wanted) for part in step.parts], axis=1)
        outer, position, inner = _coordinates(step, step.axis, wanted)
        owners = np.searchsorted(step.starts, position, side="right") - 1
        pieces = []
        for start, stop in _runs(owners):
            part, run = step.parts[owners[start]], slice(start, stop)
            within = position[run] - step.starts[owners[start]]
            pieces.append(self.rows(part, _row_numbers(part, step.axis, outer[run], within, inner[run])))
        return self._join(pieces, axis=0)

    def _gather(self, matrix: Array, indices: Array, axis: int) -> Array:
        shape = (len(indices), matrix.shape[1]) if axis == 0 else (len(matrix), len(indices))
        # The default mode would copy through a buffer of its own.
        return np.take(matrix, indices, axis, self._scratch.empty(shape, matrix.dtype), mode="clip")

    def _widened(self, values: Array) -> Array:
        from convert.kernels.floats import widened  # here, since copying needs no numba

        return widened(values, self._scratch)

    def _join(self, pieces: list[Array], axis: int) -> Array:
        if len(pieces) == 1:
            return pieces[0]
        if len({piece.dtype for piece in pieces}) > 1:
            pieces = [self._widened(piece) for piece in pieces]
        return np.concatenate(pieces, axis)


def _coordinates(step: Repacker, axis: int, rows: Array) -> tuple[Array, Array, Array]:
    """Split row numbers into what lies before `axis`, on it, and after it."""
    rest, inner = np.divmod(rows, prod(step.shape[axis + 1 : -1]))
    outer, position = np.divmod(rest, step.shape[axis])
    return outer, position, inner


def _row_numbers(step: Repacker, axis: int, outer: Array, position: Array, inner: Array) -> Array:
    rows: Array = (outer * step.shape[axis] + position) * prod(step.shape[axis + 1 : -1]) + inner
    return rows


def _runs(values: Array) -> list[tuple[int, int]]:
    """The start and stop of each run of equal values."""
    return list(pairwise([0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]))


# The common case of a repacker: a run of its rows is a run of one source's rows.
#
# Plain integers find it several times faster than the interpreter's arrays, and all threads wait for either.


def source_run(step: Repacker, start: int, count: int) -> tuple[str, int] | None:
    """The source and its first row, or None if these rows need the interpreter."""
    if isinstance(step, Source):
        return step.name, start
    if isinstance(step, Reshape) and step.shape[-1] == step.of.shape[-1]:
        return source_run(step.of, start, count)
    if not isinstance(step, Concat | Take) or step.axis == len(step.shape) - 1:
        return None
    rows_per_index = prod(step.shape[step.axis + 1 : -1])
    outer, within = divmod(start, step.shape[step.axis] * rows_per_index)
    if isinstance(step, Concat):
        number = bisect_right(step.starts, within // rows_per_index) - 1
        part = step.parts[number]
        within -= int(step.starts[number]) * rows_per_index
        room = part.shape[step.axis] * rows_per_index - within
    elif isinstance(step.indices, range) and step.indices.step == 1:
        part, room = step.of, len(step.indices) * rows_per_index - within
        within += step.indices.start * rows_per_index
    else:
        return None
    first = outer * part.shape[step.axis] * rows_per_index + within
    return source_run(part, first, count) if count <= room else None
