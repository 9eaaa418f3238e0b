"""What error feedback gains for each tensor, tried on a few of its rows before the types are chosen."""

from collections import defaultdict
from itertools import chain
from math import ceil, prod

import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import Array, Scratch
from convert.errors import UnwritableValueError
from convert.kernels.floats import widened
from convert.layerwise.passes import Pass
from convert.layerwise.rounding.covariance import InputStatistics
from convert.layerwise.rounding.fit import CHECKED_ROWS, Fit, SquaredErrors
from convert.layerwise.rounding.gatherer import Gatherer, Matrix, head_statistics, place_for_rounding
from convert.plan.rounding import head_of
from convert.plan.types import free_matrices
from convert.sources.weights import read_rows
from convert.tensor_types import block_size

_TRIED_TYPE = Type.Q4_0  # all types gain much the same share
_TRIED_MATRICES = 4  # of a stack of experts or heads
_SUFFIX = ".errors"


class GainMeter(Gatherer):
    """A gain is the share of plain rounding's squared error that error feedback leaves."""

    def __init__(self, run: Pass) -> None:
        self._model = run.model.runnable.model
        self._repackers = {
            output.name: output.repacker
            for output in free_matrices(self._model)
            if output.repacker.shape[-1] % block_size(_TRIED_TYPE) == 0
        }
        self._errors: dict[str, list[SquaredErrors]] = defaultdict(list)
        super().__init__(run.model.parameters.name_of, run.chunks.size, place_for_rounding(run.model))

    def wants(self, matrix: Matrix) -> bool:
        if matrix.tensor not in self._repackers:
            return False
        stacked = prod(self._repackers[matrix.tensor].shape[:-2])
        return matrix.number % ceil(stacked / _TRIED_MATRICES) == 0

    def take(self, statistics: InputStatistics, matrices: list[Matrix]) -> None:
        if not (fit := Fit.of(statistics)):
            return
        for name, number in matrices:
            repacker, scratch = self._repackers[name], Scratch()
            height = repacker.shape[-2]
            first = number * height + max(0, height - CHECKED_ROWS) // 2
            try:
                rows = read_rows(repacker, self._model.weights, first, first + min(height, CHECKED_ROWS), scratch)
            except UnwritableValueError:  # whoever reads all of the tensor names it
                continue
            _, errors = fit.rounded(widened(rows, scratch), _TRIED_TYPE, fit.variances, Scratch())
            self._errors[name].append(errors)

    def results(self) -> dict[str, Array]:
        self.end_layer()
        errors, self._errors = self._errors, defaultdict(list)
        return {name + _SUFFIX: np.sum(each, axis=0) for name, each in errors.items()}

    def gains(self, run: Pass) -> dict[str, float]:
        """Each tensor's gain, after the last layer."""
        head = Matrix(head_of(self._model), 0)
        if self.wants(head):
            self.take(head_statistics(run, self._place), [head])
        by_layer = map(run.journal.arrays, range(len(run.journal.records)))
        found: dict[str, SquaredErrors] = {}
        for arrays in chain(by_layer, [self.results()]):
            for name, values in arrays.items():
                if name.endswith(_SUFFIX):
                    found[name.removesuffix(_SUFFIX)] = SquaredErrors(*values)
        gains = {name: errors.feedback / errors.expected for name, errors in found.items() if errors.feedback}
        return {head.tensor: 1.0} | gains  # the head is always listed, which shows that they have been measured
