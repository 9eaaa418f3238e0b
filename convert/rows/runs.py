"""The common case of a repacker: a run of its rows is a run of one source's rows.

Plain integers find it several times faster than the interpreter's arrays, and all threads wait for either.
"""

from bisect import bisect_right
from math import prod

from arch.repack import Concat, Repacker, Reshape, Source, Take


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
