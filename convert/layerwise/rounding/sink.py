"""The output files of some plans, as the rounding pass writes them.

A turn is the embedding, a layer or the head. Its pieces come in any order, and are then recorded together.
"""

import threading
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from convert.arrays import Array
from convert.layerwise.rounding.fit import SquaredErrors
from convert.layerwise.rounding.gatherer import Matrix
from convert.layerwise.rounding.jobs import Rounded
from convert.partial import require_space
from convert.plan.plan import Placed
from convert.plan.rounding import EMBEDDING_TURN
from convert.sources.weights import Weight
from convert.threads import OnProgress
from convert.write.pieces import Tally, add_checksums, pieces_in
from convert.write.staging import Staging
from convert.write.writer import Task


class Sink:
    def __init__(self, stagings: Sequence[Staging], progress: OnProgress | None) -> None:
        self._stagings, self._progress = stagings, progress
        self._lock = threading.Lock()
        self.states_folder = next(each.states_folder for each in stagings if each.plan.feedback_digest)
        self._turns: dict[int, list[tuple[int, Placed]]] = defaultdict(list)  # with the number of each one's plan
        for number, staging in enumerate(stagings):
            if not staging.awaits_rounding:
                continue
            for placed in staging.plan.work:
                if placed.tensor.feedback_turn is not None:
                    self._turns[placed.tensor.feedback_turn].append((number, placed))
        self._begin_turn()

    def require_space(self, scratch_size: int, advice: str) -> None:
        needed = scratch_size + sum(each.missing_space() for each in self._stagings)
        present = sum(path.stat().st_size for path in self.states_folder.iterdir())
        require_space(self.states_folder, self._stagings[0].plan.path, needed - present, advice)

    @property
    def awaits_rounding(self) -> bool:
        return any(each.awaits_rounding for each in self._stagings)

    def has_recorded(self, turn: int) -> bool:
        return all(placed.position < self._stagings[number].done.size for number, placed in self._turns[turn])

    def turns_before(self, last: int) -> list[int]:
        """Those that are yet to be recorded."""
        return [turn for turn in sorted(self._turns) if turn < last and not self.has_recorded(turn)]

    def tasks_of(self, turn: int) -> dict[Matrix, list[Task]]:
        """For each matrix, a task for each run of rows, which holds every plan's piece for those rows."""
        tasks: dict[Matrix, dict[int, Task]] = defaultdict(lambda: defaultdict(dict))
        for number, placed in self._turns[turn]:
            for piece in pieces_in(placed):
                matrix = Matrix(piece.tensor.name, piece.rows.start // piece.tensor.shape[-2])
                tasks[matrix][piece.rows.start][number] = piece
        return {matrix: list(by_row.values()) for matrix, by_row in tasks.items()}

    def weights_for(self, tasks: Sequence[Task]) -> dict[str, Weight]:
        """Only those that the tasks read, since they may be sent to a worker."""
        tensors = {piece.tensor.name: piece.tensor for task in tasks for piece in task.values()}
        weights = self._stagings[0].plan.weights
        return {each.name: weights[each.name] for tensor in tensors.values() for each in tensor.repacker.sources()}

    def embedding_directions(self) -> Array:
        _, placed = self._turns[EMBEDDING_TURN][0]
        assert placed.tensor.directions
        return placed.tensor.directions.read()

    def put(self, rounded: Rounded) -> None:
        """Any thread may call it."""
        number, piece = rounded.plan, rounded.piece
        self._stagings[number].put(piece, rounded.encoded)
        with self._lock:
            # A turn is done again if the pass's own journal is behind that of the files.
            if piece.position >= self._stagings[number].done.size:
                new = self._new[number]
                self._new[number] = Tally(new.size + piece.size, add_checksums(new.checksum, rounded.checksum))
            self._errors[number][piece.tensor.name].append(rounded.errors)

    def commit(self) -> dict[str, Array]:
        """Record the turn in the files' journals.

        Return, by each plan's fingerprint, its tensors' mean relative squared error without feedback and with it.
        """
        for number, new in self._new.items():
            staging = self._stagings[number]
            staging.record(Tally(staging.done.size + new.size, add_checksums(staging.done.checksum, new.checksum)))
        found = {}
        for number, by_tensor in self._errors.items():
            # Sorted, so that the sums do not depend on the order in which threads have finished.
            totals = [SquaredErrors(*np.sum(sorted(by_tensor[name]), axis=0)) for name in sorted(by_tensor)]
            shares = [(each.nearest / each.outputs, each.feedback / each.outputs) for each in totals if each.outputs]
            if shares:
                found[self._stagings[number].plan.fingerprint.plan] = np.mean(shares, axis=0)
        self._begin_turn()
        self.report()
        return found

    def report(self) -> None:
        if self._progress:
            with self._lock:
                done = sum(each.done.size for each in self._stagings) + sum(each.size for each in self._new.values())
            self._progress(done, sum(each.total for each in self._stagings))

    def _begin_turn(self) -> None:
        self._new: dict[int, Tally] = defaultdict(Tally)
        self._errors: dict[int, dict[str, list[SquaredErrors]]] = defaultdict(lambda: defaultdict(list))
