"""Where each expert's matrices lie among a checkpoint's weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

from arch.matching.expert_names import ExpertName, interleaved_blocks, parse_expert_name
from arch.repack import Repacker, Shape, Source


@dataclass(frozen=True)
class Rows:
    """A run of a weight's rows, counted over all axes but the last."""

    weight: str
    start: int
    stop: int

    def of(self, shape: Shape) -> Repacker:
        whole = Source(self.weight, shape)
        if len(shape) == 2:
            return whole
        experts, rows, columns = shape
        return whole.reshape(experts * rows, columns).slice(0, self.start, self.stop)


def expert_matrices(shapes: Mapping[str, Shape]) -> dict[ExpertName, Rows]:
    """Each single expert's gate, up and down matrix, under its per-expert name. Other layouts are not listed."""
    parsed = {name: expert for name in shapes if (expert := parse_expert_name(name))}
    interleaved = interleaved_blocks(list(parsed.values()))
    return {
        single: rows
        for name, expert in parsed.items()
        if expert.parameter == "weight" and expert.block not in interleaved
        for single, rows in matrices_in(name, expert, shapes[name])
    }


def matrices_in(name: str, expert: ExpertName, shape: Shape) -> Iterator[tuple[ExpertName, Rows]]:
    """The single experts' matrices in one weight. There are none if its shape does not fit its name."""
    if expert.number is not None and len(shape) == 2:
        yield expert, Rows(name, start=0, stop=shape[0])
    elif expert.number is None and len(shape) == 3:
        experts, rows, _ = shape
        projections = expert.projection.split("_")
        height, remainder = divmod(rows, len(projections))
        if remainder:
            return
        for position, (number, projection) in enumerate(product(range(experts), projections)):
            single = replace(expert, number=number, projection=projection)
            yield single, Rows(name, start=position * height, stop=(position + 1) * height)
