"""MLX: a row's codes lie end to end in U32 words, with a scale for each group, and a bias too in its affine mode."""

from dataclasses import dataclass, replace
from math import prod

from arch.repack import Shape
from convert.arrays import Array, Scratch
from convert.containers.stored import StoredTensor
from convert.errors import InputError
from convert.sources.formats.companions import (
    SCALE_DTYPES,
    Companions,
    expect,
    expect_one_per_matrix,
    mismatch,
    read_scales,
)
from convert.sources.formats.fp4 import GlobalScale, Mxfp4Weight, Nvfp4Weight
from convert.sources.formats.packed import unpack_rows
from convert.sources.formats.scaled import ScaledWeight
from convert.sources.formats.settings import Settings
from convert.sources.weights import Weight

_WIDTHS = (2, 3, 4, 5, 6, 8)
_USUAL_GROUP = 64
# The modes whose scales are bytes differ in how many bytes of codes a group has.
_NVFP4_BYTES, _MXFP4_BYTES, _MXFP8_BYTES = 8, 16, 32
_NVFP4_RANGE = 6 * 448  # the largest code times the largest scale


@dataclass(frozen=True, slots=True)
class AffineWeight(Weight):
    scales: StoredTensor
    biases: StoredTensor
    bits: int

    @property
    def shape(self) -> Shape:
        return (*self.stored.shape[:-1], 32 * self.stored.columns // self.bits)

    @property
    def format(self) -> str:
        return f"MLX {self.bits}-bit"

    @property
    def prefers_f16(self) -> bool:
        return self.scales.dtype == "F16"

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        from convert.kernels.decode import scale_and_shift

        values = unpack_rows(self.stored.rows(start, stop, scratch), self.bits, self.shape[-1], scratch)
        scales, biases = (read_scales(each, start, stop, scratch).reshape(-1) for each in (self.scales, self.biases))
        scale_and_shift(values.reshape(-1), scales, biases)
        return values


def assemble(name: str, codes: StoredTensor, companions: Companions, settings: Settings) -> Weight | None:
    if codes.dtype != "U32" or not name.endswith(".weight"):
        return None
    module = name.removesuffix(".weight")
    scales = companions.require(codes, f"{module}.scales")
    expect(scales, (*SCALE_DTYPES, "U8"), (*codes.shape[:-1], scales.columns), codes)
    if not scales.columns or 4 * codes.columns % scales.columns:
        raise mismatch(scales, codes, "a scale for each whole group")
    group_bytes = 4 * codes.columns // scales.columns
    if scales.dtype == "U8":
        return _small_floats(module, codes, scales, group_bytes, companions)
    biases = companions.require(codes, f"{module}.biases")
    expect(biases, SCALE_DTYPES, scales.shape, codes)
    return AffineWeight(codes, scales, biases, _bits(module, codes, scales, 8 * group_bytes, settings))


def _bits(module: str, codes: StoredTensor, scales: StoredTensor, group_bits: int, settings: Settings) -> int:
    """The tensors give only the product of the width and the group size."""
    if not settings.mlx:
        raise InputError(
            f"{codes.name} is packed by MLX, but config.json has no quantization section with its bits. Restore that."
        )
    own = settings.mlx.get(codes.name.removesuffix(".weight")) or settings.mlx.get(module)
    bits, group = own or settings.mlx[""]
    # mlx-lm also loads modules that differ without being listed. A wrong guess gives a shape that is refused.
    guesses = [] if own else [(group_bits // size, size) for size in (group, _USUAL_GROUP)]
    for width, size in [(bits, group), *guesses]:
        if width in _WIDTHS and width * size == group_bits:
            return width
    raise mismatch(scales, codes, f"a scale for each {group} codes of {bits} bits")


def _small_floats(
    module: str, codes: StoredTensor, scales: StoredTensor, group_bytes: int, companions: Companions
) -> Weight:
    *leading, words = codes.shape
    as_bytes = replace(codes, dtype="U8", shape=(*leading, 4 * words))
    if group_bytes == _MXFP4_BYTES:
        return Mxfp4Weight(as_bytes, scales)
    if group_bytes == _MXFP8_BYTES:
        return ScaledWeight(replace(as_bytes, dtype="F8_E4M3"), scales, height=1, block=(1, _MXFP8_BYTES))
    if group_bytes != _NVFP4_BYTES:
        raise mismatch(scales, codes, "the groups of mxfp4, nvfp4 or mxfp8")
    global_scale = None
    if peaks := companions.take(f"{module}.global_scale"):
        expect_one_per_matrix(peaks, codes)
        global_scale = GlobalScale(peaks, prod(leading[:-1]), is_reciprocal=False, divisor=_NVFP4_RANGE)
    return Nvfp4Weight(as_bytes, replace(scales, dtype="F8_E4M3"), global_scale)
