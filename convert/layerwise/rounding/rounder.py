"""The layer pass that writes tensors with error feedback. One pass serves all the plans of a model."""

import shutil
from math import sqrt
from pathlib import Path
from typing import Any

import torch

from convert.arrays import Array
from convert.layerwise.costs import describe_rounding
from convert.layerwise.inputs import InputObserver
from convert.layerwise.model import HEAD, LayerwiseModel
from convert.layerwise.passes import Pass
from convert.layerwise.rounding.covariance import InputStatistics
from convert.layerwise.rounding.gatherer import Gatherer, Matrix, head_statistics, place_for_rounding
from convert.layerwise.rounding.jobs import Job
from convert.layerwise.rounding.runner import JobRunner
from convert.layerwise.rounding.sink import Sink
from convert.plan.rounding import EMBEDDING_TURN, HEAD_TURN, LayerError
from convert.remarks import Remarks, doing
from convert.write.writer import Task

_ADVICE = "lower --tokens, or write the output elsewhere"


class _Rounder(Gatherer):
    """Starts a job for each input, as soon as its statistics are complete."""

    def __init__(self, run: Pass, sink: Sink, runner: JobRunner) -> None:
        self.sink, self._runner = sink, runner
        self.tasks: dict[Matrix, list[Task]] = {}  # of the turn, until they are started
        super().__init__(run.model.parameters.name_of, run.chunks.size, runner.place)

    def wants(self, matrix: Matrix) -> bool:
        return matrix in self.tasks

    def take(self, statistics: InputStatistics | None, matrices: list[Matrix]) -> None:
        tasks = [task for matrix in matrices for task in self.tasks.pop(matrix, ())]
        self._runner.start(Job(statistics, tasks, self.sink.weights_for(tasks)))
        self.sink.report()

    def results(self) -> dict[str, Array]:
        self.end_layer()
        for matrix in list(self.tasks):  # which no token has reached
            self.take(None, [matrix])
        self._runner.finish()
        return self.sink.commit()

    def round_alone(self, turn: int, statistics: InputStatistics | None) -> dict[str, Array]:
        """Round the tensors of a turn for which no layer runs."""
        self.tasks = self.sink.tasks_of(turn)
        self.take(statistics, list(self.tasks))
        return self.results()


class RoundingPass(Pass):
    """The model that it runs stays exact, so every layer is fitted to the inputs that the checkpoint gives it."""

    activity = "rounding"
    ends_with_head = False  # which is read piece by piece
    _rounder: _Rounder  # while it runs

    def __init__(self, model: LayerwiseModel, chunks: Array, folder: Path) -> None:
        super().__init__(model, chunks, folder, _ADVICE, is_durable=True)

    def costs(self) -> str:
        return describe_rounding(self)

    def run(self, sink: Sink, threads: int, client: Any, remarks: Remarks) -> dict[str, list[LayerError]]:
        """Return each plan's errors, by its fingerprint. `client` is that of a cluster, or None."""
        model = self.model
        self.spill.folder.mkdir(exist_ok=True)
        sink.require_space(self.scratch_size + model.fetching_size, _ADVICE)
        model.load(self.chunks, self.spill.folder)
        self.resume(remarks)
        if not all(sink.has_recorded(record.layer) for record in self.journal.records):  # a plan has joined since
            self.journal.continue_from([])
        sink.report()
        of_head: dict[str, Array] = {}
        with JobRunner(threads, place_for_rounding(model), client, sink.put) as runner:
            self._rounder = _Rounder(self, sink, runner)
            self.observer = InputObserver(model.parameters.name_of, [self._rounder])
            if not sink.has_recorded(EMBEDDING_TURN):
                with doing(f"{self.activity}, the embedding"):
                    directions = torch.from_numpy(sink.embedding_directions()).to(runner.place)
                    self._rounder.round_alone(EMBEDDING_TURN, InputStatistics.of_directions(directions))
            while self.layers_left and sink.awaits_rounding:
                self.run_next_layer()
            for turn in sink.turns_before(HEAD_TURN):  # of layers that the model does not run
                self._rounder.round_alone(turn, None)
            if not sink.has_recorded(HEAD_TURN):
                with doing(f"{self.activity}, the output head"):
                    model.fetch(HEAD)
                    of_head = self._rounder.round_alone(HEAD_TURN, head_statistics(self, runner.place))
        errors = self._errors_by_plan(of_head)
        shutil.rmtree(self.spill.folder)
        return errors

    def _errors_by_plan(self, of_head: dict[str, Array]) -> dict[str, list[LayerError]]:
        """The journal has those of the layers."""
        by_layer = [(record.layer, self.journal.arrays(number)) for number, record in enumerate(self.journal.records)]
        errors: dict[str, list[LayerError]] = {}
        for layer, arrays in [*by_layer, (None, of_head)]:
            for plan, (nearest, feedback) in arrays.items():
                errors.setdefault(plan, []).append(LayerError(layer, sqrt(nearest), sqrt(feedback)))
        return errors

    def _begin_layer(self, layer: int) -> None:
        """A layer that runs several times is fitted to its first call."""
        is_repeated = any(record.layer == layer for record in self.journal.records)
        self._rounder.tasks = {} if is_repeated else self._rounder.sink.tasks_of(layer)
