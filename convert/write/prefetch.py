"""Asking the system for a local checkpoint's bytes shortly before they are needed.

Its own guesses fail, since the output takes tensors in another order than the shards hold them.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import prod
from typing import NamedTuple

from convert import fileio
from convert.containers.stored import LocalFile
from convert.plan.plan import Plan, PlannedTensor
from convert.sources.weights import tensors_of

PIECE_BYTES = 2**22
PIECES_AHEAD = 64
_SECONDS_BETWEEN_LOOKS = 0.02


class _Piece(NamedTuple):
    position: int  # about this much of the output is done once the piece has been read
    file: LocalFile
    offset: int
    size: int


@contextmanager
def prefetching(plan: Plan, done: Callable[[], int]) -> Iterator[None]:
    """`done` tells how many bytes of the plan's tensor data are finished."""
    has_ended = threading.Event()

    def run() -> None:
        ahead: deque[int] = deque()
        for piece in _pieces(plan, done()):
            if len(ahead) == PIECES_AHEAD:
                oldest = ahead.popleft()
                while done() < oldest and not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
                    pass
            if has_ended.is_set():
                return
            ahead.append(piece.position)
            with suppress(OSError), fileio.opened(piece.file.path, os.O_RDONLY) as descriptor:  # the reader reports it
                fileio.will_need(descriptor, piece.offset, piece.size)

    threading.Thread(target=run, name="prefetcher", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _pieces(plan: Plan, skip: int) -> Iterator[_Piece]:
    position = 0
    for tensor in plan.tensors:
        if position + tensor.size > skip:
            yield from (piece for piece in _pieces_of(tensor, plan, position) if piece.position > skip)
        position += tensor.size


def _pieces_of(tensor: PlannedTensor, plan: Plan, position: int) -> Iterator[_Piece]:
    weights = tuple(plan.weights[name] for name in dict.fromkeys(each.name for each in tensor.repacker.sources()))
    if sum(prod(weight.shape) for weight in weights) > prod(tensor.shape):  # it reads only parts of them
        return
    stored = list(dict.fromkeys(tensors_of(weights)))
    total, read = sum(each.size for each in stored), 0
    for each in stored:
        for start in range(0, each.size, PIECE_BYTES):
            size = min(PIECE_BYTES, each.size - start)
            read += size
            if isinstance(each.file, LocalFile):
                yield _Piece(position + tensor.size * read // total, each.file, each.offset + start, size)
