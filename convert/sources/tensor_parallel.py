"""Checkpoints saved by tensor-parallel training, in which each shard holds a slice of every tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from arch.config import DecoderConfig
from arch.expert_names import parse_expert_name
from arch.family import Family
from arch.lookup import expected_shapes
from arch.repack import Concat, Shape, Source
from convert.arrays import Array, Scratch
from convert.errors import InputError
from convert.sources.derived import WrappedWeight, repacked
from convert.sources.weights import Weight

_SPLIT_BY_INPUT = {"o_proj", "down_proj", "w2", "output_linear"}


@dataclass(frozen=True, slots=True)
class ReplicatedWeight(WrappedWeight):
    """The copies are compared as they are read."""

    copies: tuple[Weight, ...]

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        rows = self.base.rows(start, stop, scratch)
        spare = Scratch()
        for copy in self.copies:
            spare.release()
            if not np.array_equal(rows.view(np.uint8), copy.rows(start, stop, spare).view(np.uint8)):
                raise InputError(
                    f"{self.stored.name} differs between {self.stored.file.name} and {copy.stored.file.name}, though "
                    "by the config it is replicated. Use the shards and the config of one training step."
                )
        return rows


def join_ranks(ranks: Sequence[Mapping[str, Weight]], family: Family[DecoderConfig]) -> dict[str, Weight]:
    """The config tells a replicated tensor, which has its whole shape in each shard, from a sliced one."""
    slices: dict[str, list[Weight]] = {}
    for rank in ranks:
        for name, weight in rank.items():
            slices.setdefault(name, []).append(weight)
    expected = expected_shapes(family, {name: pieces[0].shape for name, pieces in slices.items()})
    return {name: _join(name, pieces, expected.get(name)) for name, pieces in slices.items()}


def _join(name: str, pieces: list[Weight], expected: Shape | None) -> Weight:
    first, *others = pieces
    if not others:
        return first
    shapes = [piece.shape for piece in pieces]
    if set(shapes) == {expected} or (len(set(shapes)) == 1 and expected is None):
        return ReplicatedWeight(first.stored, first, tuple(others))
    expert = parse_expert_name(name)
    if expert and expert.projection == "gate_up":
        raise InputError(f"{name} is fused and sliced, so the order of its rows is unknown. Save the experts unfused.")
    is_split_by_input = not _SPLIT_BY_INPUT.isdisjoint(name.split("."))
    axis = max(0, len(first.shape) - (1 if is_split_by_input else 2))
    other_axes = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
    if not all(shapes) or len(other_axes) > 1:
        listed = ", ".join(str(list(shape)) for shape in shapes)
        raise InputError(f"the slices of {name} cannot be joined: {listed}. Use the shards of one training step.")
    for piece in others:
        piece.check()
    inputs = {str(rank): piece for rank, piece in enumerate(pieces)}
    return repacked(Concat(tuple(Source(rank, piece.shape) for rank, piece in inputs.items()), axis), inputs)
