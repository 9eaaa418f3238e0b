"""Whether files on disk hold exactly what a plan would write."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from convert.arrays import Scratch, as_bytes
from convert.containers.stored import LocalFile, read_bytes
from convert.plan.plan import Plan
from convert.write.checksums import add
from convert.write.chunks import Chunk, chunks_of
from convert.write.compute import ChunkRows


def has_headers_of(plan: Plan) -> bool:
    """Whether the plan's files have their planned sizes and headers."""
    for planned in plan.files:
        file = LocalFile(planned.path)
        if file.size != planned.size or read_bytes(file, 0, len(planned.header)) != planned.header:
            return False
    return True


def checksum_if_written(plan: Plan, threads: int) -> int | None:
    """The checksum of the source values, or None as soon as a byte of a tensor differs."""
    files = [LocalFile(file.path) for file in plan.files]
    per_thread = threading.local()

    def compare(chunk: Chunk) -> int | None:
        scratch = vars(per_thread).setdefault("scratch", Scratch())
        rows = ChunkRows(chunk, plan.weights, scratch, warn=lambda text: None)
        is_same = as_bytes(rows.encoded(chunk)).tobytes() == read_bytes(files[chunk.file], chunk.offset, chunk.size)
        return rows.checksum if is_same else None

    total, remaining = 0, chunks_of(plan)
    with ThreadPoolExecutor(threads, "checker") as pool:
        while batch := list(islice(remaining, 4 * threads)):
            for checksum in pool.map(compare, batch):
                if checksum is None:
                    return None
                total = add(total, checksum)
    return total
