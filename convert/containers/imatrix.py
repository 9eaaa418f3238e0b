"""The imatrix (importance matrix): for each weight matrix, the mean square of the inputs to each of its columns.

llama-imatrix's files are read in both formats, GGUF and legacy, and written as GGUF. The values stay on disk. They are
checked once here, and each piece of the writer's work reads its own row.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf, prod
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.base.output import Metadata
from arch.repack import Shape
from convert.arrays import F32, Array, as_bytes
from convert.containers.gguf_file import GgufFile, GgufTensor, has_gguf_magic, has_vocabulary, read_gguf
from convert.containers.gguf_packing import pack_entries, pack_header
from convert.containers.stored import LocalFile, read_bytes
from convert.errors import InputError
from convert.fileio import valid_utf8

CALIBRATION_PREFIX = "moe2gguf.calibration."
SENSITIVITY_PREFIX = "moe2gguf.sensitivity."
GAIN_PREFIX = "moe2gguf.feedback_gain."
ROW_GAIN_PREFIX = "moe2gguf.row_gain."
_FIGURES_VERSION = 1  # of the keys under those three prefixes
SAMPLE_PREFIX = "moe2gguf.weight_sample."
SAMPLE_VERSION = 1
SAMPLE_SIZE = 16  # weights of each tensor
FEW_TOKENS = 32  # an expert that saw fewer is made up to this many with its layer's average token

_DIRECTIONS = ".directions"
_MAX_TEXT_BYTES = 2**20
_MAX_ITEMS = 2**16  # of entries, or of a tensor's experts
_VALUES_PER_READ = 2**20
_TOKENS_PER_CALL = 512  # legacy files count llama-imatrix's batches, and it merges them at this size too
_VIEW = re.compile(r"( \(\w+\))+$")  # some versions name a tensor after the view of it that the graph used


@dataclass(frozen=True)
class Entry:
    """Sums of squared inputs. They fall into equal runs, one for each count of tokens."""

    file: LocalFile | None  # None while they are yet to be measured
    offset: int
    size: int
    counts: tuple[float, ...]
    shares_columns: bool = True  # whether a column means the same to every expert; those of `down` do not
    is_pooled: bool = False  # whether its rows belong to one matrix, which takes their average
    is_legacy: bool = False  # its one count is of calls, and an expert that was never reached has a mean of 1
    _unreached: dict[int, list[int]] = field(default_factory=dict, init=False, compare=False)  # every plan asks

    def sums(self, start: int, count: int) -> Array:
        if not self.file:
            return np.ones(count, F32)
        values = np.empty(count, F32)
        self.file.read_into(as_bytes(values), self.offset + start * F32.itemsize)
        return values

    def counts_at(self, start: int, count: int) -> Array:
        """The count that belongs to each of these sums."""
        return np.array(self.counts)[np.arange(start, start + count) * len(self.counts) // self.size]

    def row(self, matrix: int, columns: int) -> Array:
        """The mean squares for one expert or head, or ones if nothing is known of it."""
        start = matrix * columns % self.size  # old files have one row for all heads or experts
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
        """Whether some experts saw so few tokens that their layer's average is mixed in. Legacy files do not say."""
        return len(self.counts) > 1 and min(self.counts) < FEW_TOKENS and any(self.counts) and not self.is_legacy

    @cached_property
    def _average_token(self) -> Array:
        total = self.sums(0, self.size).reshape(len(self.counts), -1).sum(axis=0, dtype=np.float64)
        average: Array = ((total if self.shares_columns else total.mean()) / sum(self.counts)).astype(F32)
        return average

    def unreached(self, columns: int) -> list[int]:
        """The experts that no token reached. Legacy files give them a row of ones."""
        if columns in self._unreached:
            return self._unreached[columns]
        rows, counts = self.sums(0, self.size).reshape(-1, columns), np.array(self.counts)
        least, greatest = rows.min(axis=1), rows.max(axis=1)
        is_all_ones = (least == counts) & (greatest == counts)
        self._unreached[columns] = np.flatnonzero((counts == 0) | (greatest == 0) | is_all_ones).tolist()
        return self._unreached[columns]


