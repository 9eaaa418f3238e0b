"""Pieces: the writer's units of work, each a run of whole rows within one expert or head.

A piece is decoded, repacked and then encoded. Its rows get a checksum before that last stage, by which a later run
tells a shard that was only touched from one that has changed.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from itertools import islice
from types import ModuleType

import numpy as np
import xxhash
from gguf import GGMLQuantizationType as Type

from convert.arrays import BF16, F16, Array, Scratch, as_bytes, as_f32
from convert.collector import collector_paused
from convert.containers.gguf_decoding import FLOAT_DTYPES, is_finite
from convert.containers.gguf_model import ModelFiles, read_raw_rows
from convert.errors import InputError, OverflowingValueError, UnwritableValueError
from convert.plan.imatrix import is_searched
from convert.plan.plan import Placed, Plan, PlannedTensor
from convert.rows import RowReader, row_ranges
from convert.sources.weights import Weight
from convert.write.read_ahead import reading_ahead

# Each piece holds the GIL for a while, whatever its size. Its size sets the memory that a thread needs.
PIECE_WEIGHTS = 2**22

_MOST_WIDENED = 2**18

_PIECES_PER_THREAD = 8  # handed out at once


@dataclass(frozen=True, slots=True)
class Piece:
    tensor: PlannedTensor
    rows: range
    file: int
    offset: int  # in that file
    position: int  # bytes of tensor data before this piece, in all files together

    @property
    def size(self) -> int:
        return len(self.rows) * self.tensor.row_size


def pieces_of(plan: Plan, skip: int = 0) -> Iterator[Piece]:
    """All pieces in the order of writing, but for those within the first `skip` bytes of tensor data."""
    for placed in plan.work:
        if placed.position + placed.tensor.size > skip:
            yield from (piece for piece in pieces_in(placed) if piece.position + piece.size > skip)


def pieces_in(placed: Placed) -> Iterator[Piece]:
    listed, file, offset, position = placed
    # An importance matrix speaks of the listed rows.
    tensor = replace(listed, repacker=listed.worked_as, importance=None) if listed.worked_as else listed
    row_size = tensor.row_size
    for rows in row_ranges(tensor.shape, PIECE_WEIGHTS):
        yield Piece(tensor, rows, file, offset + rows.start * row_size, position + rows.start * row_size)


class PieceRows:
    """The rows of a piece, decoded and repacked. They last until the scratch is used for another piece."""

    def __init__(
        self, piece: Piece, weights: Mapping[str, Weight], scratch: Scratch, warn: Callable[[str], None]
    ) -> None:
        self._tensor, self._weights, self._scratch, self._warn = piece.tensor, weights, scratch, warn
        self._sources_read: dict[str, None] = {}
        scratch.release()
        try:
            self.values = RowReader(self._load, scratch).run(piece.tensor.repacker, piece.rows)
        except UnwritableValueError as error:
            raise self._with_sources(error) from None
        # It does not depend on the type, so all of a release's files have the same.
        place = xxhash.xxh3_64_intdigest(f"{piece.tensor.name} {piece.rows.start} {self.values.dtype.char}".encode())
        self.checksum = xxhash.xxh3_64(as_bytes(self.values), seed=place).intdigest()

    def encoded(self, piece: Piece) -> Array:
        """In the type of `piece`, which may be that of another plan for the same rows."""
        type_ = piece.tensor.type
        if piece.tensor.is_lossless or type_ == Type.I64:
            return self.values
        if type_ in FLOAT_DTYPES and (plain := _without_kernels(self.values, type_)) is not None:
            return plain
        try:
            if type_ == Type.I32:
                return _indices(self.values)
            encoded: Array = kernels().encode(self.values, type_, self._scratch, importance_of(piece))
        except UnwritableValueError as error:
            raise self._with_sources(error) from None
        return encoded

    def _load(self, name: str, start: int, stop: int) -> Array:
        weight = self._weights[name]
        self._sources_read[weight.stored.name] = None
        if not self._tensor.is_lossless:
            return weight.rows(start, stop, self._scratch)
        blocks = weight.blocks(start, stop, self._scratch)
        if not blocks.is_exact:
            self._warn(
                f"{weight.stored.name} has scales that do not fit F16, so {self._tensor.type.name} rounds them, as it "
                "may in later tensors; --outtype f32 is exact"
            )
        if not blocks.is_finite:
            self._warn(
                f"{weight.stored.name} holds NaN or infinity, and is copied as it is; later tensors may too, which "
                "`verify` shows"
            )
        return blocks.rows

    def _with_sources(self, error: UnwritableValueError) -> InputError:
        sources = ", ".join(self._sources_read or [source.name for source in self._tensor.repacker.sources()[:1]])
        return InputError(f"{sources} (for {self._tensor.name}) {error}.{_wider_type(error)}")


@cache
@collector_paused()
def kernels() -> ModuleType:
    """The encoders are imported late, since copying needs no numba."""
    return import_module("convert.kernels.encode")


def load_kernels(plans: Iterable[Plan], threads: int) -> None:
    kernels()
    from convert.kernels.compiling import compile_side_by_side

    compile_side_by_side({tensor.type for plan in plans for tensor in plan.tensors if is_searched(tensor)}, threads)


def needs_kernels(plan: Plan) -> bool:
    """Whether numba is sure to be loaded."""
    plain = (Type.F32, Type.I32, Type.I64)
    encoded = (tensor for tensor in plan.tensors if not tensor.is_lossless and tensor.type not in plain)
    return any(
        plan.weights[source.name].format != tensor.type.name
        for tensor in encoded
        for source in tensor.repacker.sources()[:1]
    )


def _without_kernels(rows: Array, type_: Type) -> Array | None:
    """Finite rows that have their type already, or are few. Loading numba for them would take longer."""
    if type_ == Type.F32 and rows.dtype in (BF16, F16) and rows.size <= _MOST_WIDENED:
        rows = as_f32(rows)
    return rows if rows.dtype == FLOAT_DTYPES[type_] and is_finite(rows, type_) else None


def _wider_type(error: UnwritableValueError) -> str:
    if not isinstance(error, OverflowingValueError):
        return ""
    return " Use --outtype f32." if error.type_name == "BF16" else " Use --outtype bf16."


def _indices(rows: Array) -> Array:
    if rows.min() < 0 or rows.max() >= 2**31:
        raise UnwritableValueError("holds an index that is negative or past I32. Download or save the checkpoint again")
    return rows.astype(np.int32)


def importance_of(piece: Piece) -> Array | None:
    """The imatrix's value for each column of the piece's expert or head."""
    entry, shape = piece.tensor.importance, piece.tensor.shape
    return entry.row(piece.rows.start // shape[-2], shape[-1]) if entry else None


# Checksums, and reading a source again to compare it with earlier work


@dataclass(frozen=True)
class Tally:
    """A plan's work up to some piece. The pieces' checksums are added, so the order of the work does not matter."""

    size: int = 0  # bytes of tensor data, counted through all files
    checksum: int = 0


def add_checksums(first: int, second: int) -> int:
    return (first + second) % 2**64


def checksum_of_source(plan: Plan, pieces: Iterable[Piece], threads: int) -> int:
    """Read these pieces of a plan again, and neither encode nor write them."""
    read = _reader(plan)
    total = position = 0
    remaining = iter(pieces)
    with ThreadPoolExecutor(threads, "checker") as pool, reading_ahead([plan], lambda: [position]):
        while batch := list(islice(remaining, _PIECES_PER_THREAD * threads)):
            position = batch[0].position
            total = add_checksums(total, sum(pool.map(lambda piece: read(piece).checksum, batch)))
    return total


def has_tensors_of(plan: Plan, model: ModelFiles, skipped: Collection[str], threads: int) -> bool:
    """Whether a model's files hold exactly the tensors that a plan would write."""
    planned = {tensor.name: (tensor.type, tensor.shape) for tensor in plan.tensors}
    if planned != {name: (tensor.type, tensor.shape) for name, tensor in model.tensors.items()}:
        return False
    read = _reader(plan)

    def is_same(piece: Piece) -> bool:
        stored = read_raw_rows(model.tensors[piece.tensor.name], piece.rows)
        return as_bytes(read(piece).encoded(piece)).tobytes() == stored.tobytes()

    remaining = (piece for piece in pieces_of(plan) if piece.tensor.name not in skipped)
    with ThreadPoolExecutor(threads, "checker") as pool:
        while batch := list(islice(remaining, _PIECES_PER_THREAD * threads)):
            if not all(pool.map(is_same, batch)):
                return False
    return True


def _reader(plan: Plan) -> Callable[[Piece], PieceRows]:
    """For any number of threads, each with its own scratch."""
    own = threading.local()
    return lambda piece: PieceRows(piece, plan.weights, vars(own).setdefault("scratch", Scratch()), lambda text: None)
