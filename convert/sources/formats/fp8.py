"""FP8 weights, with a scale per block, per row or per matrix."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from convert.arrays import F32, Array, Scratch
from convert.sources.formats.companions import (
    EXPONENT_DTYPES,
    SCALE_DTYPES,
    Companions,
    apply_scales,
    ceil_div,
    mismatch,
    read_scales,
)
from convert.sources.formats.settings import Settings
from convert.sources.stored import StoredTensor
from convert.sources.weights import Weight

DTYPES = ("F8_E4M3", "F8_E5M2")
_USUAL_BLOCK = (128, 128)
_MX_GROUP = 32


@dataclass(frozen=True, slots=True)
class Fp8Weight(Weight):
    scales: StoredTensor  # as a matrix
    height: int  # blocks begin anew after this many rows: at each expert, say
    block: tuple[int, int]

    @property
    def format(self) -> str:
        return "FP8"

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        from convert.kernels.decode import from_e4m3, from_e5m2

        codes = self.stored.rows(start, stop, scratch)
        values = scratch.empty(codes.shape, F32)
        (from_e4m3 if self.stored.dtype == "F8_E4M3" else from_e5m2)(codes.reshape(-1), values.reshape(-1))
        matrix, row = np.divmod(np.arange(start, stop), self.height)
        scale_rows = matrix * ceil_div(self.height, self.block[0]) + row // self.block[0]
        scales = read_scales(self.scales, int(scale_rows[0]), int(scale_rows[-1]) + 1, scratch)
        return apply_scales(values, scales, self.block[1], rows=scale_rows - scale_rows[0])


def assemble(name: str, codes: StoredTensor, companions: Companions, settings: Settings) -> Fp8Weight | None:
    scales = companions.take_scale(name)
    if scales is None or 0 in codes.shape:
        return None
    companions.take(f"{name}_zero_point")  # some producers store the zeros of a symmetric scheme
    layout = _layout(name, codes, scales, settings) if scales.dtype in (*SCALE_DTYPES, *EXPONENT_DTYPES) else None
    if layout is None:
        blocks = " or ".join(f"{rows}x{columns}" for rows, columns in settings.blocks or [_USUAL_BLOCK])
        raise mismatch(scales, codes, f"a scale per tensor, per row or per {blocks} block")
    height, block = layout
    columns = ceil_div(codes.columns, block[1])
    return Fp8Weight(codes, replace(scales, shape=(prod(scales.shape) // columns, columns)), height, block)


def _layout(
    name: str, codes: StoredTensor, scales: StoredTensor, settings: Settings
) -> tuple[int, tuple[int, int]] | None:
    """The height and block under which the scales have their shape. A block's size is never found by division."""
    *experts, rows, columns = codes.shape
    if prod(scales.shape) == 1:
        every_row = prod(experts) * rows
        return every_row, (every_row, columns)
    if list(scales.shape[: len(experts)]) != experts:
        return None
    grid = (*scales.shape[len(experts) :], 1, 1)[: max(2, len(scales.shape) - len(experts))]
    groups = [*settings.groups, *([_MX_GROUP] if scales.dtype in EXPONENT_DTYPES else [])]
    # Fusing gate and up may have joined two matrices that were scaled apart.
    for parts in (1, 2) if "gate_up" in name and rows % 2 == 0 else (1,):
        height = rows // parts
        blocks = [
            *(settings.blocks or [_USUAL_BLOCK]),
            (1, columns),
            (height, columns),
            *((1, size) for size in groups),
        ]
        for block in blocks:
            if grid == (parts * ceil_div(height, block[0]), ceil_div(columns, block[1])):
                return height, block
    return None
