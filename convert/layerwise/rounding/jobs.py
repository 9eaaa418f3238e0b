"""The work for one input: factorise its Hessian, and round the pieces of all the matrices that share it."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from gguf import GGMLQuantizationType as Type

from convert.arrays import Array, Scratch
from convert.containers.imatrix import Directions
from convert.kernels.floats import widened
from convert.layerwise.rounding.covariance import InputStatistics
from convert.layerwise.rounding.directions import RowBlock, row_blocks
from convert.layerwise.rounding.fit import Fit, SquaredErrors
from convert.plan.rounding import EMBEDDING
from convert.sources.weights import Weight
from convert.write.pieces import Piece, PieceRows, importance_of
from convert.write.writer import Task

_of_thread = threading.local()


class Rounded(NamedTuple):
    """A piece that is ready for its file."""

    plan: int  # its number
    piece: Piece
    checksum: int  # of the rows before rounding
    encoded: Array
    errors: SquaredErrors


@dataclass
class Job:
    statistics: InputStatistics | None  # without any, the pieces are rounded plainly
    tasks: Sequence[Task]
    weights: Mapping[str, Weight]

    def run(self, pool: Executor) -> Iterator[Rounded]:
        fit = Fit.of(self.statistics) if self.statistics else None
        self.statistics = None  # which frees its memory
        for results in pool.map(lambda task: self._round(task, fit), self.tasks):
            yield from results

    def _round(self, task: Task, fit: Fit | None) -> list[Rounded]:
        """One piece, in the type that each plan has for it."""
        of_rows, of_slabs = vars(_of_thread).setdefault("scratches", (Scratch(), Scratch()))
        # Only tensors that are kept as they are can draw a warning.
        rows = PieceRows(next(iter(task.values())), self.weights, of_rows, warn=lambda _: None)
        values = widened(rows.values, of_rows)
        done: dict[tuple[Type, bool], tuple[Array, SquaredErrors]] = {}  # several plans may want the same
        results = []
        for plan, piece in task.items():
            key = piece.tensor.type, bool(piece.tensor.directions)
            if key not in done:
                encoded, errors = _with_feedback(piece, values, fit, of_slabs) if fit else (None, SquaredErrors())
                if encoded is None:
                    encoded = rows.encoded(piece).copy()
                done[key] = encoded, errors
            results.append(Rounded(plan, piece, rows.checksum, *done[key]))
        return results


def _with_feedback(piece: Piece, values: Array, fit: Fit, scratch: Scratch) -> tuple[Array | None, SquaredErrors]:
    tensor = piece.tensor
    if not tensor.directions or tensor.name == EMBEDDING:
        return fit.rounded(values, tensor.type, importance_of(piece), scratch)
    first = piece.rows.start % tensor.shape[-2]
    blocks = _row_blocks(tensor.directions, first, len(values), fit.held_out.device)
    return fit.rounded(values, tensor.type, importance_of(piece), scratch, blocks, tensor.directions.gain)


@lru_cache(8)
def _row_blocks(directions: Directions, first: int, count: int, place: torch.device) -> list[RowBlock]:
    """Cached, since all of a layer's experts have the same."""
    return row_blocks(torch.from_numpy(directions.read()[first : first + count]).to(place))
