"""MXFP4 and NVFP4 checkpoints: E2M1 codes, two a byte with the lower nibble first, and a one-byte scale per group.

ggml's `block_mxfp4` and `block_nvfp4` hold the same codes, so they can be repacked without loss.
"""

from dataclasses import dataclass, replace
from math import prod

import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.repack import Shape
from convert.arrays import F32, Array, Scratch
from convert.containers.stored import StoredTensor
from convert.errors import InputError, UnwritableValueError
from convert.sources.formats.companions import (
    BAD_SCALE,
    EXPONENT_DTYPES,
    MX_GROUP,
    SCALE_DTYPES,
    Companions,
    apply_scales,
    expect,
    expect_one_per_matrix,
    mismatch,
    read_scales,
)
from convert.sources.formats.settings import Settings, unreadable
from convert.sources.weights import Blocks, Weight

_NV_GROUP = 16
_NV_BLOCK = 64


@dataclass(frozen=True, slots=True)
class _Fp4Weight(Weight):
    scales: StoredTensor

    @property
    def shape(self) -> Shape:
        return (*self.stored.shape[:-1], 2 * self.stored.columns)

    def _pairs(self, start: int, stop: int, scratch: Scratch) -> Array:
        return self.stored.rows(start, stop, scratch).reshape(-1).view(np.uint8)

    def _unscaled(self, start: int, stop: int, scratch: Scratch) -> Array:
        from convert.kernels.decode import from_e2m1_pairs

        values = scratch.empty((stop - start, self.shape[-1]), F32)
        from_e2m1_pairs(self._pairs(start, stop, scratch), values.reshape(-1))
        return values

    def _scale_bytes(self, start: int, stop: int, scratch: Scratch, largest: int) -> Array:
        scales = self.scales.rows(start, stop, scratch).reshape(-1)
        if scales.max() > largest:
            raise UnwritableValueError(BAD_SCALE)
        return scales


@dataclass(frozen=True, slots=True)
class Mxfp4Weight(_Fp4Weight):
    format = "MXFP4"
    exact_type = Type.MXFP4

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        scales = read_scales(self.scales, start, stop, scratch)
        return apply_scales(self._unscaled(start, stop, scratch), scales, MX_GROUP)

    def blocks(self, start: int, stop: int, scratch: Scratch) -> Blocks:
        from convert.kernels.decode import to_blocks_of_32

        exponents = self._scale_bytes(start, stop, scratch, largest=252)  # above it, 6 overflows F32
        out = scratch.empty((stop - start, self.shape[-1] // MX_GROUP * 17), np.uint8)
        to_blocks_of_32(self._pairs(start, stop, scratch), exponents, out.reshape(-1))
        return Blocks(out)


@dataclass(frozen=True, slots=True)
class GlobalScale(Weight):
    """NVFP4's second factor: a vector with an entry per matrix."""

    matrices: int
    is_reciprocal: bool  # as compressed-tensors stores it
    divisor: int = 1  # MLX stores the matrix's largest magnitude
    stored_divisor: StoredTensor | None = None  # one for all matrices, in place of `divisor`

    @property
    def shape(self) -> Shape:
        return (self.matrices,)

    def factors(self, scratch: Scratch) -> Array:
        divisor = _flat_scales(self.stored_divisor, scratch) if self.stored_divisor else np.float32(self.divisor)
        with np.errstate(all="ignore"):  # the encoder reports what is not finite
            return np.broadcast_to(_flat_scales(self.stored, scratch) / divisor, self.matrices)

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        with np.errstate(all="ignore"):  # the encoder reports what is not finite
            return np.array([1 / self.factors(scratch) if self.is_reciprocal else self.factors(scratch)])


def _flat_scales(scales: StoredTensor, scratch: Scratch) -> Array:
    return read_scales(replace(scales, shape=(prod(scales.shape),)), 0, 1, scratch).reshape(-1)


@dataclass(frozen=True, slots=True)
class Nvfp4Weight(_Fp4Weight):
    global_scale: GlobalScale | None
    has_input_scale: bool = False

    format = "NVFP4"

    @property
    def has_4_bit_inputs(self) -> bool:
        return self.has_input_scale

    @property
    def exact_type(self) -> Type | None:
        return None if self.shape[-1] % _NV_BLOCK else Type.NVFP4

    @property
    def block_factor(self) -> Weight | None:
        return self.global_scale

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        scales = read_scales(self.scales, start, stop, scratch)
        if self.global_scale:
            factors = self.global_scale.factors(scratch)[np.arange(start, stop) // self.shape[-2], None]
            with np.errstate(all="ignore"):
                (np.divide if self.global_scale.is_reciprocal else np.multiply)(scales, factors, out=scales)
        return apply_scales(self._unscaled(start, stop, scratch), scales, _NV_GROUP)

    def blocks(self, start: int, stop: int, scratch: Scratch) -> Blocks:
        from convert.kernels.decode import to_nvfp4

        scales = self._scale_bytes(start, stop, scratch, largest=0x7E)  # ggml would read NaN as 0 and drop a sign
        out = scratch.empty((stop - start, self.shape[-1] // _NV_BLOCK * 36), np.uint8)
        to_nvfp4(self._pairs(start, stop, scratch), scales, out.reshape(-1))
        return Blocks(out)


def assemble(name: str, codes: StoredTensor, companions: Companions, settings: Settings) -> Weight | None:
    if name.endswith("_blocks") and codes.columns == MX_GROUP // 2 and len(codes.shape) > 2:
        scales = companions.require(codes, name.removesuffix("blocks") + "scales")
        codes = replace(codes, shape=(*codes.shape[:-2], codes.shape[-2] * codes.columns))
    elif found := companions.take_scale(name):
        scales = found
    else:
        return None
    *leading, pairs = codes.shape
    if scales.dtype in SCALE_DTYPES:
        scheme = "integers packed in bytes, such as ModelOpt's 4-bit AWQ"
        raise InputError(f"{codes.name} is {codes.dtype} with a float scale: {unreadable(scheme)}")
    group = _NV_GROUP if scales.dtype == "F8_E4M3" else MX_GROUP
    if 2 * pairs % group:
        raise mismatch(scales, codes, f"whole groups of {group}")
    scales_shape = (*leading, 2 * pairs // group)
    if scales.shape == (prod(scales_shape), 1):  # as ModelOpt holds them before an export
        scales = replace(scales, shape=scales_shape)
    expect(scales, ("F8_E4M3", *EXPONENT_DTYPES), scales_shape, codes)
    if group == MX_GROUP:
        return Mxfp4Weight(codes, scales)
    module = name.removesuffix(".weight")
    input_scale = companions.find(f"{module}.input_scale", f"{module}.input_global_scale", f"{module}_input_scale")
    has_input_scale = bool(input_scale) and not settings.is_weight_only
    return Nvfp4Weight(codes, scales, _global_scale(name, codes, companions), has_input_scale)


def _global_scale(name: str, codes: StoredTensor, companions: Companions) -> GlobalScale:
    matrices = prod(codes.shape[:-2])
    if divisor := companions.take(f"{name}_outer_scale_denominator"):
        expect(divisor, SCALE_DTYPES, (1,), codes)
        second = companions.require(codes, f"{name}_amax")
    else:
        second = companions.require(codes, f"{name}_scale_2", f"{name}_global_scale", f"{name}_weight_scale_2")
    expect_one_per_matrix(second, codes)
    is_reciprocal = second.name.endswith("_global_scale")
    return GlobalScale(second, matrices, is_reciprocal, stored_divisor=divisor)
