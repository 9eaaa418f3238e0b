"""A weight: a tensor as the model sees it, whatever format it is stored in."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields

import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.repack import Shape
from convert.arrays import F32, Array, Scratch
from convert.containers.stored import StoredTensor
from convert.errors import InputError

FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")
INDEX_DTYPES = ("I32", "I64")


@dataclass(frozen=True)
class Blocks:
    rows: Array  # of bytes
    is_exact: bool = True  # false if a scale had to be rounded
    is_finite: bool = True  # false only for blocks that are copied from a GGUF file


@dataclass(frozen=True, slots=True)
class Weight(ABC):
    """Rows are counted over all axes but the last."""

    stored: StoredTensor

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    @property
    def format(self) -> str:
        return self.stored.dtype

    @property
    def prefers_f16(self) -> bool:
        """Whether F16 holds the values better than BF16."""
        return self.format in ("F16", "F32", "F64")

    def check(self) -> None:  # noqa: B027  # quantised formats are checked as they are assembled
        """Raise InputError if the weight cannot be read. Only weights that are used are checked."""

    @abstractmethod
    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        """As BF16, F16 or F32 (an index as it is stored), in memory that the caller may change."""

    def f32_rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        from convert.kernels.floats import widened  # here, since copying needs no numba

        return widened(self.rows(start, stop, scratch), scratch)

    @property
    def exact_type(self) -> Type | None:
        """The ggml type that holds these codes as they are, if there is one."""
        return None

    @property
    def has_4_bit_inputs(self) -> bool:
        """Whether the checkpoint rounds this matrix's activations to 4 bits too."""
        return False

    @property
    def block_factor(self) -> "Weight | None":
        """What each matrix of `blocks` has still to be multiplied by."""
        return None

    def blocks(self, start: int, stop: int, scratch: Scratch) -> Blocks:
        """Rows in `exact_type`."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class PlainWeight(Weight):
    def check(self) -> None:
        if self.format not in FLOAT_DTYPES:
            raise InputError(
                f"{self.stored.name} is {self.format}, but its scale (such as {self.stored.name}_scale_inv) is "
                "missing. Check that every shard is there, or convert the unquantised model."
            )

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        rows = self.stored.rows(start, stop, scratch)
        if self.format != "F64":
            return rows
        with np.errstate(over="ignore"):
            return rows.astype(F32)


def shapes_of(weights: Mapping[str, Weight]) -> dict[str, Shape]:
    return {name: weight.shape for name, weight in weights.items()}


def tensors_of(part: object) -> Iterator[StoredTensor]:
    """The stored tensors behind a weight of any format: codes, scales, and those of the weights that it wraps."""
    if isinstance(part, StoredTensor):
        yield part
    elif isinstance(part, Weight):
        for field in fields(part):
            yield from tensors_of(getattr(part, field.name))
    elif isinstance(part, tuple | Mapping):
        for each in part.values() if isinstance(part, Mapping) else part:
            yield from tensors_of(each)
