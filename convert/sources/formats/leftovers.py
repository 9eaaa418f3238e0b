"""Scales and other companions that no codes have claimed: stale ones, those of cast codes, and those of inputs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import prod

import numpy as np

from convert.arrays import F32, Array, Scratch, as_f32
from convert.containers.stored import DTYPES, StoredTensor, read_bytes
from convert.errors import InputError
from convert.remarks import Remarks
from convert.sources.formats import bitsandbytes, scaled
from convert.sources.formats.companions import EXPONENT_DTYPES, SCALE_DTYPES, Companions, expect, read_scales
from convert.sources.formats.settings import Settings
from convert.sources.weights import FLOAT_DTYPES, Weight, WrappedWeight

_RUN_TIME_SCALES = re.compile(
    r"[._]((input|output|activation|k|v|q|kv|prob)_(global_)?(scale|zero_point)|input_scale_ub"
    r"|(input|output|[qkv]_bmm)_quantizer\._amax)$"
)
# What follows the name of a weight, or of its module.
_COMPANION = re.compile(
    r"(_(scale(_inv|_2|s)?|global_scale|zero_point|zp|g_idx|shape|format|amax)"
    r"|\.(scales?|biases|global_scale|qzeros|zeros|g_idx|SCB|amax|(nested_)?(absmax|quant_map)|quant_state\.\w+)"
    r"|[._]weight_quantizer\._?(amax|global_amax|scale))$"
)
_WEIGHTS = (".weight", ".weight_packed", ".qweight")  # most names, which need no search
_SAMPLE, _LONGEST_SAMPLE = 4096, 2**20
_SAMPLED_MATRICES = 16
_LEAST_PEAK_OF_CODES = 32
_LARGEST_E4M3 = 448


def is_companion(name: str) -> bool:
    return not name.endswith(_WEIGHTS) and bool(_COMPANION.search(name))


def settle(
    tensors: Mapping[str, StoredTensor], companions: Companions, settings: Settings, remarks: Remarks
) -> dict[str, Weight]:
    """Leave out those that change nothing. Returns the weights whose floats turn out to be codes still."""
    rest = [name for name in tensors if name not in companions.used and not name.endswith(_WEIGHTS)]
    run_time = {name for name in rest if _RUN_TIME_SCALES.search(name)}
    owners = {name: owner for name in rest if name not in run_time and (owner := _float_owner(name, tensors))}
    weights: dict[str, Weight] = {}
    for name in dict.fromkeys(owners.values()):
        if name not in companions.used and (weight := _cast_codes(name, tensors[name], companions, settings)):
            weights[name] = weight
            companions.used.add(name)
    if weights:
        remarks.warn(
            f"{len(weights):,} weights, such as {min(weights)}, are 8-bit codes that were cast to floats without their "
            "scales, so the scales are applied now; a program that loads them as plain floats computes something else"
        )
    stale = {name for name in owners if name not in companions.used}
    if settings.rounds_to_four_bits:
        _refuse_unrounded([owners[name] for name in owners if name in stale], tensors)
    for names, kind in ((run_time, "scales of activations and caches"), (stale, "scales left beside float weights")):
        if names:
            remarks.note(f"left out {len(names):,} tensors ({kind}), such as {min(names)}")
        companions.used |= names
    return weights


@dataclass(frozen=True, slots=True)
class _SmoothedWeight(WrappedWeight):
    """ModelOpt's AWQ and SmoothQuant multiply a layer's input by a vector, which is the same as scaling its columns."""

    factors: StoredTensor

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        values = self.base.f32_rows(start, stop, scratch)
        with np.errstate(all="ignore"):  # the encoder reports what is not finite
            values *= read_scales(self.factors, 0, 1, scratch)
        return values


def fold_input_scales(weights: dict[str, Weight], tensors: Mapping[str, StoredTensor], companions: Companions) -> None:
    """Fold each `pre_quant_scale` into its weight, which must be among the quantised `weights`."""
    for name, factors in tensors.items():
        if not name.endswith("pre_quant_scale"):
            continue
        owner = name.rpartition(".")[0].removesuffix(".input_quantizer") + ".weight"
        if owner not in weights:
            raise InputError(
                f"{factors.name} scales the input of a layer that is not quantised, and it cannot be told whether "
                "the weight includes it. Convert the original checkpoint, or remove the tensor if the weight does."
            )
        weight = weights[owner]
        expect(factors, SCALE_DTYPES, weight.shape[-1:], weight.stored)
        weights[owner] = _SmoothedWeight(weight.stored, weight, factors)
        companions.used.add(name)


def _float_owner(name: str, tensors: Mapping[str, StoredTensor]) -> str | None:
    """The float matrix that this tensor once accompanied."""
    if match := _COMPANION.search(name):
        stem = name[: match.start()]
        for owner in (stem, f"{stem}.weight", stem.removesuffix("_weight")):
            if (weight := tensors.get(owner)) and weight.dtype in FLOAT_DTYPES and len(weight.shape) >= 2:
                return owner
    return None


def _cast_codes(name: str, floats: StoredTensor, companions: Companions, settings: Settings) -> Weight | None:
    """The weight, if its values are int8 or FP8 codes that still need their scales."""
    scales = companions.find_scale(name) or companions.find(f"{name.removesuffix('.weight')}.SCB")
    if not scales or floats.dtype not in SCALE_DTYPES or scales.dtype not in (*SCALE_DTYPES, *EXPONENT_DTYPES):
        return None
    values = _sample(floats)
    peak = np.abs(values).max(initial=0)
    is_int8 = 0 < peak <= 128 and _are_whole(values)
    # Scales that are powers of two leave FP8's three bits of fraction too, but then no value exceeds their reach.
    is_fp8 = _have_three_bits(values) and peak > max(1, _LARGEST_E4M3 * float(_sample(scales).max(initial=0)))
    if not is_int8 and not is_fp8:
        return None
    if settings.refusal:
        raise InputError(f"{floats.name} holds codes, though as {floats.dtype}: {settings.refusal}")
    llm_int8 = bitsandbytes.assemble_8bit(name, floats, companions, settings, was_cast=True)
    return llm_int8 or scaled.assemble(name, floats, companions, settings)


def _refuse_unrounded(names: Sequence[str], tensors: Mapping[str, StoredTensor]) -> None:
    """Fake quantisation, as after quantisation-aware training. Weights that are rounded already lose nothing."""
    for name in islice(dict.fromkeys(names), _SAMPLED_MATRICES):
        values = _sample(tensors[name])
        # A group of 32 integers has at most 16 levels, and a group of 16 at most 9 magnitudes.
        is_unrounded = len(np.unique(values[:32])) > 16 and len(np.unique(np.abs(values[:16]))) > 9
        if is_unrounded and f"{name}_g_idx" not in tensors:
            raise InputError(
                f"{tensors[name].name} holds floats that compressed-tensors rounds to 4 bits as the model runs, so "
                "the file would be another model. Save it with save_compressed=True; or, to convert the floats as "
                "they are, remove quantization_config from config.json."
            )


def refuse_codes_without_scales(tensors: Mapping[str, StoredTensor]) -> None:
    """For floats under a config that says they are quantised. Trained weights are never this large and this coarse."""
    matrices = (each for name, each in tensors.items() if "_proj" in name and len(each.shape) >= 2)
    for floats in islice((each for each in matrices if each.dtype in SCALE_DTYPES), _SAMPLED_MATRICES):
        values = _sample(floats)
        if np.abs(values).max(initial=0) >= _LEAST_PEAK_OF_CODES and (_are_whole(values) or _have_three_bits(values)):
            raise InputError(
                f"{floats.name} holds 8-bit codes that were cast to {floats.dtype}, and their scales are gone. "
                "Convert the quantised checkpoint, or dequantise it before saving."
            )


def _are_whole(values: Array) -> bool:
    return bool((values == np.rint(values)).all())


def _have_three_bits(values: Array) -> bool:
    """FP8 has at most three bits of fraction."""
    return not (values.view(np.uint32) & 0x000FFFFF).any()


def _sample(tensor: StoredTensor) -> Array:
    """The first run of values that are not all zero, as F32."""
    start, count, total = 0, _SAMPLE, prod(tensor.shape)
    while True:
        values = _values(tensor, start, min(count, total - start))
        if values.any() or start + count >= total:
            return values
        start += count
        count = min(2 * count, _LONGEST_SAMPLE)


def _values(tensor: StoredTensor, start: int, count: int) -> Array:
    """It uses no kernel, since planning does not wait for numba."""
    dtype = DTYPES[tensor.dtype]
    data = read_bytes(tensor.file, tensor.offset + start * dtype.itemsize, count * dtype.itemsize)
    values = np.frombuffer(data, dtype)
    if tensor.dtype in EXPONENT_DTYPES:  # such a byte is F32's exponent field
        return (values.astype(np.uint32) << 23).view(F32)
    return as_f32(values)
