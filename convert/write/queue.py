"""The order of work, for one plan or for several that are made from the same rows."""

import threading
from collections.abc import Sequence

from convert.plan.plan import Plan
from convert.write.checksums import Done, add
from convert.write.chunks import Chunk, chunks_of, module_of, module_order

Task = dict[int, Chunk]  # the same rows of the same tensor, by the number of each plan that still needs them


class Queue:
    """Hands out tasks, and knows how far each plan is finished without a gap."""

    def __init__(self, plans: Sequence[Plan], done: Sequence[Done]) -> None:
        self._chunks = [chunks_of(plan, each.size) for plan, each in zip(plans, done, strict=True)]
        self._next = {number: chunk for number, chunks in enumerate(self._chunks) if (chunk := next(chunks, None))}
        self._order = module_order(plans)
        self._done = list(done)
        # For each plan: the chunks that are finished beyond a gap, by their position.
        self._ahead: list[dict[int, Done]] = [{} for _ in plans]
        self._lock = threading.Lock()

    def take(self) -> Task:
        """Empty when nothing is left."""
        with self._lock:
            places = {number: self._place(chunk) for number, chunk in self._next.items()}
            earliest = min(places.values(), default=None)
            task = {number: self._next.pop(number) for number, place in places.items() if place == earliest}
            for number in task:
                if following := next(self._chunks[number], None):
                    self._next[number] = following
            return task

    def finish(self, number: int, chunk: Chunk, checksum: int) -> None:
        with self._lock:
            done, ahead = self._done[number], self._ahead[number]
            # A resumed run may begin within a chunk.
            ahead[max(chunk.position, done.size)] = Done(chunk.position + chunk.size, checksum)
            while following := ahead.pop(done.size, None):
                done = Done(following.size, add(done.checksum, following.checksum))
            self._done[number] = done

    def close(self) -> None:
        with self._lock:
            self._next.clear()

    def done(self) -> list[Done]:
        with self._lock:
            return list(self._done)

    def _place(self, chunk: Chunk) -> tuple[int, str, int, bool]:
        return self._order[module_of(chunk.tensor.name)], chunk.tensor.name, chunk.rows.start, chunk.tensor.is_lossless
