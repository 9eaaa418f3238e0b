"""Codes that pick from a table of levels, as those of bitsandbytes do."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from convert.arrays import Array
from convert.kernels.bits import kernel
from convert.kernels.simd import astype, load, store, view


def _pick_typer(typing: Any, table: Any, indices: Any) -> Any:
    """Lane i is `table[indices[i]]`. LLVM makes one shuffle of this where the CPU has one."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = values[0]
        for lane in map(ir.IntType(32), range(table.lanes)):
            picked = builder.extract_element(values[0], builder.extract_element(values[1], lane))
            result = builder.insert_element(result, picked, lane)
        return result

    return table(table, indices), emit


_pick: Any = intrinsic(_pick_typer)


@kernel
def look_up_pairs(pairs: Array, tables: Array, block: int, out: Array) -> None:
    """Two codes a byte, the higher nibble first. Each `block` of codes, a multiple of 16, has a table of 16."""
    for number in range(tables.size // 16):
        table = load(tables, 16 * number, 16)
        for start in range(number * block, (number + 1) * block, 16):
            both = astype(load(pairs, start >> 1, 8), np.uint32)
            codes = view((both >> 4) | ((both & 0x0F) << 16), np.uint16)
            store(out, start, _pick(table, codes))


@kernel
def scale_levels(levels: Array, scales: Array, out: Array) -> None:
    """The 16 levels times each scale in turn."""
    vector = load(levels, 0, 16)
    for number in range(scales.size):
        store(out, 16 * number, vector * scales[number])


@kernel
def from_nested(codes: Array, levels: Array, scales: Array, block: int, skipped: int, offset: Any, out: Array) -> None:
    """level * scale + offset, with a scale for each `block` of codes. The first block lacks `skipped` codes."""
    for number in range(scales.size):
        for index in range(max(0, number * block - skipped), min(codes.size, (number + 1) * block - skipped)):
            out[index] = levels[codes[index]] * scales[number] + offset
