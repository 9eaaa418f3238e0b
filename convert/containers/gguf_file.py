"""The header of a GGUF file, the names of a split's files, and what to say of a file that cannot be read.

`gguf.GGUFReader` needs many seconds for a large vocabulary, and trusts its input.
"""

import re
import shlex
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValue
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

from arch.repack import Shape
from convert.containers.gguf_packing import LENGTH, NUMBER_FORMATS, STRAY_BYTES, StoredValue, aligned
from convert.containers.stored import LocalFile, WeightFile, read_bytes, read_start
from convert.errors import InputError
from convert.tensor_types import TYPES_BY_NUMBER, block_size, row_size

MAGIC = b"GGUF"

SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
MAX_HEADER_BYTES = 400_000_000
MAX_ITEMS = 2**23  # in all arrays together; the largest vocabularies need a fifth of that
MAX_ENTRIES = 2**18  # keys, tensors and inner arrays together
MAX_NESTING = 32
_MAX_ALIGNMENT = 2**24
_VERSIONS = (2, 3)
_SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_KINDS = {int(kind): kind for kind in Kind}
_READ_AHEAD = 2**20
# GGML, GGMF, GGJT and GGLA, whose magic numbers are little-endian.
_FORERUNNERS = (b"lmgg", b"fmgg", b"tjgg", b"algg")
_ARCHIVES = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"7z\xbc\xaf": "7-Zip"}
# As in NAME.gguf.part1of2, NAME.gguf-split-a, NAME.gguf.001, and split(1)'s xaa.
_PART_NAME = re.compile(r"(?P<stem>.*?)(?P<counter>\d+|[a-z]{1,2})(?P<end>([-_]?of[-_]?(?P<total>\d+))?(\.gguf)?)")
_PLAINLY_A_PART = re.compile(r".*\.gguf([-._](part|split)[-._]?(\d.*|[a-z]|a[a-z])|\.\d{3})")

# Types that ggml has dropped, by their numbers.
_REPACKED = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8"}
_BITNET_TYPE = 36
_IK_TYPES = (range(97, 100), range(133, 400))


@dataclass(frozen=True)
class GgufTensor:
    name: str
    type: Type
    shape: Shape  # in numpy order
    file: LocalFile
    offset: int

    @property
    def row_size(self) -> int:
        return row_size(self.type, self.shape[-1])

    @property
    def size(self) -> int:
        return prod(self.shape[:-1]) * self.row_size

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.row_size / self.shape[-1]


@dataclass(frozen=True)
class GgufFile:
    file: LocalFile
    typed_keys: dict[str, GGUFValue]
    tensors: tuple[GgufTensor, ...]
    alignment: int
    data_start: int

    @cached_property
    def keys(self) -> dict[str, Any]:
        return {key: typed.value for key, typed in self.typed_keys.items()}

    @property
    def end(self) -> int:
        """Of the last tensor."""
        return max((tensor.offset + tensor.size for tensor in self.tensors), default=self.data_start)

    @property
    def trailing_size(self) -> int:
        """Bytes after the last tensor and its padding, which no reader looks at."""
        return max(0, self.file.size - aligned(self.end, self.alignment))

    @property
    def claims_to_be_split(self) -> bool:
        """llama-gguf-split merges to a count of 0."""
        return self.keys.get("split.count", 0) not in (0, 1)

    @property
    def has_stale_split_keys(self) -> bool:
        """Whether a tool has merged a split into this file, and copied the keys that say it is one of several."""
        total = self.keys.get("split.tensors.count")
        has_all = "general.architecture" in self.keys and isinstance(total, int) and len(self.tensors) >= total
        return self.claims_to_be_split and has_all


def read_gguf(path: Path) -> GgufFile:
    file = LocalFile(path)
    start = read_start(file)
    try:
        if not start.startswith(MAGIC):
            raise _not_gguf(path, start)
        header = _read_header(file, start)
    except InputError:
        refuse_byte_part(path)
        raise
    if header.tensors and header.end > file.size:
        refuse_byte_part(path)
    return header


