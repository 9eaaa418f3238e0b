"""A weight: a tensor as the model sees it, whatever format it is stored in, or computed from other weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields

import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.repack import Repacker, Shape, Source, Take
from convert.arrays import F32, Array, Scratch
from convert.containers.stored import StoredTensor
from convert.errors import InputError
from convert.rows import RowReader, row_ranges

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


@dataclass(frozen=True, slots=True)
class WrappedWeight(Weight):
    """Stands in for `base`, with its shape and format, but never as packed blocks."""

    base: Weight

    @property
    def shape(self) -> Shape:
        return self.base.shape

    @property
    def format(self) -> str:
        return self.base.format

    @property
    def prefers_f16(self) -> bool:
        return self.base.prefers_f16

    def check(self) -> None:
        self.base.check()

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        return self.base.rows(start, stop, scratch)


@dataclass(frozen=True, slots=True)
class RepackedWeight(WrappedWeight):
    repacker: Repacker
    inputs: Mapping[str, Weight]

    @property
    def shape(self) -> Shape:
        return self.repacker.shape

    def check(self) -> None:
        for source in self.repacker.sources():
            self.inputs[source.name].check()

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        return read_rows(self.repacker, self.inputs, start, stop, scratch)


class ReorderedWeight(RepackedWeight):
    """A stack of matrices, each with its rows in another order. Packed rows can move as they are."""

    @property
    def exact_type(self) -> Type | None:
        return self.base.exact_type

    @property
    def block_factor(self) -> Weight | None:
        return self.base.block_factor

    def blocks(self, start: int, stop: int, scratch: Scratch) -> Blocks:
        read: list[Blocks] = []

        def load(name: str, first: int, last: int) -> Array:
            read.append(self.base.blocks(first, last, scratch))
            return read[-1].rows

        rows = RowReader(load, scratch).rows(self.repacker, np.arange(start, stop))
        return Blocks(rows, all(each.is_exact for each in read))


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


def read_rows(repacker: Repacker, weights: Mapping[str, Weight], start: int, stop: int, scratch: Scratch) -> Array:
    reader = RowReader(lambda name, first, last: weights[name].rows(first, last, scratch), scratch)
    return reader.run(repacker, range(start, stop))


def _only_reorders_rows(repacker: Repacker) -> bool:
    return (
        isinstance(repacker, Take)
        and isinstance(repacker.of, Source)
        and (repacker.axis, len(repacker.shape)) == (1, 3)
    )


def repacked(repacker: Repacker, inputs: Mapping[str, Weight]) -> Weight:
    own = {source.name: inputs[source.name] for source in repacker.sources()}
    first = next(iter(own.values()))
    return RepackedWeight(first.stored, first, repacker, own)


def restored(weights: Mapping[str, Weight], repackers: Mapping[str, Repacker]) -> dict[str, Weight]:
    """The weights with those that the repackers make, in place of those that they are made from."""
    used = {source.name for repacker in repackers.values() for source in repacker.sources()}
    result = {name: weight for name, weight in weights.items() if name not in used}
    for name, repacker in repackers.items():
        inputs = {source.name: weights[source.name] for source in repacker.sources()}
        first = next(iter((inputs or weights).values()))  # a constant takes the format of any weight
        if name in result:
            raise InputError(f"{name} is stored twice, once as {first.stored.name}. Remove the stale one.")
        kind = ReorderedWeight if _only_reorders_rows(repacker) else RepackedWeight
        result[name] = first if isinstance(repacker, Source) else kind(first.stored, first, repacker, inputs)
    return result


def is_all_zeros(weight: Weight) -> bool:
    """It reads the weight. Floats are judged by their bits, so that no kernel has to be loaded."""
    scratch = Scratch()
    for span in row_ranges(weight.shape):
        scratch.release()
        rows = weight.rows(span.start, span.stop, scratch)
        without_sign = rows.view(f"u{rows.itemsize}") << 1 if weight.format in FLOAT_DTYPES else rows
        if without_sign.any():
            return False
    return True


def have_same_values(first: Weight, second: Weight) -> bool:
    """Read both weights, and compare them but for rounding to 16 bits."""
    if first.shape != second.shape:
        return False
    scratch = Scratch()
    for rows in row_ranges(first.shape):
        scratch.release()
        ours = first.f32_rows(rows.start, rows.stop, scratch)
        theirs = second.f32_rows(rows.start, rows.stop, scratch)
        if not np.allclose(ours, theirs, rtol=2**-7, atol=1e-7):
            return False
    return True
