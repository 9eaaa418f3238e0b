"""The tensors of a GGUF file as weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import gcd, prod

import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.repack import Shape, Source
from convert.arrays import BF16, F16, F32, Array, Scratch
from convert.containers.gguf_decoding import decode, is_finite
from convert.containers.gguf_file import GgufTensor
from convert.containers.gguf_model import read_raw_rows
from convert.containers.stored import StoredTensor
from convert.rows.ranges import CHUNK_WEIGHTS
from convert.sources.weights import Blocks, Weight
from convert.tensor_types import F8_E4M3, block_size, row_size

_MOST_MATRICES = 2**12  # more than any model has experts or heads
_PIECE = 2**16
_PLAIN_DTYPES: dict[Type, np.dtype[np.generic]] = {Type.BF16: BF16, Type.F16: F16, Type.F32: F32}
_TYPES_WITH_SCALES = (Type.NVFP4, F8_E4M3)


@dataclass(frozen=True, slots=True)
class GgufWeight(Weight):
    """`stored` is the tensor's bytes, in rows that are handy to work on. They need not be the tensor's own rows."""

    type: Type
    listed_shape: Shape  # as the header has it
    handy_shape: Shape
    scale: GgufTensor | None = None  # what llama.cpp multiplies each matrix by

    @property
    def shape(self) -> Shape:
        return self.handy_shape

    @property
    def format(self) -> str:
        return self.type.name

    @property
    def exact_type(self) -> Type:
        return self.type

    @property
    def source(self) -> Source:
        return Source(self.stored.name, self.handy_shape)

    def blocks(self, start: int, stop: int, scratch: Scratch) -> Blocks:
        raw = self.stored.rows(start, stop, scratch)
        return Blocks(raw, is_finite=is_finite(raw, self.type))

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        raw = self.stored.rows(start, stop, scratch)
        if self.type in _PLAIN_DTYPES:
            return raw.view(_PLAIN_DTYPES[self.type])
        with np.errstate(all="ignore"):  # the encoder reports what is not finite
            values = np.ascontiguousarray(decode(raw, self.type), F32)
            if self.scale:
                factors = read_raw_rows(self.scale, range(prod(self.scale.shape[:-1]))).view(F32).ravel()
                rows_per_factor = prod(self.handy_shape[:-1]) // len(factors)
                values *= factors[np.arange(start, stop) // rows_per_factor, None]
        return values


def weights_of(tensors: Mapping[str, GgufTensor], own_scales: Collection[str]) -> dict[str, GgufWeight]:
    """`own_scales` are the endings of `.scale` tensors that are weights themselves, and stay beside any type."""
    weights = {}
    for name, tensor in tensors.items():
        shape = _handy_shape(tensor)
        in_bytes = (*shape[:-1], row_size(tensor.type, shape[-1]))
        stored = StoredTensor(name, "U8", in_bytes, tensor.file, tensor.offset)
        weights[name] = GgufWeight(stored, tensor.type, tensor.shape, shape, _scale_of(tensor, tensors, own_scales))
    return weights


def _handy_shape(tensor: GgufTensor) -> Shape:
    """Work is done in whole rows within one matrix, so huge rows are cut, and countless small matrices joined."""
    if not tensor.size:
        return tensor.shape
    columns = tensor.shape[-1]
    if columns > CHUNK_WEIGHTS:
        columns = max(gcd(columns, _PIECE), block_size(tensor.type))
    elif prod(tensor.shape[:-2]) <= _MOST_MATRICES:
        return tensor.shape
    return prod(tensor.shape) // columns, columns


def _scale_of(tensor: GgufTensor, tensors: Mapping[str, GgufTensor], own_scales: Collection[str]) -> GgufTensor | None:
    scale = tensors.get(f"{tensor.name.removesuffix('.weight')}.scale")
    if tensor.type not in _TYPES_WITH_SCALES or not scale or scale.name.endswith(tuple(own_scales)):
        return None
    has_one_per_matrix = prod(scale.shape) in (1, prod(tensor.shape[:-2]))
    return scale if scale.type == Type.F32 and has_one_per_matrix else None
