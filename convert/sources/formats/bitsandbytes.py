"""bitsandbytes: NF4 and FP4, whose blocks run over the flattened tensor, and LLM.int8."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from arch.repack import Shape
from convert.arrays import BF16, F16, F32, Array, Scratch
from convert.containers.stored import StoredTensor, read_bytes
from convert.errors import InputError, UnwritableValueError
from convert.sources.formats.companions import (
    BAD_SCALE,
    SCALE_DTYPES,
    Companions,
    apply_scales,
    ceil_div,
    expect,
    kind_of,
    read_codes,
    read_scales,
)
from convert.sources.formats.settings import Settings, unreadable
from convert.sources.weights import FLOAT_DTYPES, Weight

_STATE = ".quant_state.bitsandbytes__"
_MAX_STATE_BYTES = 4096
_INT8_SCALE = np.float32(1 / 127)
_SAVE_AGAIN = "Save the model again with save_pretrained, or convert the unquantised model."


class _State(BaseModel):
    """The JSON in a `quant_state` tensor."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    quant_type: Literal["nf4", "fp4"]
    shape: Annotated[tuple[Annotated[int, Field(gt=0, lt=2**40)], ...], Field(min_length=1, max_length=4)]
    blocksize: Annotated[int, Field(gt=0, le=2**16, multiple_of=32)]
    dtype: Literal["bfloat16", "float16", "float32"]
    nested_blocksize: Annotated[int, Field(gt=0, le=2**16)] = 256
    nested_offset: Annotated[float, Field(ge=-3e38, le=3e38)] | None = None

    @property
    def layout(self) -> tuple[Shape, int, int | None]:
        return self.shape, self.blocksize, None if self.nested_offset is None else self.nested_blocksize


