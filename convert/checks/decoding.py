"""A file's raw rows as values. The gguf package decodes most types; the rest is here."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import Array
from convert.tensor_types import facts_of

INTEGERS = {Type.I8: np.int8, Type.I16: np.int16, Type.I32: np.int32, Type.I64: np.int64}
_EXPONENTS = {Type.F32: (np.uint32, 0x7F800000), Type.F16: (np.uint16, 0x7C00), Type.BF16: (np.uint16, 0x7F80)}


def decode(raw: Array, type_: Type) -> Array:
    """Raise NotImplementedError for a type that gguf names and cannot decode."""
    if type_ in INTEGERS:
        return raw.view(INTEGERS[type_])
    if type_ == Type.F64:
        return raw.view(np.float64)
    if type_ == Type.Q1_0:  # an F16 magnitude, then a bit for each sign
        blocks = raw.reshape(-1, gguf.GGML_QUANT_SIZES[type_][1])
        magnitudes = blocks[:, :2].copy().view(np.float16).astype(np.float32)
        is_positive = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
        return np.where(is_positive, magnitudes, -magnitudes).reshape(len(raw), -1)
    return gguf.quants.dequantize(raw, type_)


def is_finite(raw: Array, type_: Type) -> bool:
    if type_ in INTEGERS:
        return True
    if type_ in _EXPONENTS:
        dtype, exponent = _EXPONENTS[type_]
        return bool((raw.view(dtype) & exponent).max() < exponent)
    blocks = raw.reshape(-1, gguf.GGML_QUANT_SIZES[type_][1])
    if half_fields := facts_of(type_).half_fields:
        return all((blocks[:, offset + 1] & 0x7C).max() < 0x7C for offset in half_fields)
    if type_ == Type.MXFP4:
        return bool(blocks[:, 0].max() < 0xFF)
    return bool(np.isfinite(decode(raw, type_)).all())
