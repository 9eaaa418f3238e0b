"""An importance matrix as a GGUF file, laid out as llama-imatrix lays out its own."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.output import Metadata
from arch.repack import Shape
from convert.arrays import F32, Array, as_bytes
from convert.containers.gguf_packing import pack_entries, pack_header
from convert.containers.imatrix import SENSITIVITY_PREFIX, SENSITIVITY_VERSION, Imatrix


@dataclass(frozen=True)
class Sums:
    """What one tensor's inputs were."""

    squares: Array  # [matrices, columns]
    counts: Array  # of tokens: one for each expert, or one for all matrices


Entries = Callable[[], Iterable[tuple[str, Sums]]]


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: Shape
    size: int
    type: Type = Type.F32


def entries_of(imatrix: Imatrix) -> Entries:
    """To write it again."""
    entries = imatrix.entries.items()
    return lambda: ((name, Sums(entry.sums(0, entry.size), np.array(entry.counts))) for name, entry in entries)


def text_digest(chunks: Array) -> str:
    return hashlib.sha256(repr(chunks.shape).encode() + chunks.tobytes()).hexdigest()


def write_imatrix(path: Path, keys: Metadata, entries: Entries) -> None:
    """`entries` is called twice, so that they never have to be in memory together."""
    tensors = [_Tensor(name, values.shape, values.nbytes) for name, values in _arrays(entries)]
    header, offsets = pack_header(pack_entries(keys), tensors)
    with path.open("wb") as file:
        file.write(header)
        for (_, values), end in zip(_arrays(entries), offsets[1:], strict=True):
            file.write(as_bytes(values))
            file.write(bytes(end - file.tell()))


def write_merged(path: Path, imatrix: Imatrix) -> None:
    keys: Metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": list(imatrix.texts) or [""],
        "imatrix.chunk_count": imatrix.chunk_count,
        "imatrix.chunk_size": imatrix.tokens // max(1, imatrix.chunk_count),
    }
    write_imatrix(path, keys | sensitivity_keys(imatrix.sensitivities), entries_of(imatrix))


def sensitivity_keys(found: Mapping[str, float]) -> Metadata:
    own: Metadata = {"version": SENSITIVITY_VERSION, "tensors": list(found), "values": list(found.values())}
    return {SENSITIVITY_PREFIX + key: value for key, value in own.items() if found}


def _arrays(entries: Entries) -> Iterator[tuple[str, Array]]:
    for name, sums in entries():
        yield f"{name}.in_sum2", sums.squares.astype(F32).reshape(len(sums.counts), -1)
        yield f"{name}.counts", sums.counts.astype(F32).reshape(-1, 1)
