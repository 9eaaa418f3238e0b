"""Whether a model's files hold exactly the tensors that a plan would write."""

import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from convert.arrays import Scratch, as_bytes
from convert.containers.gguf_model import ModelFiles, read_raw_rows
from convert.plan.plan import Plan
from convert.write.chunks import Chunk, chunks_of
from convert.write.compute import ChunkRows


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
