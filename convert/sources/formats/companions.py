"""The tensors that accompany a weight's codes: finding them, checking them and reading them."""

import re
from collections.abc import Collection, Mapping
from math import prod

import numpy as np

from arch.repack import Shape
from convert.arrays import F32, Array, Scratch
from convert.containers.stored import StoredTensor
from convert.errors import InputError

SCALE_DTYPES = ("F32", "BF16", "F16")
EXPONENT_DTYPES = ("U8", "F8_E8M0")
MX_GROUP = 32  # weights that share an exponent in MXFP4 and MXFP8
BAD_SCALE = "has a scale that is NaN or out of range. The checkpoint is damaged: download or save it again"
_NUMBER = re.compile(r"\.\d+\.")


class Companions:
    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self._tensors = tensors
        self.used: set[str] = set()
        self.columns: dict[object, int] = {}  # as read from `weight_shape`, once for each kind of weight

    def find(self, *names: str) -> StoredTensor | None:
        """The first of these that is stored."""
        return next(filter(None, map(self._tensors.get, names)), None)

    def take(self, *names: str) -> StoredTensor | None:
        """The first of these that is stored, which then counts as used."""
        for name in names:
            if tensor := self._tensors.get(name):
                self.used.add(name)
                return tensor
        return None

    def require(self, codes: StoredTensor, *names: str) -> StoredTensor:
        if tensor := self.take(*names):
            return tensor
        raise InputError(f"{names[0]} is missing, and {codes.name} needs it. Check that every shard is there.")

    def find_scale(self, name: str) -> StoredTensor | None:
        return self.find(*_scale_names(name))

    def take_scale(self, name: str) -> StoredTensor | None:
        return self.take(*_scale_names(name))

    def take_column_groups(self, name: str, columns: int, codes: StoredTensor) -> StoredTensor | None:
        """Take a `g_idx` tensor, which names each column's group, if there is one."""
        if column_groups := self.take(name):
            expect(column_groups, ("I32", "I64"), (columns,), codes)
        return column_groups


def _scale_names(name: str) -> tuple[str, ...]:
    """The scale of the weight `name`, as any producer calls it."""
    module = name.removesuffix(".weight")
    return (
        f"{name}_scale_inv",
        f"{name}_scale",
        f"{module}.scale",
        f"{module}.weight_scale_inv",
        f"{module}.weight_scale",
        f"{module}_weight_scale",
        f"{module.partition('.shard_')[0]}.weight_scale",  # one for all shards of an n-gram table
    )


def kind_of(name: str) -> str:
    """What the same tensor of every layer and expert has in common."""
    return _NUMBER.sub(".", name)


def expect(tensor: StoredTensor, dtypes: Collection[str], shape: Shape, codes: StoredTensor) -> None:
    if tensor.dtype not in dtypes or tensor.shape != shape:
        raise mismatch(tensor, codes, f"{' or '.join(dtypes)} {list(shape)}")


def expect_one_per_matrix(factors: StoredTensor, codes: StoredTensor) -> None:
    """One float for all matrices together will do too."""
    if factors.dtype not in SCALE_DTYPES or prod(factors.shape) not in (1, prod(codes.shape[:-2])):
        raise mismatch(factors, codes, "one float per matrix")


def mismatch(tensor: StoredTensor, codes: StoredTensor, needed: str) -> InputError:
    return InputError(
        f"{tensor.name} is {tensor.dtype} {list(tensor.shape)}, but {codes.name} {list(codes.shape)} needs {needed}. "
        "Check that quantization_config in config.json belongs to these weights."
    )


def read_codes(codes: StoredTensor, start: int, stop: int, scratch: Scratch) -> Array:
    """Rows of FP8 or int8 codes as F32, also where they were cast to floats."""
    from convert.kernels.decode import from_e4m3, from_e5m2, from_integers
    from convert.kernels.floats import to_f32

    rows = codes.rows(start, stop, scratch)
    values = scratch.empty(rows.shape, F32)
    kernel = {"F8_E4M3": from_e4m3, "F8_E5M2": from_e5m2, "I8": from_integers}.get(codes.dtype, to_f32)
    kernel(rows.reshape(-1), values.reshape(-1))
    return values


def read_scales(scales: StoredTensor, start: int, stop: int, scratch: Scratch) -> Array:
    """Rows of a scale tensor as F32."""
    from convert.kernels.decode import from_e4m3
    from convert.kernels.floats import widened

    rows = scales.rows(start, stop, scratch)
    if scales.dtype in SCALE_DTYPES:
        return widened(rows, scratch)
    out = scratch.empty(rows.shape, F32)
    if scales.dtype == "F8_E4M3":
        from_e4m3(rows.reshape(-1), out.reshape(-1))
        return out
    # An exponent byte is F32's exponent field, except that 0 means 2^-127. 255, NaN, becomes infinity.
    bits = np.left_shift(rows, 23, out=out.view(np.uint32), dtype=np.uint32)
    np.maximum(bits, 1 << 22, out=bits)
    return out


def apply_scales(
    values: Array, scales: Array, group: int, zeros: Array | float = 0, rows: Array | None = None
) -> Array:
    """(values - zeros) * scales, in place. Row r uses row `rows[r]` of the scales, by default its own."""
    from convert.kernels.decode import scale_groups

    zeros = np.full(scales.shape, zeros, F32)
    scale_groups(values, scales, zeros, np.arange(len(values)) if rows is None else rows, group)
    return values


def apply_group_scales(
    values: Array, scales: Array, zeros: Array | float, group: int, column_groups: StoredTensor | None, scratch: Scratch
) -> Array:
    """Columns form consecutive groups, unless a `g_idx` tensor assigns them, as under GPTQ's act-order."""
    from convert.kernels.decode import scale_columns

    if column_groups is None:
        return apply_scales(values, scales, group, zeros)
    groups = column_groups.rows(0, 1, scratch)[0]
    are_consecutive = (groups == np.arange(len(groups)) // group).all()
    if are_consecutive:
        return apply_scales(values, scales, group, zeros)
    if groups.min() < 0 or groups.max() >= scales.shape[1]:
        raise InputError(f"{column_groups.name} names a group that has no scale. Download or quantise the model again.")
    scale_columns(values, scales, np.full(scales.shape, zeros, F32), groups.astype(np.int32))
    return values


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)