@dataclass(frozen=True)
class _Stacked(Entry):
    """The entries of single experts, one after the other. None stands for an expert that has none."""

    parts: tuple[Entry | None, ...] = ()

    def sums(self, start: int, count: int) -> Array:
        columns = self.size // len(self.parts)
        parts = self.parts[start // columns : (start + count - 1) // columns + 1]
        rows = [part.sums(0, columns) if part else np.zeros(columns, F32) for part in parts]
        return np.concatenate(rows)[start % columns :][:count]


@dataclass(frozen=True)
class _Merged(Entry):
    """One tensor's entries in several files, each weighted by the tokens that it saw."""

    parts: tuple[Entry, ...] = ()

    @classmethod
    def of(cls, parts: Sequence[Entry]) -> Entry:
        tokens = sum(np.array(part.counts) * (_TOKENS_PER_CALL if part.is_legacy else 1) for part in parts)
        counts = tuple(np.ravel(tokens).astype(F32).tolist())
        shares_columns = all(part.shares_columns for part in parts)
        return cls(None, 0, parts[0].size, counts, shares_columns, parts=tuple(parts))

    def sums(self, start: int, count: int) -> Array:
        total, tokens = np.zeros(count), np.zeros(count)
        for part in self.parts:
            sums, counts = part.sums(start, count), part.counts_at(start, count)
            # A legacy sum that equals its count is the filler for an expert that was never reached.
            weight = _TOKENS_PER_CALL * (sums != counts) if part.is_legacy else 1
            total += weight * sums
            tokens += weight * counts
        merged: Array = (total * (self.counts_at(start, count) / np.maximum(tokens, 1))).astype(F32)
        return merged


@dataclass(frozen=True)
class Directions:
    """The directions of a matrix's output in which errors cost most. For the embedding they lie along its rows."""

    stored: GgufTensor
    gain: float  # the share of the cost that is left once errors are steered out of them

    def read(self) -> Array:
        """[outputs, directions]"""
        values = np.empty(self.stored.shape, np.float16)
        self.stored.file.read_into(as_bytes(values), self.stored.offset)
        return values.astype(F32)


@dataclass(frozen=True)
class Imatrix:
    path: Path  # of the first, if it is merged from several
    entries: dict[str, Entry]  # by the name of the tensor
    texts: tuple[str, ...]  # their names, without any folder
    chunk_count: int
    digest: str  # of all that the entries hold
    tokens: int = 0  # 0 if the file does not say
    # The rest is only in our own files. By tensor: the KL divergence for each unit of its relative squared error.
    sensitivities: Mapping[str, float] = field(default_factory=dict)
    gains: Mapping[str, float] = field(default_factory=dict)  # the share of that error that error feedback leaves
    directions: Mapping[str, Directions] | None = None  # None if none were looked for
    weight_sample: Mapping[str, Sequence[float]] = field(default_factory=dict)  # of the model that it was measured on
    calibration: Mapping[str, Any] = field(default_factory=dict)  # the keys under CALIBRATION_PREFIX
    parts: tuple["Imatrix", ...] = ()  # if it is merged
    is_stand_in: bool = False  # to plan with, until calibrating has made or completed the file

    @property
    def name(self) -> str:
        return valid_utf8(",".join(each.path.name for each in self.parts or [self]))


@dataclass(frozen=True)
class Sums:
    """One tensor's entry as it is written: the sums of its squared inputs, and how many tokens went into them."""

    squares: Array  # [matrices, columns]
    counts: Array  # of tokens: one for each expert, or one for all matrices


Entries = Callable[[], Iterable[tuple[str, Sums | Array]]]  # an array holds a tensor's directions


def read_imatrices(paths: Iterable[Path]) -> Imatrix:
    """The matrix of all their texts together. One that is given twice counts once."""
    parts = list({each.digest: each for each in map(read_imatrix, paths)}.values())
    if len(parts) == 1:
        return parts[0]
    names = dict.fromkeys(name for part in parts for name in part.entries)
    entries = {name: _merged_entry(name, [part for part in parts if name in part.entries]) for name in names}
    return Imatrix(
        path=parts[0].path,
        entries=entries,
        texts=tuple(text for part in parts for text in part.texts),
        chunk_count=min(sum(part.chunk_count for part in parts), 2**32 - 1),
        digest=_digest(entries, LocalFile(parts[0].path)),
        tokens=sum(part.tokens for part in parts),
        sensitivities=_merged_sensitivities(parts),
        parts=tuple(parts),
    )


def _merged_entry(name: str, holders: Sequence[Imatrix]) -> Entry:
    entries = [each.entries[name] for each in holders]
    if len({entry.size for entry in entries}) > 1 or len({len(entry.counts) for entry in entries} - {1}) > 1:
        paths = " and ".join(str(each.path) for each in holders)
        raise InputError(f"--imatrix {paths} differ in the shape of {name}. Give only matrices of one model.")
    return _Merged.of(entries)


def _merged_sensitivities(parts: Sequence[Imatrix]) -> dict[str, float]:
    merged = {}
    for name in dict.fromkeys(name for part in parts for name in part.sensitivities):
        holders = [part for part in parts if name in part.sensitivities]
        tokens = [part.tokens or 1 for part in holders]
        merged[name] = float(np.float32(np.average([part.sensitivities[name] for part in holders], weights=tokens)))
    return merged


def is_imatrix(path: Path) -> bool:
    """Whether a file is meant to be one, in either format. It may be damaged all the same."""
    file = LocalFile(path)
    try:
        if has_gguf_magic(path):
            return not has_vocabulary(file) and is_gguf_imatrix(read_gguf(path))
        cursor = _Cursor(file)
        return cursor.count() > 0 and cursor.text().removesuffix(" (reshaped)").endswith(".weight")
    except InputError:
        return False


def is_gguf_imatrix(header: GgufFile) -> bool:
    """Other tools' files may lack general.type, and the gguf library gives each file an architecture."""
    return header.keys.get("general.type") == "imatrix" or any(
        tensor.name.endswith(".in_sum2") for tensor in header.tensors
    )


def read_imatrix(path: Path) -> Imatrix:
    file = LocalFile(path)
    imatrix = _read_gguf(file) if has_gguf_magic(path) else _read_legacy(file)
    _require(file, bool(imatrix.entries), "it has no entries")
    entries = {_VIEW.sub("", name): each for name, each in imatrix.entries.items()}
    return replace(imatrix, entries=entries, digest=_digest(imatrix.entries, file))


def _digest(entries: Mapping[str, Entry], file: LocalFile) -> str:
    """A hash of the entries, whose values are checked on the way."""
    digest = hashlib.sha256()
    for name, entry in entries.items():
        digest.update(repr((name, entry.size, entry.counts)).encode())
        if entry.leans_on_layer:
            digest.update(f"made up to {FEW_TOKENS}".encode())
        for start in range(0, entry.size, _VALUES_PER_READ):
            values = entry.sums(start, min(_VALUES_PER_READ, entry.size - start))
            _require(file, _are_sums(values), f"the entry for {name} holds NaN, infinity or a negative value")
            digest.update(as_bytes(values))
    return digest.hexdigest()


def stacked_experts(imatrix: Imatrix, name: str, experts: int) -> Entry | None:
    """The entry for a stack such as blk.0.ffn_up_exps.weight, from those of blk.0.ffn_up.0.weight and so on."""
    stem = name.removesuffix("_exps.weight")
    parts = tuple(imatrix.entries.get(f"{stem}.{number}.weight") for number in range(experts))
    found = [part for part in parts if part]
    if len({part.size for part in found}) != 1:
        return None
    counts = tuple(part.counts[0] if part else 0 for part in parts)
    size = experts * found[0].size
    return _Stacked(None, 0, size, counts, _shares_columns(name), is_legacy=found[0].is_legacy, parts=parts)


def _shares_columns(name: str) -> bool:
    return "ffn_down" not in name


def _require(file: LocalFile, condition: bool, problem: str) -> None:
    if not condition:
        raise InputError(
            f"{file.name} is damaged or no importance matrix: {problem}. "
            "Download it again, or make one with `calibrate`."
        )


class _Cursor:
    """Reads a legacy file, whose numbers and lengths are all int32."""

    def __init__(self, file: LocalFile) -> None:
        self._file = file
        self.position = 0

    def skip(self, size: int) -> int:
        """Return where the skipped bytes start."""
        _require(self._file, 0 <= size <= self._file.size - self.position, "it ends too early")
        self.position += size
        return self.position - size

    def number(self) -> int:
        return int.from_bytes(self._read(4), "little", signed=True)

    def count(self, limit: int = _MAX_ITEMS) -> int:
        value = self.number()
        _require(self._file, 0 <= value <= limit, f"it declares a count of {value}")
        return value

    def text(self) -> str:
        return self._read(self.count(_MAX_TEXT_BYTES)).decode(errors="replace")

    def _read(self, size: int) -> bytes:
        return read_bytes(self._file, self.skip(size), size)


def _read_legacy(file: LocalFile) -> Imatrix:
    cursor = _Cursor(file)
    entries = {}
    for _ in range(cursor.count()):
        name, calls, size = cursor.text(), cursor.number(), cursor.number()
        _require(file, size > 0, f"the entry for {name!r:.80} is empty")
        entries[name] = Entry(file, cursor.skip(size * F32.itemsize), size, (max(calls, 1),), is_legacy=True)
    if cursor.position == file.size:  # the oldest files end here
        return Imatrix(file.path, entries, (), 0, digest="")
    chunk_count = cursor.count(2**31)
    return Imatrix(file.path, entries, _text_names([cursor.text()]), chunk_count, digest="")


def _read_gguf(file: LocalFile) -> Imatrix:
    header = read_gguf(file.path)
    _require(file, is_gguf_imatrix(header) or not header.tensors, "it is a model")
    tensors = {}
    for tensor in (each for each in header.tensors if each.name.endswith((".in_sum2", ".counts"))):
        _require(file, tensor.type == Type.F32 and tensor.size > 0, f"{tensor.name} holds no F32 values")
        _require(file, tensor.offset + tensor.size <= file.size, "it ends too early")
        tensors[tensor.name] = Entry(file, tensor.offset, prod(tensor.shape), (1,))
    entries = {}
    for name in (each.removesuffix(".in_sum2") for each in tensors if each.endswith(".in_sum2")):
        _require(file, f"{name}.counts" in tensors, f"the entry for {name} has no counts")
        sums, stored = tensors[f"{name}.in_sum2"], tensors[f"{name}.counts"]
        _require(file, stored.size <= _MAX_ITEMS and sums.size % stored.size == 0, f"{name} has odd counts")
        counts = stored.sums(0, stored.size)
        _require(file, _are_sums(counts), f"{name} has odd counts")
        rounded = tuple(counts.round().tolist())
        entries[name] = Entry(file, sums.offset, sums.size, rounded, _shares_columns(name))

    keys = header.keys
    chunk_count, chunk_size = (_count(keys.get(f"imatrix.{key}")) for key in ("chunk_count", "chunk_size"))
    own = {key.removeprefix(CALIBRATION_PREFIX): keys[key] for key in keys if key.startswith(CALIBRATION_PREFIX)}
    return Imatrix(
        path=file.path,
        entries=entries,
        texts=_text_names(keys.get("imatrix.datasets")),
        chunk_count=chunk_count,
        digest="",
        tokens=chunk_count * chunk_size,
        sensitivities=_figures(file, keys, SENSITIVITY_PREFIX, "sensitivities"),
        gains=_figures(file, keys, GAIN_PREFIX, "gains"),
        directions=_directions(file, header),
        weight_sample=_by_tensor(file, keys, SAMPLE_PREFIX, SAMPLE_VERSION, SAMPLE_SIZE),
        calibration=own,
    )


def _directions(file: LocalFile, header: GgufFile) -> dict[str, Directions] | None:
    if header.keys.get(f"{ROW_GAIN_PREFIX}version") != _FIGURES_VERSION:
        return None
    gains = _figures(file, header.keys, ROW_GAIN_PREFIX, "gains")
    found = {}
    for tensor in (each for each in header.tensors if each.name.endswith(_DIRECTIONS)):
        name = tensor.name.removesuffix(_DIRECTIONS)
        is_whole = tensor.offset + tensor.size <= file.size
        is_sound = is_whole and name in gains and tensor.type == Type.F16 and len(tensor.shape) == 2
        _require(file, is_sound, f"{tensor.name} is odd")
        found[name] = Directions(tensor, gains[name])
    return found


def _figures(file: LocalFile, keys: Mapping[str, Any], prefix: str, what: str) -> dict[str, float]:
    figures = {name: value for name, (value,) in _by_tensor(file, keys, prefix, _FIGURES_VERSION, 1).items()}
    _require(file, all(0 < value < inf for value in figures.values()), f"its {what} are odd")
    return figures


def _by_tensor(
    file: LocalFile, keys: Mapping[str, Any], prefix: str, version: int, width: int
) -> dict[str, list[float]]:
    """Keys of ours that give each of some tensors `width` numbers. Those of a later version are passed over."""
    if keys.get(f"{prefix}version") != version:
        return {}
    names: Any = keys.get(f"{prefix}tensors")
    values: Any = keys.get(f"{prefix}values")
    are_lists = isinstance(names, list) and isinstance(values, list)
    are_sound = are_lists and len(values) == width * len(names) and all(type(each) is float for each in values)
    _require(file, are_sound, f"its keys {prefix}* are odd")
    return {str(name): values[width * number : width * (number + 1)] for number, name in enumerate(names)}


def _text_names(paths: object) -> tuple[str, ...]:
    # PureWindowsPath knows both kinds of slash.
    names = (PureWindowsPath(str(path)).name for path in (paths if isinstance(paths, list) else ()))
    return tuple(valid_utf8(name) for name in names if name)


def _count(value: object) -> int:
    return value if type(value) is int and 0 < value < 2**32 else 0


def _are_sums(values: Array) -> bool:
    return bool(values.min() >= 0 and np.isfinite(values.max()))


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: Shape
    size: int
    type: Type


def entries_of(imatrix: Imatrix) -> Entries:
    """Its entries in the form that `write_imatrix` takes."""
    entries = imatrix.entries.items()
    return lambda: ((name, Sums(entry.sums(0, entry.size), np.array(entry.counts))) for name, entry in entries)


def text_digest(chunks: Array) -> str:
    return hashlib.sha256(repr(chunks.shape).encode() + chunks.tobytes()).hexdigest()


def write_imatrix(path: Path, keys: Metadata, entries: Entries) -> None:
    """`entries` is called twice, so that they never have to be in memory together. The layout is llama-imatrix's."""
    tensors = [
        _Tensor(name, values.shape, values.nbytes, Type.F32 if values.dtype == F32 else Type.F16)
        for name, values in _arrays(entries)
    ]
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
    write_imatrix(path, keys | figure_keys(SENSITIVITY_PREFIX, imatrix.sensitivities), entries_of(imatrix))


def figure_keys(prefix: str, found: Mapping[str, float]) -> Metadata:
    """The keys that store one figure for each of some tensors."""
    own: Metadata = {"version": _FIGURES_VERSION, "tensors": list(found), "values": list(found.values())}
    return {prefix + key: value for key, value in own.items()} if found else {}


def _arrays(entries: Entries) -> Iterator[tuple[str, Array]]:
    for name, sums in entries():
        if not isinstance(sums, Sums):
            yield name + _DIRECTIONS, sums.astype(np.float16)
            continue
        yield f"{name}.in_sum2", sums.squares.astype(F32).reshape(len(sums.counts), -1)
        yield f"{name}.counts", sums.counts.astype(F32).reshape(-1, 1)
