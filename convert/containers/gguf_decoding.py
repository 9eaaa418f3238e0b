"""A file's raw rows as values. The gguf package decodes most types; the rest is here."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import Array
from convert.tensor_types import F8_E4M3, Q2_0, block_size, facts_of, row_size

INTEGERS = {Type.I8: np.int8, Type.I16: np.int16, Type.I32: np.int32, Type.I64: np.int64}
# The bits of a float as signed and as unsigned integers, and those of infinity.
_FLOAT_BITS = {
    Type.F32: (np.int32, np.uint32, 0x7F800000),
    Type.F16: (np.int16, np.uint16, 0x7C00),
    Type.BF16: (np.int16, np.uint16, 0x7F80),
}


def decode(raw: Array, type_: Type) -> Array:
    """Raise NotImplementedError for a type that gguf names and cannot decode."""
    if type_ in INTEGERS:
        return raw.view(INTEGERS[type_])
    if type_ == Type.F64:
        return raw.view(np.float64)
    if type_ == Type.Q1_0:  # an F16 magnitude, then a bit for each sign
        magnitudes, codes = _scales_and_codes(raw, type_)
        is_positive = np.unpackbits(codes, axis=1, bitorder="little")
        return np.where(is_positive, magnitudes, -magnitudes).reshape(len(raw), -1)
    if type_ == Q2_0:  # an F16 scale, then two bits for each level from -1 to 2
        scales, codes = _scales_and_codes(raw, type_)
        levels = (codes[:, :, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3).reshape(len(codes), -1)
        values: Array = (levels.astype(np.float32) - 1) * scales
        return values.reshape(len(raw), -1)
    if type_ == F8_E4M3:
        return np.take(_e4m3_values(), raw)
    return gguf.quants.dequantize(raw, type_)


def is_finite(raw: Array, type_: Type) -> bool:
    """It reads only the scales of a quantised type, so it keeps up with copying."""
    if type_ in INTEGERS or type_ == Type.NVFP4:  # ggml takes NVFP4's one scale that is NaN for zero
        return True
    if type_ in _FLOAT_BITS:
        signed, unsigned, infinity = _FLOAT_BITS[type_]
        sign = 1 << (8 * np.dtype(unsigned).itemsize - 1)
        return bool(raw.view(signed).max() < infinity and raw.view(unsigned).max() < sign | infinity)
    blocks = _blocks(raw, type_)
    if half_fields := facts_of(type_).half_fields:
        return all((blocks[:, offset + 1] & 0x7C).max() < 0x7C for offset in half_fields)
    if type_ == Type.IQ1_M:  # its F16 scale is spread over the top nibbles of the last four pairs of bytes
        return bool(((blocks[:, -1] & 0x70) | (blocks[:, -3] >> 4 & 0x0C)).max() < 0x7C)
    if type_ == Type.MXFP4:
        return bool(blocks[:, 0].max() < 0xFF)
    if type_ == F8_E4M3:
        return bool((raw & 0x7F).max() < 0x7F)
    return bool(np.isfinite(decode(raw, type_)).all())


def _blocks(raw: Array, type_: Type) -> Array:
    return raw.reshape(-1, row_size(type_, block_size(type_)))


def _scales_and_codes(raw: Array, type_: Type) -> tuple[Array, Array]:
    blocks = _blocks(raw, type_)
    return blocks[:, :2].copy().view(np.float16).astype(np.float32), blocks[:, 2:]


def _e4m3_values() -> Array:
    exponents, mantissas = np.divmod(np.arange(128), 8)
    magnitudes = np.where(exponents, 8 + mantissas, 2 * mantissas) * 2.0 ** (exponents - 10)
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
