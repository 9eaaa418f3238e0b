"""Telling remote files what the writer will read, and in which order."""

import shutil
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import accumulate

from convert.containers.stored import StoredTensor
from convert.plan.plan import Plan, PlannedTensor
from convert.sources.hub.spans import plan_spans
from convert.sources.hub.spool import Spool, SpooledFile
from convert.sources.weights import tensors_of
from convert.write.chunks import module_of, module_order

_DISK_RESERVE = 2**26  # for journals, side files and the file system's own needs


@contextmanager
def reading_ahead(plans: Sequence[Plan], done: Callable[[], Sequence[int]], missing_space: int = 0) -> Iterator[None]:
    """Spool remote sources beside the output. Leaving the block ends every wait for them.

    `done` tells how many bytes of each plan are finished, and `missing_space` how many they have yet to take.
    """
    files = [file for plan in plans[:1] for file in plan.source_files if isinstance(file, SpooledFile)]
    if not files:
        yield
        return
    steps, folder = _Steps(plans), plans[0].path.parent
    spans = plan_spans(steps.uses(done()))
    room = shutil.disk_usage(folder).free - missing_space - _DISK_RESERVE
    with (
        tempfile.TemporaryFile(dir=folder, buffering=0) as temporary,
        closing(Spool(spans, temporary.fileno(), room, lambda: steps.current(done()))) as spool,
    ):
        for file in files:
            file.spool = spool
        yield
    # After a failure they keep the closed spool, which stops a thread that is still at work.
    for file in files:
        file.spool = None


class _Steps:
    """Each of the output's modules is one step of the work."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self._plans = plans
        numbers = module_order(plans)
        self._steps = [[numbers[module_of(tensor.name)] for tensor in plan.tensors] for plan in plans]
        self._ends = [list(accumulate(tensor.size for tensor in plan.tensors)) for plan in plans]
        self._count = len(numbers)

    def current(self, done: Sequence[int]) -> int:
        return min((steps[first] for steps, first in self._unfinished(done) if first < len(steps)), default=self._count)

    def uses(self, done: Sequence[int]) -> Iterator[tuple[int, StoredTensor]]:
        """Each remote tensor that is still to be read, with its step."""
        by_step: dict[int, list[tuple[Plan, PlannedTensor]]] = {}
        for plan, (steps, first) in zip(self._plans, self._unfinished(done), strict=True):
            for step, tensor in zip(steps[first:], plan.tensors[first:], strict=True):
                by_step.setdefault(step, []).append((plan, tensor))
        for step in sorted(by_step):
            weights = (plan.weights[each.name] for plan, tensor in by_step[step] for each in tensor.repacker.sources())
            stored = dict.fromkeys(tensors_of(tuple(weights)))
            yield from ((step, tensor) for tensor in stored if isinstance(tensor.file, SpooledFile))

    def _unfinished(self, done: Sequence[int]) -> list[tuple[list[int], int]]:
        """For each plan, its tensors' steps and the index of the first tensor that is not finished."""
        return [
            (steps, bisect_right(ends, count)) for steps, ends, count in zip(self._steps, self._ends, done, strict=True)
        ]