@dataclass(frozen=True, slots=True)
class FourBitWeight(Weight):
    """Two codes a byte, the higher nibble first. A code picks a level, which its block's `absmax` multiplies."""

    state: StoredTensor
    planned: _State  # that of the first weight of its kind
    levels: StoredTensor
    absmax: StoredTensor
    nested: tuple[StoredTensor, StoredTensor] | None  # the levels and absmax of `absmax`, if that is quantised too

    @property
    def shape(self) -> Shape:
        return self.planned.shape

    @property
    def format(self) -> str:
        return self.planned.quant_type.upper()

    @property
    def prefers_f16(self) -> bool:
        return self.planned.dtype == "float16"

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        from convert.kernels.decode import look_up_pairs

        state, columns = _read_state(self.state), self.shape[-1]
        if state.layout != self.planned.layout:
            raise InputError(f"{self.state.name} does not describe {self.stored.name}. {_SAVE_AGAIN}")
        size = state.blocksize
        first, last = start * columns // size, ceil_div(stop * columns, size)
        pairs = scratch.empty(((last - first) * size // 2,), np.uint8)
        offset = first * size // 2
        self.stored.file.read_into(pairs[: self.stored.size - offset].data, self.stored.offset + offset)
        tables = self._tables(self._absmax(first, last, state, scratch), state, scratch)
        values = scratch.empty((2 * len(pairs),), tables.dtype)
        look_up_pairs(pairs, tables, size, values)
        return values[start * columns - first * size : stop * columns - first * size].reshape(-1, columns)

    def _absmax(self, first: int, last: int, state: _State, scratch: Scratch) -> Array:
        from convert.kernels.decode import from_nested

        if self.nested is None:
            return read_scales(self.absmax, first, last, scratch).reshape(-1)
        levels, outer = self.nested
        size = state.nested_blocksize
        codes = self.absmax.rows(first, last, scratch).reshape(-1)
        scales = read_scales(outer, first // size, ceil_div(last, size), scratch).reshape(-1)
        absmax = scratch.empty(codes.shape, F32)
        from_nested(codes, _read_levels(levels), scales, size, first % size, np.float32(state.nested_offset), absmax)
        return absmax

    def _tables(self, absmax: Array, state: _State, scratch: Scratch) -> Array:
        """Each block's 16 values, rounded as the library rounds them: to the dtype that was quantised."""
        from convert.kernels import floats
        from convert.kernels.decode import scale_levels

        if not np.isfinite(floats.peak(absmax)):
            raise UnwritableValueError(BAD_SCALE)
        tables = scratch.empty((16 * len(absmax),), F32)
        scale_levels(_read_levels(self.levels), absmax, tables)
        if state.dtype == "float32":
            return tables
        rounded = scratch.empty(tables.shape, BF16 if state.dtype == "bfloat16" else F16)
        (floats.to_bf16 if rounded.dtype == BF16 else floats.to_f16)(tables, rounded)
        return rounded


@dataclass(frozen=True, slots=True)
class LlmInt8Weight(Weight):
    peaks: StoredTensor  # of each row
    layout: StoredTensor | None

    format = "int8"
    prefers_f16 = True  # the library quantises from F16

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        if self.layout and any(read_bytes(self.layout.file, self.layout.offset, self.layout.size)):
            raise InputError(f"{self.layout.name} is not 0: {unreadable('LLM.int8 in the tiled layout of a GPU')}")
        values = read_codes(self.stored, start, stop, scratch)
        apply_scales(values, read_scales(self.peaks, start, stop, scratch), self.shape[-1])
        values *= _INT8_SCALE
        return values


@lru_cache(maxsize=64)
def _read_state(tensor: StoredTensor) -> _State:
    problem = "it is not a short text"
    if tensor.dtype == "U8" and tensor.size <= _MAX_STATE_BYTES:
        try:
            return _State.model_validate_json(read_bytes(tensor.file, tensor.offset, tensor.size))
        except ValidationError as error:
            first = error.errors()[0]
            problem = ": ".join([*map(str, first["loc"][:1]), first["msg"]])
    raise InputError(f"{tensor.name} is damaged ({problem}). {_SAVE_AGAIN}")


@lru_cache(maxsize=64)
def _read_levels(tensor: StoredTensor) -> Array:
    levels: Array = tensor.rows(0, 1, Scratch())[0]
    if not (np.abs(levels) <= 1).all():
        raise InputError(f"{tensor.name} is damaged (a level is not between -1 and 1). {_SAVE_AGAIN}")
    return levels


def assemble_4bit(tensors: Mapping[str, StoredTensor], companions: Companions, settings: Settings) -> dict[str, Weight]:
    """Every 4-bit weight. The dtype of the codes says nothing, since FSDP has them stored as floats."""
    states = {name.partition(_STATE)[0]: name for name in tensors if _STATE in name}
    if not states and settings.method != "bitsandbytes":
        return {}
    # A read for each weight would be slow, above all from the Hub. The others are compared when they are decoded.
    by_kind: dict[object, _State] = {}
    weights: dict[str, Weight] = {}
    for name, codes in tensors.items():
        is_column = len(codes.shape) == 2 and codes.shape[0] > 1 and codes.shape[1] == 1
        if name not in states:
            if is_column and (codes.dtype == "U8" or name.endswith(".weight")):
                raise InputError(
                    f"{codes.name} holds the 4-bit codes of bitsandbytes, but its quant_state is missing. {_SAVE_AGAIN}"
                )
        elif is_column or codes.dtype not in FLOAT_DTYPES or len(codes.shape) < 2:  # or else it is dequantised
            state, absmax = companions.require(codes, states[name]), companions.require(codes, f"{name}.absmax")
            kind = (kind_of(states[name]), codes.size, absmax.dtype, absmax.shape)
            if kind not in by_kind:
                by_kind[kind] = _read_state(state)
            weights[name] = _four_bit(name, codes, state, by_kind[kind], absmax, companions)
            companions.used.add(name)
    return weights


def _four_bit(
    name: str, codes: StoredTensor, state: StoredTensor, planned: _State, absmax: StoredTensor, companions: Companions
) -> FourBitWeight:
    count = prod(planned.shape)
    if codes.size != ceil_div(count, 2):
        raise InputError(
            f"{codes.name} has {codes.size:,} bytes, but by {state.name} it holds {list(planned.shape)} in 4 bits. "
            f"It may have been cast, or be one rank's slice. {_SAVE_AGAIN}"
        )
    blocks = ceil_div(count, planned.blocksize)
    levels = companions.require(codes, f"{name}.quant_map")
    expect(levels, ("F32",), (16,), codes)
    expect(absmax, SCALE_DTYPES if planned.nested_offset is None else ("U8",), (blocks,), codes)
    nested = None
    if planned.nested_offset is not None:
        outer_levels, outer = (companions.require(codes, f"{name}.nested_{part}") for part in ("quant_map", "absmax"))
        expect(outer_levels, ("F32",), (256,), codes)
        expect(outer, SCALE_DTYPES, (ceil_div(blocks, planned.nested_blocksize),), codes)
        nested = outer_levels, _as_column(outer)
    return FourBitWeight(codes, state, planned, levels, _as_column(absmax), nested)


def assemble_8bit(
    name: str, codes: StoredTensor, companions: Companions, settings: Settings, *, was_cast: bool = False
) -> Weight | None:
    module = name.removesuffix(".weight")
    is_expected = codes.dtype == "I8" and settings.method == "bitsandbytes" and not companions.find_scale(name)
    has_peaks = (was_cast or codes.dtype == "I8") and companions.find(f"{module}.SCB")
    if not is_expected and not has_peaks:
        return None
    peaks = companions.require(codes, f"{module}.SCB")
    expect(peaks, SCALE_DTYPES, (prod(codes.shape[:-1]),), codes)
    if layout := companions.take(f"{module}.weight_format"):
        expect(layout, (layout.dtype,), (1,) * len(layout.shape), codes)
    return LlmInt8Weight(codes, _as_column(peaks), layout)


def _as_column(vector: StoredTensor) -> StoredTensor:
    return replace(vector, shape=(*vector.shape, 1))
