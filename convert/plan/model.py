"""The plan itself, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from arch.repack import Repacker, Shape
from convert.sources.imatrix import Entry
from convert.sources.stored import WeightFile
from convert.sources.weights import Weight


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    type: Type
    repacker: Repacker
    is_lossless: bool = False  # the sources' own blocks are moved, and never decoded
    importance: Entry | None = None

    @cached_property
    def shape(self) -> Shape:
        return self.repacker.shape

    @property
    def uses_ggml(self) -> bool:
        """Whether the encoder is ggml's, and not one of ours."""
        return self.type.name.startswith("IQ")

    @property
    def row_count(self) -> int:
        return prod(self.shape[:-1])

    @property
    def row_size(self) -> int:
        block, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block * block_bytes

    @property
    def size(self) -> int:
        return self.row_count * self.row_size


@dataclass(frozen=True)
class PlannedFile:
    path: Path
    header: bytes
    tensors: tuple[PlannedTensor, ...]
    offsets: tuple[int, ...]  # of each tensor, from the start of the file
    size: int


@dataclass(frozen=True)
class Fingerprint:
    plan: str  # equal only for plans that write the same bytes from the same weights
    stamped: str  # and whose source files have the same sizes and times, which vouch for the weights


@dataclass(frozen=True)
class Plan:
    path: Path  # as the user names the output; the files of a split are named after it
    architecture: str
    outtype: str
    files: tuple[PlannedFile, ...]
    weights: Mapping[str, Weight]
    source_files: tuple[WeightFile, ...]
    is_strict: bool  # whether a warning that only the weights can reveal is an error
    fingerprint: Fingerprint

    @property
    def tensors(self) -> list[PlannedTensor]:
        return [tensor for file in self.files for tensor in file.tensors]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)
