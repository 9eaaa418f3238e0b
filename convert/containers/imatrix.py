"""llama-imatrix's files, GGUF and legacy: for each matrix, how large the inputs to each of its columns were.

The values stay on disk. They are checked once here, and each chunk reads its own row.
"""

import hashlib
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import inf, prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from convert.arrays import F32, Array, as_bytes
from convert.containers.gguf_file import read_gguf
from convert.containers.stored import LocalFile, read_bytes
from convert.errors import InputError

_MAX_TEXT_BYTES = 2**20
_MAX_ITEMS = 2**16  # of entries, or of a tensor's experts
_VALUES_PER_READ = 2**20
SENSITIVITY_PREFIX, SENSITIVITY_VERSION = "moe2gguf.sensitivity.", 1
FEW_TOKENS = 32  # an expert that saw fewer is made up to this many with its layer's average token


@dataclass(frozen=True)
class Entry:
    """Sums of squared inputs. They fall into equal runs, one for each count of tokens."""

    file: LocalFile | None  # None while they are yet to be measured
    offset: int
    size: int
    counts: tuple[float, ...]
    shares_columns: bool = True  # whether a column means the same to every expert; those of `down` do not
    is_pooled: bool = False  # whether its rows belong to one matrix, which takes their average

    def sums(self, start: int, count: int) -> Array:
        if not self.file:
            return np.ones(count, F32)
        values = np.empty(count, F32)
        self.file.read_into(as_bytes(values), self.offset + start * F32.itemsize)
        return values

    def row(self, matrix: int, columns: int) -> Array:
        """The mean squares for one expert or head, or ones if nothing is known of it."""
        start = matrix * columns % self.size  # old files have one row for all heads
        count = self.counts[start * len(self.counts) // self.size]
        if self.is_pooled:
            sums = self.sums(0, self.size).reshape(-1, columns).mean(axis=0)
        else:
            sums = self.sums(start, columns)
        if count < FEW_TOKENS and self.leans_on_layer:
            sums, count = sums + np.float32(FEW_TOKENS - count) * self._average_token, FEW_TOKENS
        sums /= count or 1
        return sums if count and np.count_nonzero(sums) else np.ones(columns, F32)

    @property
    def leans_on_layer(self) -> bool:
        """Whether it has experts that saw few tokens. Legacy files do not say how many each saw."""
        return len(self.counts) > 1 and min(self.counts) < FEW_TOKENS and any(self.counts)

    @cached_property
    def _average_token(self) -> Array:
        total = self.sums(0, self.size).reshape(len(self.counts), -1).sum(axis=0, dtype=np.float64)
        average: Array = ((total if self.shares_columns else total.mean()) / sum(self.counts)).astype(F32)
        return average

    def unreached(self, columns: int) -> list[int]:
        """The experts that no token reached. Legacy files give them a row of ones."""
        rows, counts = self.sums(0, self.size).reshape(-1, columns), np.array(self.counts)
        least, greatest = rows.min(axis=1), rows.max(axis=1)
        is_all_ones = (least == counts) & (greatest == counts)
        return np.flatnonzero((counts == 0) | (greatest == 0) | is_all_ones).tolist()


@dataclass(frozen=True)
class Imatrix:
    path: Path
    entries: dict[str, Entry]  # by the name of the tensor
    dataset: str
    chunk_count: int
    digest: str  # of all that the entries hold
    # By the name of the tensor: the KL divergence for each unit of its relative squared error. Only we record them.
    sensitivities: Mapping[str, float] = field(default_factory=dict)


def read_imatrix(path: Path) -> Imatrix:
    file = LocalFile(path)
    cursor = _Cursor(file)
    is_gguf = file.size >= 4 and read_bytes(file, 0, 4) == b"GGUF"
    entries, dataset, chunk_count = (_read_gguf if is_gguf else _read_legacy)(cursor)
    cursor.require(bool(entries), "it has no entries")
    digest = hashlib.sha256()
    for name, entry in entries.items():
        digest.update(repr((name, entry.size, entry.counts)).encode())
        if entry.leans_on_layer:
            digest.update(f"made up to {FEW_TOKENS}".encode())
        for start in range(0, entry.size, _VALUES_PER_READ):
            values = entry.sums(start, min(_VALUES_PER_READ, entry.size - start))
            cursor.require(_are_sums(values), f"the entry for {name} holds NaN, infinity or a negative value")
            digest.update(as_bytes(values))
    # Some versions name a tensor after the view of it that the graph used.
    by_tensor = {name.removesuffix(" (reshaped)"): entry for name, entry in entries.items()}
    return Imatrix(path, by_tensor, dataset, chunk_count, digest.hexdigest(), _sensitivities(cursor) if is_gguf else {})


class _Cursor:
    def __init__(self, file: LocalFile) -> None:
        self.file = file
        self.position = 0

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise InputError(
                f"--imatrix {self.file.name} is damaged or no importance matrix: {problem}. "
                "Download it again, or make one with `calibrate`."
            )

    def skip(self, size: int) -> int:
        """Return where the skipped bytes start."""
        self.require(0 <= size <= self.file.size - self.position, "it ends too early")
        self.position += size
        return self.position - size

    def number(self, code: str) -> Any:
        size = struct.calcsize(f"<{code}")
        return struct.unpack(f"<{code}", read_bytes(self.file, self.skip(size), size))[0]

    def count(self, code: str, limit: int = _MAX_ITEMS) -> int:
        value: int = self.number(code)
        self.require(0 <= value <= limit, f"it declares a count of {value}")
        return value

    def text(self, length_code: str) -> str:
        size = self.count(length_code, _MAX_TEXT_BYTES)
        return read_bytes(self.file, self.skip(size), size).decode(errors="replace")


def _read_legacy(cursor: _Cursor) -> tuple[dict[str, Entry], str, int]:
    entries = {}
    for _ in range(cursor.count("i")):
        name, calls, size = cursor.text("i"), cursor.number("i"), cursor.number("i")
        cursor.require(size > 0, f"the entry for {name!r:.80} is empty")
        entries[name] = Entry(cursor.file, cursor.skip(size * F32.itemsize), size, (max(calls, 1),))
    if cursor.position == cursor.file.size:  # the oldest files end here
        return entries, "", 0
    chunk_count = cursor.count("i", 2**31)
    return entries, cursor.text("i"), chunk_count


def _read_gguf(cursor: _Cursor) -> tuple[dict[str, Entry], str, int]:
    try:
        header = read_gguf(cursor.file.path)
    except InputError as error:
        raise InputError(f"--imatrix {error}") from None
    keys, tensors = header.keys, {}
    cursor.require(keys.get("general.architecture", "") in ("", "imatrix"), "it is a model")
    for tensor in header.tensors:
        cursor.require(
            tensor.type == GGMLQuantizationType.F32 and tensor.size > 0, f"{tensor.name} holds no F32 values"
        )
        cursor.require(tensor.offset + tensor.size <= cursor.file.size, "it ends too early")
        tensors[tensor.name] = Entry(cursor.file, tensor.offset, prod(tensor.shape), (1,))
    entries = {}
    for name in (each.removesuffix(".in_sum2") for each in tensors if each.endswith(".in_sum2")):
        cursor.require(f"{name}.counts" in tensors, f"the entry for {name} has no counts")
        sums, stored = tensors[f"{name}.in_sum2"], tensors[f"{name}.counts"]
        cursor.require(stored.size <= _MAX_ITEMS and sums.size % stored.size == 0, f"{name} has odd counts")
        counts = stored.sums(0, stored.size)
        cursor.require(_are_sums(counts), f"{name} has odd counts")
        rounded = tuple(counts.round().tolist())
        entries[name] = Entry(cursor.file, sums.offset, sums.size, rounded, shares_columns="ffn_down" not in name)
    datasets, chunk_count = keys.get("imatrix.datasets"), keys.get("imatrix.chunk_count")
    dataset = str(datasets[0]).encode(errors="replace").decode() if isinstance(datasets, list) and datasets else ""
    return entries, dataset, chunk_count if type(chunk_count) is int and 0 < chunk_count < 2**32 else 0


def _sensitivities(cursor: _Cursor) -> dict[str, float]:
    """Those of a later version are passed over."""
    keys = read_gguf(cursor.file.path).keys
    version, names, values = (keys.get(SENSITIVITY_PREFIX + key) for key in ("version", "tensors", "values"))
    if version != SENSITIVITY_VERSION:
        return {}
    if not isinstance(names, list) or not isinstance(values, list) or len(names) != len(values):
        names, values = [""], [None]
    cursor.require(all(type(each) is float and 0 < each < inf for each in values), "its sensitivities are odd")
    return dict(zip(map(str, names), values, strict=True))


def _are_sums(values: Array) -> bool:
    return bool(values.min() >= 0 and np.isfinite(values.max()))
