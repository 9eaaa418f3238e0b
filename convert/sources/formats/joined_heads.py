"""FP8 keys and values that were scaled as one matrix for each head, and then stored apart, as Xiaomi's are.

A head's keys do not fill their last block, so its first values share that block, whose scale is among the keys'.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from convert.arrays import Array, Scratch
from convert.containers.stored import StoredTensor
from convert.remarks import Remarks
from convert.sources.formats.companions import SCALE_DTYPES, Companions, apply_scales, ceil_div, read_codes, read_scales
from convert.sources.formats.scaled import FP8_DTYPES, ScaledWeight
from convert.sources.formats.settings import Settings
from convert.sources.weights import Weight

_KEYS, _VALUES = "k_proj.weight", "v_proj.weight"


@dataclass(frozen=True, slots=True, kw_only=True)
class _Values(ScaledWeight):
    keys: ScaledWeight

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        heads, columns = self.shape[0] // self.height, self.scales.columns
        tables = [read_scales(each, 0, each.shape[0], scratch) for each in (self.keys.scales, self.scales)]
        by_head = np.concatenate([table.reshape(heads, -1, columns) for table in tables], axis=1)
        head, row = np.divmod(np.arange(start, stop), self.height)
        scale_rows = head * by_head.shape[1] + (self.keys.height + row) // self.block[0]
        codes = read_codes(self.stored, start, stop, scratch)
        return apply_scales(codes, by_head.reshape(-1, columns), self.block[1], rows=scale_rows)


def assemble(
    tensors: Mapping[str, StoredTensor], companions: Companions, settings: Settings, remarks: Remarks
) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    if settings.head_size and settings.blocks:
        for name in tensors:
            if name.endswith(_KEYS):
                weights.update(_pair(name, companions, settings.head_size, settings.blocks[0]))
    for name in weights:
        companions.take(name)
        companions.take_scale(name)
    if weights:
        remarks.warn(
            f"{min(weights)} has blocks of scales for each head, which its values share. The file follows SGLang; "
            "transformers spreads those scales evenly over the rows, and gets other weights."
        )
    return weights


def _pair(name: str, companions: Companions, head_size: int, block: tuple[int, int]) -> Iterator[tuple[str, Weight]]:
    """The keys and the values, if their scales fit this layout and not the usual one."""
    values_name = name.removesuffix(_KEYS) + _VALUES
    keys, values = companions.find(name), companions.find(values_name)
    key_scales, value_scales = companions.find_scale(name), companions.find_scale(values_name)
    if not (keys and values and key_scales and value_scales):
        return
    for codes, scales in ((keys, key_scales), (values, value_scales)):
        if codes.dtype not in FP8_DTYPES or scales.dtype not in SCALE_DTYPES or len(codes.shape) != 2:
            return
    heads, rest = divmod(keys.shape[0], head_size)
    if rest or not heads or values.shape[0] % heads or values.columns != keys.columns:
        return
    value_size, columns = values.shape[0] // heads, ceil_div(keys.columns, block[1])
    key_blocks, all_blocks = ceil_div(head_size, block[0]), ceil_div(head_size + value_size, block[0])
    grids = (heads * key_blocks, columns), (heads * (all_blocks - key_blocks), columns)
    is_usual = heads * key_blocks == ceil_div(keys.shape[0], block[0])
    if (key_scales.shape, value_scales.shape) == grids and not is_usual:
        scaled_keys = ScaledWeight(keys, key_scales, head_size, block)
        yield name, scaled_keys
        yield values_name, _Values(values, value_scales, value_size, block, keys=scaled_keys)
