"""Checksums of the source values that a file is made from. They tell a shard that was only touched from a changed one.

Each chunk has one, over all the rows that it reads. They are added up, so the order of the work does not matter.
"""

import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from convert.arrays import Scratch
from convert.plan.plan import Plan
from convert.sources.weights import Weight
from convert.write.chunks import Chunk
from convert.write.compute import ChunkRows
from convert.write.read_ahead import reading_ahead

_CHUNKS_PER_THREAD = 8  # handed out at once


@dataclass(frozen=True)
class Done:
    """A plan's work up to some chunk."""

    size: int = 0  # bytes of tensor data, counted through all files
    checksum: int = 0


def add(first: int, second: int) -> int:
    return (first + second) % 2**64


def checksum_of_source(
    chunks: Iterable[Chunk], weights: Mapping[str, Weight], threads: int, plan: Plan | None = None
) -> int:
    """Read the chunks' rows again, and neither encode nor write them. Given their plan, it reads ahead."""
    own = threading.local()

    def read(chunk: Chunk) -> int:
        scratch = vars(own).setdefault("scratch", Scratch())
        return ChunkRows(chunk, weights, scratch, warn=lambda text: None).checksum

    total, position, remaining = 0, 0, iter(chunks)
    with ThreadPoolExecutor(threads, "checker") as pool, reading_ahead([plan] if plan else [], lambda: [position]):
        while batch := list(islice(remaining, _CHUNKS_PER_THREAD * threads)):
            position = batch[0].position
            total = add(total, sum(pool.map(read, batch)))
    return total
