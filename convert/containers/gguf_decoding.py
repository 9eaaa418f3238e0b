"""A file's raw rows as values."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import BF16, F16, F32, Array, Scratch
from convert.tensor_types import F8_E4M3, block_size, facts_of, row_size

FLOAT_DTYPES: dict[Type, np.dtype[np.generic]] = {Type.BF16: BF16, Type.F16: F16, Type.F32: F32}
INTEGERS = {Type.I8: np.int8, Type.I16: np.int16, Type.I32: np.int32, Type.I64: np.int64}
# The bits of a float as signed and as unsigned integers, and those of infinity.
_FLOAT_BITS = {
    Type.F32: (np.int32, np.uint32, 0x7F800000),
    Type.F16: (np.int16, np.uint16, 0x7C00),
    Type.BF16: (np.int16, np.uint16, 0x7F80),
}


def decode(raw: Array, type_: Type, scratch: Scratch | None = None) -> Array:
    """Raise NotImplementedError for a type that gguf names and cannot decode."""
    if type_ in INTEGERS:
        return raw.view(INTEGERS[type_])
    if type_ == Type.F64:
        return raw.view(np.float64)
    if type_ == F8_E4M3:
        return np.take(_e4m3_values(), raw)
    from convert.kernels.blocks.decoder import DECODABLE, decode_blocks  # here, since copying needs no numba
    from convert.kernels.floats import widened

    scratch = scratch or Scratch()
    if type_ in FLOAT_DTYPES:
        return widened(raw.view(FLOAT_DTYPES[type_]), scratch)
    return decode_blocks(raw, type_, scratch) if type_ in DECODABLE else gguf.quants.dequantize(raw, type_)


def is_finite(raw: Array, type_: Type) -> bool:
    """It reads only the scales of a quantised type, so it keeps up with copying."""
    if type_ in INTEGERS or type_ == Type.NVFP4:  # ggml takes NVFP4's one scale that is NaN for zero
        return True
    if type_ in _FLOAT_BITS:
        signed, unsigned, infinity = _FLOAT_BITS[type_]
        sign = 1 << (8 * np.dtype(unsigned).itemsize - 1)
        return bool(raw.view(signed).max() < infinity and raw.view(unsigned).max() < sign | infinity)
    blocks = raw.reshape(-1, row_size(type_, block_size(type_)))
    if half_fields := facts_of(type_).half_fields:
        return all((blocks[:, offset + 1] & 0x7C).max() < 0x7C for offset in half_fields)
    if type_ == Type.IQ1_M:  # its F16 scale is spread over the top nibbles of the last four pairs of bytes
        return bool(((blocks[:, -1] & 0x70) | (blocks[:, -3] >> 4 & 0x0C)).max() < 0x7C)
    if type_ == Type.MXFP4:
        return bool(blocks[:, 0].max() < 0xFF)
    if type_ == F8_E4M3:
        return bool((raw & 0x7F).max() < 0x7F)
    return bool(np.isfinite(decode(raw, type_)).all())


def _e4m3_values() -> Array:
    exponents, mantissas = np.divmod(np.arange(128), 8)
    magnitudes = np.where(exponents, 8 + mantissas, 2 * mantissas) * 2.0 ** (exponents - 10)
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
