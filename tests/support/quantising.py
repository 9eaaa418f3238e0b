"""References for quantisation: ggml's encoders, llama-quantize's choices, and importance matrices as files."""

import ctypes
import re
import struct
from functools import cache
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from tests.support.real import llama_program
from tests.support.waiting import run_program

_TENSOR_LINE = re.compile(r"^\[ *\d+/ *\d+\] (\S+) .*type = +(\w+),.*?(?:\((\w+)\))?$", re.MULTILINE)


@cache
def _library():
    return ctypes.CDLL(str(next((Path(llama_cpp.__file__).parent / "lib").glob("*ggml-base.*"))))


def _byte_shape(shape, type_):
    """By ggml itself, since gguf lacks the newest types."""
    return (*shape[:-1], _library().ggml_row_size(int(type_), ctypes.c_int64(shape[-1])))


def ggml_decode(data, type_, shape):
    assert data.size == np.prod(_byte_shape(shape, type_))
    values = np.empty(shape, np.float32)
    decode = getattr(_library(), f"dequantize_row_{type_.name.lower().replace('_k', '_K')}")
    decode(np.ascontiguousarray(data).ctypes, values.ctypes, ctypes.c_int64(values.size))
    return values


def ggml_encode(rows, type_, importance=None):
    if importance is None and type_.name in ("IQ1_S", "IQ2_XXS", "IQ2_XS"):  # it would abort
        importance = np.ones(rows.shape[-1], np.float32)
    rows = np.ascontiguousarray(rows, np.float32)
    out = np.zeros(_byte_shape(rows.shape, type_), np.uint8)
    source, target, guide = (None if each is None else each.ctypes for each in (rows, out, importance))
    _library().ggml_quantize_chunk(int(type_), source, target, *map(ctypes.c_int64, (0, *rows.shape)), guide)
    return out


def squared_error(decoded, rows, importance=None):
    return (np.square(decoded.astype(np.float64) - rows) * (1 if importance is None else importance)).sum()


def llama_quantize_types(path, preset, *options):
    """The type of each tensor, or None if llama-quantize wants an importance matrix."""
    command = [llama_program("llama-quantize"), "--dry-run", *options, path, preset]
    done = run_program(list(map(str, command)), capture_output=True, text=True, errors="replace", check=True)
    if "require an imatrix" in done.stderr:
        return None
    return {name: (new or old).upper() for name, old, new in _TENSOR_LINE.findall(done.stderr)}


def random_importance(shape, seed=0):
    """As uneven as real ones: a few columns outweigh the rest a hundredfold."""
    return np.exp(1.5 * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)


def random_entries(tensors):
    """For the matrices of the layers, a row of mean squares for each expert or head."""
    return {
        tensor.name: random_importance((int(np.prod(tensor.shape[:-2])), tensor.shape[-1]), seed)
        for seed, tensor in enumerate(tensors)
        if tensor.name.startswith("blk.") and len(tensor.shape) > 1
    }


def write_gguf_imatrix(path, entries, tokens=None):
    """A row of zeros stands for an expert that no token reached."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["/some/where/text.txt"])
    writer.add_uint32("imatrix.chunk_count", 4)
    writer.add_uint32("imatrix.chunk_size", 512)
    for name, means in entries.items():
        counts = 2.0 ** (6 + np.arange(len(means)) % 5) * means.any(axis=1) if "_exps" in name else np.array([8])
        counts = (counts if tokens is None else tokens).astype(np.float32)[:, None]
        writer.add_tensor(f"{name}.in_sum2", means * counts)
        writer.add_tensor(f"{name}.counts", counts)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_legacy_imatrix(path, entries, *, trailer=True):
    pieces = [struct.pack("<i", len(entries))]
    for name, means in entries.items():
        pieces += [struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 4, means.size), (4 * means).tobytes()]
    path.write_bytes(b"".join(pieces) + struct.pack("<ii8s", 4, 8, b"text.txt") * trailer)
    return path
