"""The bytes of one chunk: decode, repack, encode."""

from collections.abc import Mapping

import numpy as np

from convert.arrays import Array, Scratch
from convert.errors import InputError
from convert.kernels.encode import UnwritableValueError, encode
from convert.sources.weights import Weight
from convert.write.chunks import Chunk
from convert.write.rows import RowReader


def compute(chunk: Chunk, weights: Mapping[str, Weight], scratch: Scratch) -> Array:
    """The result is valid until the next call with this scratch."""
    tensor = chunk.tensor
    read: dict[str, None] = {}

    def load(name: str, start: int, stop: int) -> Array:
        read[weights[name].stored.name] = None
        return weights[name].rows(start, stop, scratch)

    scratch.release()
    try:
        rows = RowReader(load, scratch).rows(tensor.repacker, np.arange(chunk.rows.start, chunk.rows.stop))
        return encode(rows, tensor.type, scratch)
    except UnwritableValueError as error:
        sources = ", ".join(read or [source.name for source in tensor.repacker.sources()[:1]])
        raise InputError(f"{sources} (for {tensor.name}) {error}.") from None
