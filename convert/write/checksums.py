"""Checksums of the source values that a file is made from. They tell a shard that was only touched from a changed one.

Each chunk has one, over all the rows that it reads. They are added up, so the order of the work does not matter.
"""

import threading
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from convert.arrays import Scratch, as_bytes
from convert.containers.gguf_model import ModelFiles, read_raw_rows
from convert.plan.plan import Plan
from convert.sources.weights import Weight
from convert.write.chunks import Chunk, chunks_of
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


# Whether a model's files hold exactly the tensors that a plan would write.


def has_tensors_of(plan: Plan, model: ModelFiles, skipped: Collection[str], threads: int) -> bool:
    planned = {tensor.name: (tensor.type, tensor.shape) for tensor in plan.tensors}
    if planned != {name: (tensor.type, tensor.shape) for name, tensor in model.tensors.items()}:
        return False
    per_thread = threading.local()

    def is_same(chunk: Chunk) -> bool:
        scratch = vars(per_thread).setdefault("scratch", Scratch())
        rows = ChunkRows(chunk, plan.weights, scratch, warn=lambda text: None)
        stored = read_raw_rows(model.tensors[chunk.tensor.name], chunk.rows)
        return as_bytes(rows.encoded(chunk)).tobytes() == stored.tobytes()

    remaining = (chunk for chunk in chunks_of(plan) if chunk.tensor.name not in skipped)
    with ThreadPoolExecutor(threads, "checker") as pool:
        while batch := list(islice(remaining, 4 * threads)):
            if not all(pool.map(is_same, batch)):
                return False
    return True
