"""The bytes of a GGUF header.

`gguf.GGUFWriter` writes only to a file that it truncates, and is slow on the half million strings of a large
vocabulary. The plan needs these bytes in memory, so they are packed here.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Protocol

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUF_MAGIC, GGUF_VERSION, GGUFValue
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

from arch.output import Uint64s, Value
from arch.repack import Shape

_PREAMBLE = struct.Struct("<IIQQ")
_LENGTH = struct.Struct("<Q")
_NUMBERS = {
    Kind.BOOL: "?",
    Kind.UINT16: "<u2",
    Kind.UINT32: "<u4",
    Kind.INT32: "<i4",
    Kind.UINT64: "<u8",
    Kind.FLOAT32: "<f4",
}
_STRINGS_PER_JOIN = 4096  # bytes.join takes 80 bytes for each piece


class Tensor(Protocol):
    """What a header says of a tensor."""

    @property
    def name(self) -> str: ...
    @property
    def type(self) -> Type: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def size(self) -> int: ...


def typed_keys(metadata: Mapping[str, Value | GGUFValue]) -> dict[str, GGUFValue]:
    return {key: _typed(value) for key, value in metadata.items()}


def aligned(size: int) -> int:
    return size + -size % GGUF_DEFAULT_ALIGNMENT


def pack_entries(metadata: Mapping[str, Value | GGUFValue]) -> list[bytes]:
    return [pack_entry(key, value) for key, value in metadata.items()]


def pack_entry(key: str, value: Value | GGUFValue) -> bytes:
    typed = _typed(value)
    start = _string(key) + struct.pack("<I", typed.type)
    if typed.type != Kind.ARRAY:
        return start + b"".join(_items([typed.value], typed.type))
    kind = Kind.get_type(typed.value[0]) if typed.sub_type is None else typed.sub_type
    return b"".join([start, struct.pack("<IQ", kind, len(typed.value)), *_items(typed.value, kind)])


def tensor_entry(tensor: Tensor, offset: int) -> bytes:
    axes = len(tensor.shape)
    return _string(tensor.name) + struct.pack(f"<I{axes}QIQ", axes, *reversed(tensor.shape), tensor.type, offset)


def unpadded_size(entries: Sequence[bytes]) -> int:
    return _PREAMBLE.size + sum(map(len, entries))


def pack_header(entries: Sequence[bytes], tensors: Sequence[Tensor]) -> tuple[bytes, list[int]]:
    """The padded header, and the file offset of each tensor followed by that of the file's end."""
    offsets = [0]
    for tensor in tensors:
        offsets.append(offsets[-1] + aligned(tensor.size))
    pieces = [*entries, *map(tensor_entry, tensors, offsets)]
    size = unpadded_size(pieces)
    preamble = _PREAMBLE.pack(GGUF_MAGIC, GGUF_VERSION, len(tensors), len(entries))
    header = b"".join([preamble, *pieces, bytes(aligned(size) - size)])
    return header, [len(header) + offset for offset in offsets]


def _typed(value: Value | GGUFValue) -> GGUFValue:
    if isinstance(value, GGUFValue):
        return value
    if isinstance(value, Uint64s):
        return GGUFValue(value, Kind.ARRAY, Kind.UINT64)
    if isinstance(value, int) and not isinstance(value, bool):
        return GGUFValue(value, Kind.UINT32)
    return GGUFValue(value, Kind.get_type(value) if isinstance(value, bool | float | str) else Kind.ARRAY)


def _string(text: str) -> bytes:
    encoded = text.encode()
    return _LENGTH.pack(len(encoded)) + encoded


def _items(items: Sequence[Any], kind: Kind) -> Iterator[bytes]:
    if kind != Kind.STRING:
        yield np.array(items, _NUMBERS[kind]).tobytes()
        return
    for start in range(0, len(items), _STRINGS_PER_JOIN):
        encoded = list(map(str.encode, items[start : start + _STRINGS_PER_JOIN]))
        yield b"".join(chain.from_iterable(zip(map(_LENGTH.pack, map(len, encoded)), encoded, strict=True)))
