"""The values of GGUF keys, and the bytes of a GGUF header.

An array's value is a list, and each item of an array of arrays is a typed value itself.

`gguf.GGUFWriter` writes only to a file that it truncates, and is slow on the half million strings of a large
vocabulary. The plan needs these bytes in memory, so they are packed here.
"""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Protocol

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUF_MAGIC, GGUF_VERSION, GGUFValue
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

from arch.base.output import Int32, Uint64s, Value
from arch.repack import Shape

# As struct and numpy spell them.
NUMBER_FORMATS = {
    Kind.UINT8: "<B",
    Kind.INT8: "<b",
    Kind.UINT16: "<H",
    Kind.INT16: "<h",
    Kind.UINT32: "<I",
    Kind.INT32: "<i",
    Kind.UINT64: "<Q",
    Kind.INT64: "<q",
    Kind.FLOAT32: "<f",
    Kind.FLOAT64: "<d",
    Kind.BOOL: "<?",
}
STRAY_BYTES = "surrogateescape"  # a string need not be UTF-8

_PREAMBLE = struct.Struct("<IIQQ")
LENGTH = struct.Struct("<Q")
_STRINGS_PER_JOIN = 4096  # bytes.join takes 80 bytes for each piece


@dataclass
class StoredValue(GGUFValue):
    """A value with its bytes: those that it was read from, even a NaN's payload, or else those of its first packing.

    `dataclasses.replace` leaves the bytes behind.
    """

    packed: bytes = field(default=b"", init=False, repr=False, compare=False)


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


def json_value(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings."""
    if isinstance(value, GGUFValue):
        return json_value(value.value)
    if isinstance(value, list):
        return list(map(json_value, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def typed_keys(metadata: Mapping[str, Value | GGUFValue]) -> dict[str, GGUFValue]:
    return {key: _typed(value) for key, value in metadata.items()}


def aligned(size: int, alignment: int) -> int:
    return size + -size % alignment


def pack_entries(metadata: Mapping[str, Value | GGUFValue]) -> list[bytes]:
    return [pack_entry(key, value) for key, value in metadata.items()]


def pack_entry(key: str, value: Value | GGUFValue) -> bytes:
    typed = _typed(value)
    if not isinstance(typed, StoredValue):
        return _string(key) + _packed(typed)
    typed.packed = typed.packed or _packed(typed)  # choosing types packs one vocabulary for many plans
    return _string(key) + typed.packed


def _packed(typed: GGUFValue) -> bytes:
    return b"".join([struct.pack("<I", typed.type), *_value(typed)])


def tensor_entry(tensor: Tensor, offset: int) -> bytes:
    axes = len(tensor.shape)
    return _string(tensor.name) + struct.pack(f"<I{axes}QIQ", axes, *reversed(tensor.shape), tensor.type, offset)


def unpadded_size(entries: Sequence[bytes]) -> int:
    return _PREAMBLE.size + sum(map(len, entries))


def pack_header(
    entries: Sequence[bytes], tensors: Sequence[Tensor], alignment: int = GGUF_DEFAULT_ALIGNMENT
) -> tuple[bytes, list[int]]:
    """The padded header, and the file offset of each tensor followed by that of the file's end."""
    offsets = [0]
    for tensor in tensors:
        offsets.append(offsets[-1] + aligned(tensor.size, alignment))
    pieces = [*entries, *map(tensor_entry, tensors, offsets)]
    size = unpadded_size(pieces)
    preamble = _PREAMBLE.pack(GGUF_MAGIC, GGUF_VERSION, len(tensors), len(entries))
    header = b"".join([preamble, *pieces, bytes(aligned(size, alignment) - size)])
    return header, [len(header) + offset for offset in offsets]


def _typed(value: Value | GGUFValue) -> GGUFValue:
    if isinstance(value, GGUFValue):
        return value
    if isinstance(value, Uint64s):
        return GGUFValue(value, Kind.ARRAY, Kind.UINT64)
    if isinstance(value, int) and not isinstance(value, bool):
        return GGUFValue(value, Kind.INT32 if isinstance(value, Int32) else Kind.UINT32)
    if isinstance(value, bool | float | str):
        return GGUFValue(value, Kind.get_type(value))
    return StoredValue(value, Kind.ARRAY)


def _string(text: str) -> bytes:
    encoded = text.encode("utf-8", STRAY_BYTES)
    return LENGTH.pack(len(encoded)) + encoded


def _value(typed: GGUFValue) -> Iterator[bytes]:
    if typed.type != Kind.ARRAY:
        yield from _items([typed.value], typed.type)
        return
    kind = Kind.get_type(typed.value[0]) if typed.sub_type is None else typed.sub_type
    yield struct.pack("<IQ", kind, len(typed.value))
    yield from _items(typed.value, kind)


def _items(items: Sequence[Any], kind: Kind) -> Iterator[bytes]:
    if kind == Kind.ARRAY:
        yield from chain.from_iterable(map(_value, items))
    elif kind == Kind.STRING:
        for start in range(0, len(items), _STRINGS_PER_JOIN):
            encoded = [str.encode(text, "utf-8", STRAY_BYTES) for text in items[start : start + _STRINGS_PER_JOIN]]
            yield b"".join(chain.from_iterable(zip(map(LENGTH.pack, map(len, encoded)), encoded, strict=True)))
    else:
        yield np.array(items, NUMBER_FORMATS[kind]).tobytes()
