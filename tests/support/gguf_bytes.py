"""GGUF files spelled out from the specification, with whatever a test wants in them."""

import struct

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

FORMATS = dict(zip(Kind, "BbHhIif?xxQqd", strict=True))


def text(data):
    data = data.encode() if isinstance(data, str) else data
    return struct.pack("<Q", len(data)) + data


def value(kind, content):
    """A number may be given as its bytes. An array is the kind of its items, and the items."""
    if kind == Kind.ARRAY:
        item_kind, items = content
        return struct.pack("<IQ", item_kind, len(items)) + b"".join(value(item_kind, item) for item in items)
    if kind == Kind.STRING:
        return text(content)
    return content if isinstance(content, bytes) else struct.pack(f"<{FORMATS[kind]}", content)


def write_gguf(path, keys=None, tensors=None, architecture="foreign", alignment=32, version=3):
    """`keys` are kinds and contents, and `tensors` are types, shapes in numpy order and bytes."""
    keys = {"general.architecture": (Kind.STRING, architecture), **(keys or {})}
    if alignment != 32:
        keys["general.alignment"] = (Kind.UINT32, alignment)
    tensors = tensors or {}
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))
    header += b"".join(text(key) + struct.pack("<I", kind) + value(kind, each) for key, (kind, each) in keys.items())
    data = bytearray()
    for name, (type_, shape, content) in tensors.items():
        header += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_, len(data))
        data += content + bytes(-len(content) % alignment)
    path.write_bytes(header + bytes(-len(header) % alignment) + data)
    return path


def noise(*shape, type_=Type.F16, seed=0):
    """A tensor for `write_gguf`."""
    values = np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
    return type_, shape, gguf.quants.quantize(values, type_).tobytes()
