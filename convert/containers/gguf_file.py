"""The header of a GGUF file. `gguf.GGUFReader` needs many seconds for a large vocabulary, and trusts its input."""

import re
import struct
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValue
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

from arch.repack import Shape
from convert.containers.jsonfile import refuse_lfs_pointer
from convert.containers.stored import LocalFile, read_bytes
from convert.errors import InputError
from convert.tensor_types import row_size

MAX_HEADER_BYTES = 400_000_000
_SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_CODES = dict(zip(Kind, "BbHhIif?xxQqd", strict=True))
_READ_AHEAD = 2**20
_LENGTH = struct.Struct("<Q")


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


@dataclass(frozen=True)
class GgufFile:
    file: LocalFile
    keys: dict[str, Any]  # arrays are lists
    types: dict[str, GGUFValue]  # for writing a key again
    tensors: tuple[GgufTensor, ...]
    alignment: int
    data_start: int


def split_paths(path: Path) -> list[Path]:
    """All files of the model that this one belongs to, by its name. They need not exist."""
    match = _SPLIT_NAME.fullmatch(path.name)
    numbers = range(1, int(match[3]) + 1) if match else ()
    return [path.with_name(f"{match[1]}-{number:05}-of-{match[3]}.gguf") for number in numbers if match] or [path]


def read_gguf(path: Path) -> GgufFile:
    file = LocalFile(path)
    start = read_bytes(file, 0, min(file.size, 64))
    refuse_lfs_pointer(file.name, start)
    if not start.startswith(b"GGUF"):
        raise InputError(f"{path} is not a GGUF file. Check the path.")
    cursor = _Cursor(file)
    _, version, tensor_count, key_count = (cursor.number(code) for code in "IIQQ")
    cursor.require(version in (2, 3), "its version is not 2 or 3 in little-endian order")
    keys, types = {}, {}
    for _ in range(key_count):
        key = cursor.text()
        cursor.require(key not in keys, f"the key {key:.100} is there twice")
        kind = cursor.kind()
        types[key] = GGUFValue(None, kind, cursor.kind() if kind == Kind.ARRAY else None)
        keys[key] = cursor.value(kind, types[key].sub_type)
    entries = [cursor.tensor_entry() for _ in range(tensor_count)]
    alignment = keys.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    cursor.require(type(alignment) is int and alignment.bit_count() == 1 and alignment > 0, "its alignment is invalid")
    data_start = cursor.position + -cursor.position % alignment
    tensors = tuple(GgufTensor(name, type_, shape, file, data_start + at) for name, type_, shape, at in entries)
    return GgufFile(file, keys, types, tensors, alignment, data_start)


class _Cursor:
    def __init__(self, file: LocalFile) -> None:
        self.position = 0
        self._file = file
        self._data = bytearray()

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise InputError(f"{self._file.name} is damaged: {problem}. Convert or download it again.")

    def take(self, size: int) -> bytearray:
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            self.require(self.position <= self._file.size, "it is truncated within its header")
            self.require(self.position <= MAX_HEADER_BYTES, f"its header is past {MAX_HEADER_BYTES:,} bytes")
            end = min(self._file.size, self.position + _READ_AHEAD)
            self._data += read_bytes(self._file, len(self._data), end - len(self._data))
        return self._data[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def text(self) -> str:
        return self.take(_LENGTH.unpack(self.take(8))[0]).decode(errors="surrogateescape")

    def kind(self) -> Kind:
        number = self.number("I")
        self.require(number in _CODES, f"a key has the unknown type {number}")
        return Kind(number)

    def value(self, kind: Kind, item_kind: Kind | None) -> Any:
        if item_kind is None:
            return self.text() if kind == Kind.STRING else self.number(_CODES[kind])
        kind, count = item_kind, self.number("Q")
        self.require(kind != Kind.ARRAY, "it has an array of arrays")
        self.require(count <= 2**23, f"it declares an array of {count:,} items")
        if kind == Kind.STRING:
            return [self.text() for _ in range(count)]
        dtype = np.dtype(f"<{_CODES[kind]}")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def tensor_entry(self) -> tuple[str, Type, Shape, int]:
        name, axes = self.text(), self.number("I")
        self.require(1 <= axes <= 4, f"{name:.100} has {axes} axes")
        shape = tuple(reversed([self.number("Q") for _ in range(axes)]))
        type_, offset = self.number("I"), self.number("Q")
        if type_ not in GGML_QUANT_SIZES:
            raise InputError(
                f"{self._file.name}: {name:.100} has type {type_}, which is unknown. Update the gguf package."
            )
        self.require(shape[-1] % GGML_QUANT_SIZES[type_][0] == 0, f"the rows of {name:.100} are no whole blocks")
        return name, Type(type_), shape, offset
