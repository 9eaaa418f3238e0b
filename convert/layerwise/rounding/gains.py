"""What error feedback gains for each tensor, tried on a few of its rows before the types are chosen."""

from collections import defaultdict
from math import prod

import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import Array, Scratch
from convert.errors import UnwritableValueError
from convert.kernels.floats import widened
from convert.layerwise.passes import Pass
from convert.layerwise.rounding.covariance import Evidence
from convert.layerwise.rounding.fit import CHECKED_ROWS, Errors, Fit
from convert.layerwise.rounding.gatherer import Gatherer, Matrix, head_evidence, place_for_rounding
from convert.plan.rounding import head_of
from convert.plan.types import free_matrices
from convert.sources.weights import read_rows
from convert.tensor_types import block_size

_TRIED_TYPE = Type.Q4_0  # all types gain much the same share
_TRIED_MATRICES = 4  # of a stack of experts or heads
_SUFFIX = ".errors"


class GainMeter(Gatherer):
    def __init__(self, run: Pass) -> None:
        self._model = run.model.runnable.model
        fitting = (
            each for each in free_matrices(self._model) if each.repacker.shape[-1] % block_size(_TRIED_TYPE) == 0
        )
        self._repackers = {output.name: output.repacker for output in fitting}
        self._errors: dict[str, list[Errors]] = defaultdict(list)
        super().__init__(run.model.parameters.name_of, run.chunks.size, place_for_rounding(run.model))

    def wants(self, matrix: Matrix) -> bool:
        repacker = self._repackers.get(matrix.tensor)
        return repacker is not None and matrix.number % -(-prod(repacker.shape[:-2]) // _TRIED_MATRICES) == 0

    def take(self, evidence: Evidence, matrices: list[Matrix]) -> None:
        if not (fit := Fit.of(evidence)):
            return
        for name, number in matrices:
            repacker, scratch = self._repackers[name], Scratch()
            height = repacker.shape[-2]
            first = number * height + max(0, height - CHECKED_ROWS) // 2
            try:
                rows = read_rows(repacker, self._model.weights, first, first + min(height, CHECKED_ROWS), scratch)
            except UnwritableValueError:  # whoever reads all of the tensor names it
                continue
            self._errors[name].append(fit.rounded(widened(rows, scratch), _TRIED_TYPE, fit.variances, Scratch())[1])

    def results(self) -> dict[str, Array]:
        self.end_layer()
        errors, self._errors = self._errors, defaultdict(list)
        return {name + _SUFFIX: np.sum(each, axis=0) for name, each in errors.items()}

    def gains(self, run: Pass) -> dict[str, float]:
        """After the last layer: for each tensor, the share of plain rounding's squared error that is left."""
        head = Matrix(head_of(self._model), 0)
        if self.wants(head):
            self.take(head_evidence(run, self._place), [head])
        found: dict[str, Errors] = {}
        for arrays in (*map(run.journal.arrays, range(len(run.journal.records))), self.results()):
            found |= {name.removesuffix(_SUFFIX): Errors(*arrays[name]) for name in arrays if name.endswith(_SUFFIX)}
        # The head is always listed, which shows that the gains have been measured.
        return {head.tensor: 1.0} | {
            name: each.feedback / each.expected for name, each in found.items() if each.feedback
        }
