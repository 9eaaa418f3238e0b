"""The bytes of a chunk: decode, repack, encode."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import Array, Scratch
from convert.errors import InputError, UnwritableValueError
from convert.kernels.encode import encode
from convert.sources.weights import Weight
from convert.write.chunks import Chunk
from convert.write.rows import RowReader


def compute(
    chunks: Sequence[Chunk], weights: Mapping[str, Weight], scratch: Scratch, warn: Callable[[str], None]
) -> Iterator[Array]:
    """Encode the same rows once for each chunk, reading them once. Results last until the scratch is used again."""
    tensor, span = chunks[0].tensor, chunks[0].rows
    read: dict[str, None] = {}

    def load(name: str, start: int, stop: int) -> Array:
        weight = weights[name]
        read[weight.stored.name] = None
        if not tensor.is_lossless:
            return weight.rows(start, stop, scratch)
        blocks = weight.blocks(start, stop, scratch)
        if not blocks.is_exact:
            warn(
                f"{weight.stored.name} has scales that do not fit F16, so {tensor.type.name} rounds them, as it may in "
                "later tensors; --outtype f32 is exact"
            )
        return blocks.rows

    scratch.release()
    try:
        rows = RowReader(load, scratch).rows(tensor.repacker, np.arange(span.start, span.stop))
        for chunk in chunks:
            if tensor.type == Type.I32:
                yield _indices(rows)
            else:
                yield rows if tensor.is_lossless else encode(rows, chunk.tensor.type, scratch, _importance(chunk))
    except UnwritableValueError as error:
        sources = ", ".join(read or [source.name for source in tensor.repacker.sources()[:1]])
        raise InputError(f"{sources} (for {tensor.name}) {error}.") from None


def _indices(rows: Array) -> Array:
    if rows.min() < 0 or rows.max() >= 2**31:
        raise UnwritableValueError("holds an index that is negative or past I32. Download or save the checkpoint again")
    return rows.astype(np.int32)


def _importance(chunk: Chunk) -> Array | None:
    entry, shape = chunk.tensor.importance, chunk.tensor.shape
    return entry.row(chunk.rows.start // shape[-2], shape[-1]) if entry else None
