"""A weight: a tensor as the model sees it, whatever format it is stored in."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from arch.repack import Shape
from convert.arrays import F32, Array, Scratch
from convert.errors import InputError
from convert.sources.stored import StoredTensor

FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")


@dataclass(frozen=True, slots=True)
class Weight(ABC):
    stored: StoredTensor

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    @property
    def format(self) -> str:
        return self.stored.dtype

    def check(self) -> None:  # noqa: B027  # most formats are checked as they are assembled
        """Raise InputError if the weight cannot be read. Only weights that are used are checked."""

    @abstractmethod
    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        """Rows as BF16, F16 or F32. All axes but the last count as rows."""


@dataclass(frozen=True, slots=True)
class PlainWeight(Weight):
    def check(self) -> None:
        if self.format not in FLOAT_DTYPES:
            raise InputError(
                f"{self.stored.name} in {self.stored.file.name} is {self.format}, and no scale for it is stored. "
                "Check that every shard is there, or convert the unquantised model."
            )

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        rows = self.stored.rows(start, stop, scratch)
        if self.format != "F64":
            return rows
        with np.errstate(over="ignore"):
            return rows.astype(F32)
