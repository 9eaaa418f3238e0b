"""The work for one input: factorise its Hessian, and round the pieces of all the matrices that share it."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from convert.arrays import F32, Array, Scratch
from convert.containers.gguf_decoding import decode
from convert.errors import UnwritableValueError
from convert.kernels.encode import encode
from convert.kernels.floats import widened
from convert.layerwise.rounding.covariance import Evidence, bands_of
from convert.layerwise.rounding.gptq import Slab, round_rows, slabs_of
from convert.sources.weights import Weight
from convert.write.pieces import Piece, PieceRows, importance_of
from convert.write.writer import Task

CHECKED_ROWS = 32  # of each piece. Rows are rounded apart from each other, so a few speak for all


class Errors(NamedTuple):
    """Sums of squares of a matrix's outputs, on tokens that the fit did not use."""

    outputs: float = 0.0
    nearest: float = 0.0  # of their errors, under each rounding
    feedback: float = 0.0
    expected: float = 0.0  # of plain rounding if the columns were independent, as an imatrix takes them to be


class Rounded(NamedTuple):
    plan: int
    piece: Piece
    blocks: Array
    checksum: int
    errors: Errors


class Fit:
    """GPTQ for the matrices of one input."""

    def __init__(self, evidence: Evidence) -> None:
        self._held_out = evidence.held_out()
        self._bands: list[list[Slab] | None] = []
        variances = [np.empty(0, F32)]
        if self._held_out is not None:  # else there are too few tokens to go by
            self._held_out_squares = self._held_out.square().sum(dim=0).cpu().numpy()
            for hessian in evidence.hessians():
                self._bands.append(slabs_of(hessian))
                variances.append(hessian.diagonal().cpu().numpy())
        self.variances = np.concatenate(variances)

    def rounded(
        self, rows: Array, type_: Type, importances: Array | None, scratch: Scratch
    ) -> tuple[Array | None, Errors]:
        """Their bytes, or None where plain rounding, which goes by `importances`, does as well or better."""
        if self._held_out is None:
            return None, Errors()
        on_device, parts = torch.from_numpy(rows).to(self._held_out.device), []
        for columns, slabs in zip(bands_of(rows.shape[1]), self._bands, strict=True):
            if not slabs or (part := round_rows(on_device[:, columns], slabs, type_, scratch)) is None:
                return None, Errors()
            parts.append(part)
        blocks, checked = np.hstack(parts), slice(None, None, -(-len(rows) // CHECKED_ROWS))
        sample = np.ascontiguousarray(rows[checked])
        with suppress(UnwritableValueError):
            plain = encode(sample, type_, scratch, importances).reshape(len(sample), -1)
            misses = [decode(each, type_) - sample for each in (plain, np.ascontiguousarray(blocks[checked]))]
            outputs, nearest, feedback = (self._squared_outputs(each) for each in (sample, *misses))
            expected = float(np.square(misses[0], dtype=float).sum(axis=0) @ self._held_out_squares)
            return blocks if feedback < nearest else None, Errors(outputs, nearest, min(nearest, feedback), expected)
        return None, Errors()

    def _squared_outputs(self, rows: Array) -> float:
        assert self._held_out is not None
        return float((self._held_out @ torch.from_numpy(rows).to(self._held_out).T).double().square().sum())


@dataclass
class Job:
    evidence: Evidence | None  # without any, the pieces are rounded plainly
    tasks: Sequence[Task]
    weights: Mapping[str, Weight]

    def run(self, pool: Executor) -> Iterator[Rounded]:
        fit = Fit(self.evidence) if self.evidence else None
        self.evidence = None
        for results in pool.map(lambda task: self._round(task, fit), self.tasks):
            yield from results

    def _round(self, task: Task, fit: Fit | None) -> list[Rounded]:
        scratch, of_slabs = vars(_own).setdefault("scratches", (Scratch(), Scratch()))
        # Only tensors that are kept as they are can draw a warning.
        rows = PieceRows(next(iter(task.values())), self.weights, scratch, lambda _: None)
        by_type: dict[Type, tuple[Array, Errors]] = {}
        for piece in task.values():
            if (type_ := piece.tensor.type) not in by_type:
                blocks, errors = None, Errors()
                if fit:
                    blocks, errors = fit.rounded(widened(rows.values, scratch), type_, importance_of(piece), of_slabs)
                by_type[type_] = rows.encoded(piece).copy() if blocks is None else blocks, errors
        return [
            Rounded(plan, piece, by_type[piece.tensor.type][0], rows.checksum, by_type[piece.tensor.type][1])
            for plan, piece in task.items()
        ]


_own = threading.local()
