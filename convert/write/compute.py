"""The bytes of a chunk: decode, repack, encode."""

from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np
import xxhash
from gguf import GGMLQuantizationType as Type

from convert.arrays import BF16, F16, F32, Array, Scratch, as_bytes
from convert.collector import collector_paused
from convert.containers.gguf_decoding import is_finite
from convert.errors import InputError, OverflowingValueError, UnwritableValueError
from convert.plan.plan import Plan
from convert.rows import RowReader
from convert.sources.weights import Weight
from convert.write.chunks import Chunk

_DTYPES = {Type.BF16: BF16, Type.F16: F16, Type.F32: F32}
_MOST_WIDENED = 2**18


class ChunkRows:
    """The rows of a chunk, decoded and repacked. They last until the scratch is used for another chunk."""

    def __init__(
        self, chunk: Chunk, weights: Mapping[str, Weight], scratch: Scratch, warn: Callable[[str], None]
    ) -> None:
        self._tensor, self._weights, self._scratch, self._warn = chunk.tensor, weights, scratch, warn
        self._sources_read: dict[str, None] = {}
        scratch.release()
        try:
            self._rows = RowReader(self._load, scratch).run(chunk.tensor.repacker, chunk.rows)
        except UnwritableValueError as error:
            raise self._with_sources(error) from None
        # It does not depend on the type, so all of a release's files have the same.
        place = xxhash.xxh3_64_intdigest(f"{chunk.tensor.name} {chunk.rows.start} {self._rows.dtype.char}".encode())
        self.checksum = xxhash.xxh3_64(as_bytes(self._rows), seed=place).intdigest()

    def encoded(self, chunk: Chunk) -> Array:
        """In the type of `chunk`, which may be that of another plan for the same rows."""
        type_ = chunk.tensor.type
        if chunk.tensor.is_lossless:
            return self._rows
        if type_ in _DTYPES and (plain := _without_kernels(self._rows, type_)) is not None:
            return plain
        try:
            if type_ == Type.I32:
                return _indices(self._rows)
            encoded: Array = kernels().encode(self._rows, type_, self._scratch, _importance(chunk))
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


def needs_kernels(plan: Plan) -> bool:
    """Whether numba is sure to be loaded."""
    encoded = (tensor for tensor in plan.tensors if not tensor.is_lossless and tensor.type not in (Type.F32, Type.I32))
    return any(
        plan.weights[source.name].format != tensor.type.name
        for tensor in encoded
        for source in tensor.repacker.sources()[:1]
    )


def _without_kernels(rows: Array, type_: Type) -> Array | None:
    """Finite rows that have their type already, or are few. Loading numba for them would take longer."""
    if type_ == Type.F32 and rows.dtype == BF16 and rows.size <= _MOST_WIDENED:
        rows = (rows.astype(np.uint32) << 16).view(F32)
    elif type_ == Type.F32 and rows.dtype == F16 and rows.size <= _MOST_WIDENED:
        rows = rows.view(np.float16).astype(F32)
    return rows if rows.dtype == _DTYPES[type_] and is_finite(rows, type_) else None


def _wider_type(error: UnwritableValueError) -> str:
    if not isinstance(error, OverflowingValueError):
        return ""
    return " Use --outtype f32." if error.type_name == "BF16" else " Use --outtype bf16."


def _indices(rows: Array) -> Array:
    if rows.min() < 0 or rows.max() >= 2**31:
        raise UnwritableValueError("holds an index that is negative or past I32. Download or save the checkpoint again")
    return rows.astype(np.int32)


def _importance(chunk: Chunk) -> Array | None:
    entry, shape = chunk.tensor.importance, chunk.tensor.shape
    return entry.row(chunk.rows.start // shape[-2], shape[-1]) if entry else None
