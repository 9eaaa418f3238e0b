"""The covariance of each GGUF matrix's inputs, handed on as soon as it is complete. None outlives its layer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from arch.base.output import Output, Role
from arch.repack import origins
from convert.arrays import Array
from convert.layerwise.device import return_freed_memory
from convert.layerwise.inputs import Inputs, Listener, Multiplied, is_absorbed
from convert.layerwise.model import LayerwiseModel
from convert.layerwise.passes import Pass
from convert.layerwise.rounding.covariance import Covariance, InputStatistics
from convert.plan.rounding import EMBEDDING, head_of

_TOKENS_IN_A_KEY = 4
_MATRICES_AT_ONCE = 32  # of those that have only the prior


class Matrix(NamedTuple):
    tensor: str
    number: int  # of the expert or head


@dataclass
class _Input:
    """An input that several matrices may share, such as gate and up, or q, k and v."""

    parameter: str  # the first that it was seen with. The others add nothing to it
    columns: torch.Tensor | None  # the parameter's column for each of GGUF's, unless they are the same
    is_pooled: bool  # one GGUF matrix has the rows of all the parameter's matrices
    is_routed: bool
    is_down: bool
    takes_prior: bool
    users: dict[int, list[Matrix]] = field(default_factory=dict)  # by the parameter's matrix, until they are handed on
    first: int = 0  # the matrix that the covariance begins with
    covariance: Covariance | None = None


class Gatherer(Listener):
    """Sums the covariance of each matrix that a subclass `wants`, which then gets it through `take`.

    Statistics are in GGUF's order of columns, since blocks lie along its rows.
    """

    def __init__(self, name_of: Mapping[str, str], text_length: int, place: torch.device) -> None:
        """`name_of` has the skeleton's names by plain name. The statistics are put on `place`."""
        self._name_of, self._text_length, self._place = name_of, text_length, place
        self.begin_layer(())

    def wants(self, matrix: Matrix) -> bool:
        raise NotImplementedError

    def take(self, statistics: InputStatistics, matrices: list[Matrix]) -> None:
        """Use the complete statistics of one input, which all these matrices have."""
        raise NotImplementedError

    def begin_layer(self, outputs: Sequence[Output]) -> None:
        self._outputs = [each for each in outputs if any(map(self.wants, _matrices_of(each)))]
        self._inputs: dict[object, _Input] = {}  # by their key
        self._seen: set[str] = set()
        self._prior: Covariance | None = None

    def begin_experts(self, hidden: Iterable[torch.Tensor]) -> None:
        self._flush_all()  # which frees their memory
        self._inputs = {}
        if any(output.role is Role.EXPERT for output in self._outputs):
            for batch in hidden:
                self._prior = self._prior or Covariance(batch.shape[1], self._text_length)
                self._prior.add(batch[None])
        if self._prior:
            self._prior.fold()
            self._prior = self._prior.of_matrix(0, self._place)

    def see(self, inputs: Inputs) -> None:
        if inputs.of.name not in self._seen:
            self._seen.add(inputs.of.name)
            self._find_users(inputs)
        for each in self._inputs.values():
            if each.parameter == inputs.of.name:
                self._add(each, inputs)

    def end_layer(self) -> None:
        self._flush_all()
        for each in self._inputs.values():  # experts that no token chose have only the prior
            if prior := self._prior_of(each):
                unchosen = [matrix for users in each.users.values() for matrix in users]
                for start in range(0, len(unchosen), _MATRICES_AT_ONCE):
                    statistics = InputStatistics(Covariance(prior.columns, self._text_length), prior, is_expert=True)
                    self.take(statistics, unchosen[start : start + _MATRICES_AT_ONCE])
        self.begin_layer(())

    def _add(self, shared: _Input, inputs: Inputs) -> None:
        if inputs.first != shared.first:
            self._flush(shared)
            shared.first = inputs.first
        matrices, tokens, columns = inputs.values.shape[1:]
        if not tokens or shared.users.keys().isdisjoint(range(inputs.first, inputs.first + matrices)):
            return
        values = inputs.values.transpose(0, 1).reshape(matrices, -1, columns)
        if shared.is_pooled:
            values = values.transpose(0, 1).reshape(1, -1, columns)
        if shared.columns is not None:  # the one after the last stands for padding
            values = torch.nn.functional.pad(values, (0, 1))[..., shared.columns]
        shared.covariance = shared.covariance or Covariance(values.shape[2], self._text_length)
        if routed := inputs.routed:
            shared.covariance.add(values * routed.weights.to(values.dtype), routed.tokens.cpu().numpy())
        else:
            shared.covariance.add(values)

    def _flush_all(self) -> None:
        return_freed_memory()  # that of the batches, which the threads of the jobs cannot reuse
        for each in self._inputs.values():
            self._flush(each)

    def _flush(self, shared: _Input) -> None:
        """Hand its covariance to `take`, matrix by matrix."""
        covariance, shared.covariance = shared.covariance, None
        if not covariance:
            return
        for matrix in range(covariance.matrix_count):
            if users := shared.users.pop(shared.first + matrix, None):
                own = covariance.of_matrix(matrix, self._place)
                prior = self._prior_of(shared)
                self.take(InputStatistics(own, prior, is_expert=shared.is_routed, is_down=shared.is_down), users)

    def _prior_of(self, shared: _Input) -> Covariance | None:
        return self._prior if shared.takes_prior else None

    def _find_users(self, inputs: Inputs) -> None:
        """Note which wanted GGUF matrices are made from this parameter, and so have these inputs."""
        of, is_routed = inputs.of, inputs.routed is not None
        # Parameters whose first inputs end in the same tokens have the same input.
        ending = inputs.values[-1, :, -_TOKENS_IN_A_KEY:].float().cpu().numpy().tobytes()
        for output in self._outputs:
            if not (traced := self._traced(output, of)):
                continue
            matrices, columns = traced
            is_pooled = len(matrices) == 1 and of.matrices > 1
            key = (ending, inputs.values.shape, inputs.first, is_routed, is_pooled, columns.tobytes())
            if key not in self._inputs:
                is_in_order = np.array_equal(columns, np.arange(of.columns))
                self._inputs[key] = _Input(
                    parameter=of.name,
                    columns=None if is_in_order else torch.tensor(columns, device=inputs.values.device),
                    is_pooled=is_pooled,
                    is_routed=is_routed,
                    is_down=output.role in (Role.MLP_DOWN, Role.EXPERT_DOWN),
                    takes_prior=output.role is Role.EXPERT and is_routed and is_in_order,
                )
            for matrix, own in zip(_matrices_of(output), matrices.tolist(), strict=True):
                if own >= 0 and self.wants(matrix):
                    self._inputs[key].users.setdefault(own, []).append(matrix)

    def _traced(self, output: Output, of: Multiplied) -> tuple[Array, Array] | None:
        """For each of its matrices the parameter's, or -1, and for each of its columns the parameter's."""
        *leading, rows, columns = output.repacker.shape
        if is_absorbed(output):
            return (np.arange(of.matrices), np.arange(columns)) if output.name == of.name else None
        matrices, own_columns = np.full(prod(leading), -1), np.full(columns, of.columns)
        for plain, places, elements in origins(output.repacker, np.arange(len(matrices)) * rows * columns):
            if self._name_of.get(plain) == of.name:
                matrices[places] = of.places_of(elements)[0]
        if matrices.max() < 0:
            return None
        first_row = matrices.argmax() * rows * columns + np.arange(columns)
        for plain, places, elements in origins(output.repacker, first_row):
            if self._name_of.get(plain) == of.name:
                own_columns[places] = of.places_of(elements)[1]
        return matrices, own_columns


def head_statistics(run: Pass, place: torch.device) -> InputStatistics:
    """Those of the output head's inputs, after the pass's last layer."""
    covariance = Covariance(run.model.parameters.repackers[run.model.head.name].shape[-1], run.chunks.size)
    for _, ids, history in run.batches(run.model.call_count):
        covariance.add(run.model.head_inputs(ids, history).reshape(1, -1, covariance.columns))
    is_tied = head_of(run.model.runnable.model) == EMBEDDING
    return InputStatistics(covariance.of_matrix(0, place), is_tied_head=is_tied)


def place_for_rounding(model: LayerwiseModel) -> torch.device:
    """A CUDA device, or else the CPU. Other accelerators take calls from one thread only, or lack linear algebra."""
    return model.device.place if model.device.place.type == "cuda" else torch.device("cpu")


def _matrices_of(output: Output) -> Iterator[Matrix]:
    return (Matrix(output.name, number) for number in range(prod(output.repacker.shape[:-2])))
