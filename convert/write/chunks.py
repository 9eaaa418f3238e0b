"""Chunks: the units of work, each a run of whole rows within one expert or head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from convert.plan.plan import Plan, PlannedTensor
from convert.rows import row_ranges

# Each chunk holds the GIL for a while, whatever its size. Its size sets the memory that a thread needs.
CHUNK_WEIGHTS = 2**22


@dataclass(frozen=True, slots=True)
class Chunk:
    tensor: PlannedTensor
    rows: range
    file: int
    offset: int  # in that file
    position: int  # bytes of tensor data before this chunk, in all files together

    @property
    def size(self) -> int:
        return len(self.rows) * self.tensor.row_size


def chunks_of(plan: Plan, skip: int = 0) -> Iterator[Chunk]:
    """All chunks in file order, but for those within the first `skip` bytes of tensor data."""
    position = 0
    for number, file in enumerate(plan.files):
        for listed, offset in zip(file.tensors, file.offsets, strict=True):
            # An importance matrix speaks of the listed rows.
            tensor = replace(listed, repacker=listed.worked_as, importance=None) if listed.worked_as else listed
            row_size = tensor.row_size
            if position + tensor.size > skip:
                for rows in row_ranges(tensor.shape, CHUNK_WEIGHTS):
                    if position + rows.stop * row_size > skip:
                        before = rows.start * row_size
                        yield Chunk(tensor, rows, number, offset + before, position + before)
            position += tensor.size


def module_order(plans: Sequence[Plan]) -> dict[str, int]:
    """Number the output's modules. Plans that are written together go through them side by side."""
    modules = dict.fromkeys(module_of(tensor.name) for plan in plans for tensor in plan.tensors)
    return {module: number for number, module in enumerate(modules)}


def module_of(name: str) -> str:
    return name.rpartition(".")[0]
