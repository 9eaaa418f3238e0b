"""The layer pass that writes a plan's tensors with error feedback. One pass serves all the plans of a model."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from convert.arrays import Array
from convert.layerwise.inputs import InputObserver
from convert.layerwise.model import HEAD, LayerwiseModel
from convert.layerwise.passes import Pass, fingerprint_of
from convert.layerwise.rounding.covariance import Evidence
from convert.layerwise.rounding.crew import Crew, crew_of
from convert.layerwise.rounding.gatherer import Gatherer, Matrix, head_evidence, place_for_rounding
from convert.layerwise.rounding.jobs import Job, Rounded
from convert.plan.rounding import HEAD_TURN
from convert.remarks import Remarks, doing
from convert.threads import OnProgress
from convert.write.pieces import Tally, add_checksums, pieces_in
from convert.write.staging import Staging
from convert.write.writer import Task

ADVICE = "lower --tokens, or write the output elsewhere"


@dataclass(frozen=True)
class LayerError:
    """The root mean square of the errors of a layer's matrices, each as a share of that matrix's output."""

    layer: int | None  # None for the output head
    nearest: float
    feedback: float


class _Sink:
    """The files, as they take the pieces of one turn after the other."""

    def __init__(self, stagings: Sequence[Staging], progress: OnProgress | None) -> None:
        self.stagings, self._progress, self._lock = stagings, progress, threading.Lock()
        self.unfinished = {number for number, each in enumerate(stagings) if each.done.size < each.plan.feedback_size}
        self.turns: dict[int, list[Any]] = defaultdict(list)
        for number in sorted(self.unfinished):
            for placed in stagings[number].plan.work:
                if placed.tensor.feedback_turn is not None:
                    self.turns[placed.tensor.feedback_turn].append((number, placed))
        self._begin()

    def tasks_of(self, turn: int) -> dict[Matrix, list[Task]]:
        tasks: dict[Matrix, dict[int, Task]] = {}
        for number, placed in self.turns.get(turn, ()):
            for piece in pieces_in(placed):
                matrix = Matrix(piece.tensor.name, piece.rows.start // piece.tensor.shape[-2])
                tasks.setdefault(matrix, {}).setdefault(piece.rows.start, {})[number] = piece
        return {matrix: list(by_row.values()) for matrix, by_row in tasks.items()}

    def put(self, rounded: Rounded) -> None:
        number, piece = rounded.plan, rounded.piece
        self.stagings[number].put(piece, rounded.blocks)
        with self._lock:
            if piece.position >= self.stagings[number].done.size:  # a kill may have come between the two journals
                new = self._new[number]
                self._new[number] = Tally(new.size + piece.size, add_checksums(new.checksum, rounded.checksum))
            self._errors[number][piece.tensor.name].append(rounded.errors)

    def commit(self) -> dict[str, Array]:
        """Return, by each plan's fingerprint, the mean squared errors of its tensors under both roundings."""
        found = {}
        for number, new in self._new.items():
            staging = self.stagings[number]
            staging.record(Tally(staging.done.size + new.size, add_checksums(staging.done.checksum, new.checksum)))
        for number, by_tensor in self._errors.items():
            sums = [np.sum(sorted(by_tensor[name]), axis=0) for name in sorted(by_tensor)]
            if shares := [each[1:3] / each[0] for each in sums if each[0]]:
                found[self.stagings[number].plan.fingerprint.plan] = np.mean(shares, axis=0)
        self._begin()
        return found

    def report(self) -> None:
        if self._progress:
            with self._lock:
                done = sum(each.done.size for each in self.stagings) + sum(each.size for each in self._new.values())
            self._progress(done, sum(each.total for each in self.stagings))

    def _begin(self) -> None:
        self._new: dict[int, Tally] = defaultdict(Tally)
        self._errors: dict[int, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))


class _Rounder(Gatherer):
    def __init__(self, model: LayerwiseModel, sink: _Sink, crew: Crew, place: torch.device) -> None:
        self._sink, self._crew = sink, crew
        self.tasks: dict[Matrix, list[Task]] = {}  # of the layer, until they are started
        super().__init__(model.parameters.name_of, place)

    def wants(self, matrix: Matrix) -> bool:
        return matrix in self.tasks

    def take(self, evidence: Evidence | None, matrices: list[Matrix]) -> None:
        tasks = [task for matrix in matrices for task in self.tasks.pop(matrix)]
        self._crew.start(Job(evidence, tasks, self._sink.stagings[0].plan.weights))
        self._sink.report()

    def results(self) -> dict[str, Array]:
        self.end_layer()
        if self.tasks:
            self.take(None, list(self.tasks))
        self._crew.finish()
        return self._sink.commit()


class RoundingPass(Pass):
    activity = "rounding"
    ends_with_head = False  # it is read piece by piece

    def __init__(self, model: LayerwiseModel, chunks: Array, stagings: Sequence[Staging]) -> None:
        self._stagings = stagings
        first = next(each for each in stagings if each.plan.feedback_digest)
        super().__init__(model, chunks, first.states_folder, ADVICE, is_durable=True)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.model, self.chunks)

    def run(self, threads: int, client: Any, progress: OnProgress | None, remarks: Remarks) -> None:
        model, sink = self.model, _Sink(self._stagings, progress)
        self.spill.folder.mkdir(exist_ok=True)
        self.spill.require_space(self.scratch_size + model.fetching_size)
        model.load(self.chunks, self.spill.folder)
        self.resume(remarks)
        passed = {record.layer for record in self.journal.records}
        if any(
            placed.position >= self._stagings[number].done.size
            for turn in passed
            for number, placed in sink.turns[turn]
        ):
            self.journal.continue_from([])  # a file has joined since
        place = torch.device("cpu") if client else place_for_rounding(model)
        with crew_of(threads, place, client, sink.put) as crew:
            self._sink, self._rounder = sink, _Rounder(model, sink, crew, place)
            self.observer = InputObserver(model.parameters.name_of, [self._rounder])
            while self.layers_left:
                self.run_next_layer()
            if tasks := sink.tasks_of(HEAD_TURN):
                with doing(f"{self.activity}, the output head"):
                    model.fetch(HEAD)
                    self._rounder.tasks = tasks
                    self._rounder.take(head_evidence(self, place), list(tasks))
                    self._of_head = self._rounder.results()

    _of_head: dict[str, Array] = {}

    def _begin_layer(self, layer: int) -> None:
        is_repeated = any(record.layer == layer for record in self.journal.records)
        self._rounder.tasks = {} if is_repeated else self._sink.tasks_of(layer)

    def errors_of(self, staging: Staging) -> Iterator[LayerError]:
        layers = [(record.layer, self.journal.arrays(number)) for number, record in enumerate(self.journal.records)]
        for layer, arrays in [*layers, (None, self._of_head)]:
            if (squares := arrays.get(staging.plan.fingerprint.plan)) is not None:
                yield LayerError(layer, *np.sqrt(squares).tolist())
