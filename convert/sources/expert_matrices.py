"""Where each expert's matrices lie among a checkpoint's weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from arch.repack import Repacker, Shape, Source
from convert.sources.expert_names import ExpertName, interleaved_blocks, parse_expert_name


@dataclass(frozen=True)
class Rows:
    """A run of a weight's rows, counted over all axes but the last."""

    weight: str
    start: int
    stop: int

    def of(self, shape: Shape) -> Repacker:
        whole = Source(self.weight, shape)
        return (
            whole if len(shape) == 2 else whole.reshape(shape[0] * shape[1], shape[2]).slice(0, self.start, self.stop)
        )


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
    if expert.number is not None and len(shape) == 2:
        yield expert, Rows(name, 0, shape[0])
    elif expert.number is None and len(shape) == 3:
        projections = expert.projection.split("_")
        height, remainder = divmod(shape[1], len(projections))
        for position in range(0 if remainder else shape[0] * len(projections)):
            number, half = divmod(position, len(projections))
            single = replace(expert, number=number, projection=projections[half])
            yield single, Rows(name, position * height, (position + 1) * height)