def has_gguf_magic(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def has_vocabulary(file: WeightFile) -> bool:
    """Whether a GGUF file lists tokens. It stops short of them, since they are most of the header."""
    cursor = _Cursor(file)
    *_, key_count = (cursor.number(f"<{code}") for code in "IIQQ")
    for _ in range(key_count):
        if cursor.text() == "tokenizer.ggml.tokens":
            return True
        cursor.stored_value()
    return False


def matrix_types(file: WeightFile) -> dict[str, Type]:
    """Of a file that need not be local."""
    if not (start := read_start(file)).startswith(MAGIC):
        raise InputError(f"{file.name} is not a GGUF file. Check the name, or download it again.")
    entries = _keys_and_entries(_Cursor(file), file, start)[1]
    return {name: type_ for name, type_, shape, _ in entries if len(shape) > 1}


def _keys_and_entries(
    cursor: "_Cursor", file: WeightFile, start: bytes
) -> tuple[dict[str, GGUFValue], list[tuple[str, Type, Shape, int]]]:
    _, version, tensor_count, key_count = (cursor.number(f"<{code}") for code in "IIQQ")
    if int.from_bytes(start[4:8], "big") in _VERSIONS:
        raise InputError(
            f"{file.name} is big-endian. Swap it with `gguf-convert-endian FILE little` of the gguf package."
        )
    if version == 1:
        raise InputError(
            f"{file.name} is GGUF version 1, which llama.cpp no longer reads either. Get a later upload of the model, "
            "or convert its checkpoint with hf2gguf."
        )
    cursor.require(version in _VERSIONS, "its version is not 2 or 3 in little-endian order")
    keys: dict[str, GGUFValue] = {}
    for _ in range(key_count):
        key = cursor.text()
        cursor.require(key not in keys, f"the key {key:.100} is there twice")
        keys[key] = cursor.stored_value()
    return keys, [cursor.tensor_entry() for _ in range(tensor_count)]


def _read_header(file: LocalFile, start: bytes) -> GgufFile:
    cursor = _Cursor(file)
    keys, entries = _keys_and_entries(cursor, file, start)
    alignment = alignment_of(keys)
    is_valid = type(alignment) is int and alignment.bit_count() == 1 and 0 < alignment <= _MAX_ALIGNMENT
    cursor.require(is_valid, "its alignment is invalid")
    data_start = aligned(cursor.position, alignment)
    tensors = tuple(GgufTensor(name, type_, shape, file, data_start + at) for name, type_, shape, at in entries)
    return GgufFile(file, keys, tensors, alignment, data_start)


def alignment_of(keys: Mapping[str, GGUFValue]) -> int:
    alignment: int = keys["general.alignment"].value if "general.alignment" in keys else GGUF_DEFAULT_ALIGNMENT
    return alignment


class _Cursor:
    def __init__(self, file: WeightFile) -> None:
        self.position = 0
        self._file = file
        self._data = bytearray()
        self._item_count = 0
        self._entry_count = 0

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise InputError(f"{self._file.name} is damaged: {problem}. Convert or download it again.")

    def number(self, format_: str) -> Any:
        return struct.unpack(format_, self._take(struct.calcsize(format_)))[0]

    def text(self) -> str:
        return self._texts(1)[0]

    def stored_value(self) -> StoredValue:
        start = self.position
        typed = self._value(self._kind(), depth=0)
        stored = StoredValue(typed.value, typed.type, typed.sub_type)
        stored.packed = bytes(memoryview(self._data)[start : self.position])
        return stored

    def tensor_entry(self) -> tuple[str, Type, Shape, int]:
        self._count_entry()
        name, axes = self.text(), self.number("<I")
        self.require(axes <= 4, f"{name:.100} has {axes} axes")
        shape = tuple(reversed([self.number("<Q") for _ in range(axes)])) or (1,)  # as ggml takes a scalar
        number, offset = self.number("<I"), self.number("<Q")
        if number not in TYPES_BY_NUMBER:
            raise _unknown_type(self._file.name, name, number)
        type_ = TYPES_BY_NUMBER[number]
        self.require(shape[-1] % block_size(type_) == 0, f"the rows of {name:.100} are no whole blocks")
        return name, type_, shape, offset

    def _value(self, kind: Kind, depth: int) -> GGUFValue:
        self._count_entry()
        if kind != Kind.ARRAY:
            return GGUFValue(self.text() if kind == Kind.STRING else self.number(NUMBER_FORMATS[kind]), kind)
        self.require(depth < MAX_NESTING, f"its arrays are nested more than {MAX_NESTING} deep")
        item_kind, count = self._kind(), self.number("<Q")
        self._item_count += count
        self.require(self._item_count <= MAX_ITEMS, f"it declares arrays of {self._item_count:,} items")
        items: list[Any]
        if item_kind == Kind.ARRAY:
            items = [self._value(item_kind, depth + 1) for _ in range(count)]
        elif item_kind == Kind.STRING:
            items = self._texts(count)
        else:
            dtype = np.dtype(NUMBER_FORMATS[item_kind])
            items = np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()
        return GGUFValue(items, kind, item_kind)

    def _texts(self, count: int) -> list[str]:
        """A vocabulary has half a million, so this loop makes few calls."""
        texts, data, end = [], self._data, self.position
        length_at, last_length = LENGTH.unpack_from, -1  # the last place where a whole length has been read
        for _ in range(count):
            if end > last_length:
                self._read_up_to(end + 8)
                last_length = len(data) - 8
            start = end + 8
            end = start + length_at(data, end)[0]
            if end > last_length:
                self._read_up_to(end)
            texts.append(data[start:end].decode("utf-8", STRAY_BYTES))
        self.position = end
        return texts

    def _kind(self) -> Kind:
        number = self.number("<I")
        self.require(number in _KINDS, f"a key has the unknown type {number}")
        return _KINDS[number]

    def _count_entry(self) -> None:
        self._entry_count += 1
        self.require(self._entry_count <= MAX_ENTRIES, "it declares too many keys, tensors or arrays")

    def _take(self, size: int) -> bytearray:
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            self._read_up_to(self.position)
        return self._data[start : self.position]

    def _read_up_to(self, end: int) -> None:
        self.require(end <= self._file.size, "it is truncated within its header")
        self.require(end <= MAX_HEADER_BYTES, f"its header is past {MAX_HEADER_BYTES:,} bytes")
        if end > len(self._data):
            ahead = min(self._file.size, end + _READ_AHEAD)
            self._data += read_bytes(self._file, len(self._data), ahead - len(self._data))


def unsplit_name(path: Path) -> str:
    """The file's name without its place in a split, and without `.gguf`."""
    match = _SPLIT_NAME.fullmatch(path.name)
    return match[1] if match else re.sub(r"(?i)\.gguf$", "", path.name)


def split_paths(path: Path) -> list[Path]:
    """All files of the model that this one belongs to. They need not exist. A whole file may have kept such a name."""
    paths = paths_by_name(path)
    if len(paths) > 1 and [each for each in paths if each.exists()] == [path]:
        with suppress(InputError):  # whoever reads the file reports that
            file = read_gguf(path)
            if file.has_stale_split_keys or not file.claims_to_be_split:
                return [path]
    return paths


def paths_by_name(path: Path) -> list[Path]:
    match = _SPLIT_NAME.fullmatch(path.name)
    if not match or not int(match[3]):
        return [path]
    stem, _, total = match.groups()
    return [path.with_name(f"{stem}-{number:05}-of-{total}.gguf") for number in range(1, int(total) + 1)]


def _not_gguf(path: Path, start: bytes) -> InputError:
    """`start` is the file's first bytes."""
    if start.startswith(_FORERUNNERS):
        return InputError(
            f"{path} is in GGML or GGJT, the formats before GGUF. Convert its checkpoint with hf2gguf, or the file "
            "with llama.cpp's convert_llama_ggml_to_gguf.py."
        )
    if archive := next((name for magic, name in _ARCHIVES.items() if start.startswith(magic)), None):
        return InputError(f"{path} is not a GGUF file, but packed with {archive}. Unpack it first.")
    if not start or start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return InputError(
            f"{path} is not a GGUF file, but {'a web page' if start else 'empty'}. Download the file itself again."
        )
    if start[8:10] == b'{"' or path.suffix in (".safetensors", ".bin", ".pt", ".pth", ".json"):
        return InputError(f"{path} is not a GGUF file. If it is part of a checkpoint, give that checkpoint's folder.")
    return InputError(f"{path} is not a GGUF file. Check the path.")


def _unknown_type(file_name: str, tensor: str, number: int) -> InputError:
    found, other = f"{file_name}: {tensor:.100} has type {number}", "or convert the checkpoint with hf2gguf"
    if name := _REPACKED.get(number):
        return InputError(
            f"{found}, {name}, which llama.cpp has removed. Get the model in {name[:-4]}, which llama.cpp now repacks "
            f"as it loads, {other}."
        )
    if number == _BITNET_TYPE:
        return InputError(
            f"{found}, which is bitnet.cpp's I2_S, or the IQ4_NL_4_4 that llama.cpp has removed. Use the tools of the "
            "program that wrote it, or get the model in another type."
        )
    if any(number in numbers for numbers in _IK_TYPES):
        return InputError(
            f"{found}, which is among those of the fork ik_llama.cpp, and llama.cpp cannot run it. Use that fork's "
            f"tools, get the model in one of llama.cpp's types, {other}."
        )
    return InputError(
        f"{found}, which is unknown: it is of a newer llama.cpp or of a fork, or else the file is damaged. Use the "
        f"tools of the program that wrote it, get the model in another type, {other}."
    )


def refuse_byte_part(path: Path) -> None:
    """For a file that is no whole GGUF file. Uploaders cut large files into runs of bytes, with one header in all."""
    if not (match := _PART_NAME.fullmatch(path.name)):
        return
    parts = _named_alike(path, match)
    has_header = [has_gguf_magic(part) for part in parts]
    is_cut = len(parts) > 1 and has_header[0] and not any(has_header[1:]) and _are_cut_evenly(parts)
    if not is_cut and not _PLAINLY_A_PART.fullmatch(path.name):
        return
    problem = f"{path} is one part of a GGUF file that was cut into bytes"
    if not is_cut or len(parts) < int(match["total"] or 0):
        raise InputError(f"{problem}, and other parts are missing. Download them all, and join them in order with cat.")
    stem = re.sub(r"(\.gguf.*|([-._]?(part|split))?[-._]*)$", "", match["stem"])
    whole = path.with_name(f"{stem}.gguf")
    whole = path.with_name(f"{stem}-joined.gguf") if whole.exists() else whole
    command = f"cat {shlex.join(map(str, parts))} > {shlex.quote(str(whole))}"
    raise InputError(f"{problem}. Join the parts, and give the result: {command}")


def _named_alike(path: Path, match: re.Match[str]) -> list[Path]:
    """The files whose names differ from this one's only in the counter, in its order."""
    counter = r"\d+" if match["counter"].isdecimal() else f"[a-z]{{{len(match['counter'])}}}"
    pattern = re.compile(re.escape(match["stem"]) + counter + re.escape(match["end"]))
    parts = (each for each in path.parent.iterdir() if pattern.fullmatch(each.name) and each.is_file())
    return sorted(parts, key=lambda part: (len(part.name), part.name))


def _are_cut_evenly(parts: list[Path]) -> bool:
    """A split or a model of a like name, beside a failed download, is not to be taken for parts."""
    if _PLAINLY_A_PART.fullmatch(parts[0].name):
        return True
    *sizes, last = (part.stat().st_size for part in parts)
    return len(set(sizes)) == 1 and last > 0
