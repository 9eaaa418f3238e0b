"""The plan itself, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from math import inf, prod
from pathlib import Path
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type
from gguf import GGUFValue

from arch.repack import Repacker, Shape
from convert.containers.imatrix import Directions, Entry
from convert.containers.stored import WeightFile
from convert.plan.fingerprint import Fingerprint, fingerprint_of
from convert.sources.weights import Weight
from convert.tensor_types import row_size


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    type: Type
    repacker: Repacker
    is_lossless: bool = False  # the sources' own blocks are moved, and never decoded
    importance: Entry | None = None
    worked_as: Repacker | None = None  # the same values in other rows, where its own are too long or too many
    feedback_turn: int | None = None  # if it is rounded with error feedback: its layer, or an end's turn
    directions: Directions | None = None  # if its rows feed errors to each other too

    @cached_property
    def shape(self) -> Shape:
        return self.repacker.shape

    @property
    def row_size(self) -> int:
        return row_size(self.type, self.shape[-1])

    @property
    def size(self) -> int:
        return prod(self.shape[:-1]) * self.row_size


@dataclass(frozen=True)
class PlannedFile:
    path: Path
    header: bytes
    tensors: tuple[PlannedTensor, ...]
    offsets: tuple[int, ...]  # of each tensor, from the start of the file
    size: int


class Placed(NamedTuple):
    tensor: PlannedTensor
    file: int
    offset: int  # in that file
    position: int  # bytes of tensor data that are written before it, in all files together


@dataclass(frozen=True)
class Plan:
    path: Path  # as the user names the output; the files of a split are named after it
    files: tuple[PlannedFile, ...]
    weights: Mapping[str, Weight]
    source_files: tuple[WeightFile, ...]
    stamp: str  # changes when the source's files or settings may have
    imatrix_digest: str = ""  # if an encoder uses one
    architecture: str = ""
    outtype: str = ""
    keys: Mapping[str, GGUFValue] = field(default_factory=dict)  # of a model, but for those of a split
    feedback_digest: str = ""  # of what else decides the tensors that are rounded with error feedback, if there are any

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return fingerprint_of(
            headers=[file.header for file in self.files],
            encoded={(each.type, each.importance is not None) for each in self.tensors if not each.is_lossless},
            repackers=[tensor.repacker for tensor in self.tensors],
            imatrix_digest=self.imatrix_digest + self.feedback_digest,
            stamp=self.stamp,
        )

    @property
    def tensors(self) -> list[PlannedTensor]:
        return [tensor for file in self.files for tensor in file.tensors]

    @cached_property
    def work(self) -> list[Placed]:
        """The tensors in the order of writing: those of the layer pass in their turns, and the rest in file order."""
        listed = [
            (tensor, number, offset)
            for number, file in enumerate(self.files)
            for tensor, offset in zip(file.tensors, file.offsets, strict=True)
        ]
        listed.sort(key=lambda each: inf if each[0].feedback_turn is None else each[0].feedback_turn)
        positions = accumulate((tensor.size for tensor, _, _ in listed), initial=0)
        return [Placed(*each, position) for each, position in zip(listed, positions, strict=False)]

    @property
    def feedback_size(self) -> int:
        """The bytes that the layer pass writes."""
        return sum(tensor.size for tensor in self.tensors if tensor.feedback_turn is not None)

    @property
    def weight_count(self) -> int:
        return sum(prod(tensor.shape) for tensor in self.tensors)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)
