"""Plans for folders of safetensors files, which the same writer carries out."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from arch.repack import Shape, Source
from convert.arrays import Array, Scratch
from convert.containers.stored import DTYPES, StoredTensor, WeightFile
from convert.plan.plan import Plan, PlannedFile, PlannedTensor
from convert.sources.weights import Blocks, Weight

_LONGEST_ROW = 2**16  # small tensors are copied as one row, large ones in their own rows


@dataclass(frozen=True)
class Entry:
    """A tensor of a safetensors file, as pieces that follow each other."""

    name: str
    dtype: str
    shape: Shape
    pieces: Sequence[PlannedTensor]

    @property
    def size(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True, slots=True)
class _Bytes(Weight):
    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        return self.stored.rows(start, stop, scratch)

    def blocks(self, start: int, stop: int, scratch: Scratch) -> Blocks:
        return Blocks(self.rows(start, stop, scratch))


def copy_entry(name: str, shape: Shape, pieces: Sequence[StoredTensor], weights: dict[str, Weight]) -> Entry:
    """An entry with the very bytes of `pieces`, which are added to `weights`."""
    planned = []
    for piece in (piece for piece in pieces if piece.size):
        width = piece.size if piece.size <= _LONGEST_ROW else piece.columns * DTYPES[piece.dtype].itemsize
        source = Source(str(len(weights)), (piece.size // width, width))
        weights[source.name] = _Bytes(replace(piece, dtype="U8", shape=source.shape))
        planned.append(PlannedTensor(name, Type.I8, source, is_lossless=True))
    return Entry(name, pieces[0].dtype, shape, planned)


def safetensors_file(path: Path, entries: Iterable[Entry]) -> PlannedFile:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    pieces, offsets = [], [0]
    # Wider types first keeps every tensor aligned.
    for entry in sorted(entries, key=lambda entry: -DTYPES[entry.dtype].itemsize):
        span = [offsets[-1], offsets[-1] + entry.size]
        header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": span}
        for piece in entry.pieces:
            pieces.append(piece)
            offsets.append(offsets[-1] + piece.size)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = 8 + len(text)
    placed = tuple(start + offset for offset in offsets[:-1])
    return PlannedFile(path, len(text).to_bytes(8, "little") + text, tuple(pieces), placed, start + offsets[-1])


def small_file(path: Path, contents: bytes) -> PlannedFile:
    return PlannedFile(path, contents, (), (), len(contents))


def json_file(path: Path, document: object) -> PlannedFile:
    return small_file(path, f"{json.dumps(document, indent=2)}\n".encode())


def folder_plan(
    folder: Path,
    files: Sequence[PlannedFile],
    weights: Mapping[str, Weight],
    sources: Sequence[WeightFile],
    settings: str = "",
) -> Plan:
    """`settings` is whatever decides the tensors besides the sources and the headers."""
    stamp = json.dumps([settings, *(file.stamp for file in sources)])
    return Plan(folder, tuple(files), weights, tuple(sources), stamp)
