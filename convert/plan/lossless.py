"""Tensors whose quantised codes can go into the file as they are."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from math import prod

from gguf import GGMLQuantizationType as Type

from arch.base.output import Output
from arch.ollama import IGNORING_NVFP4_SCALES
from arch.repack import Concat, Repacker, Reshape, Source, Take
from convert.plan.plan import PlannedTensor
from convert.remarks import Remarks
from convert.sources.weights import Weight
from convert.tensor_types import bits_per_weight
from convert.units import format_size


def repack_losslessly(output: Output, weights: Mapping[str, Weight]) -> list[PlannedTensor]:
    """The tensor with its codes kept, and any `.scale` that it needs. The list is empty if it must be decoded."""
    sources = output.repacker.sources()
    types = {weights[source.name].exact_type for source in sources}
    type_ = types.pop() if len(types) == 1 else None
    if type_ is None or not all(map(_moves_whole_rows, output.repacker.walk())):
        return []
    tensor = PlannedTensor(output.name, type_, output.repacker, is_lossless=True)
    factors = _factors({source.name: weights[source.name] for source in sources})
    if not factors:
        return [tensor]
    if not output.takes_scale or not _has_one_factor_per_matrix(tensor, factors):
        return []
    stem = output.name.removesuffix(".weight")
    scale = Concat(tuple(Source(name, factor.shape) for name, factor in factors.items()))
    return [tensor, PlannedTensor(f"{stem}.scale", Type.F32, scale)]


def with_scale_factors(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """The weights, and those that `.scale` tensors are made from."""
    return {**weights, **_factors(weights)}


def _factors(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    return {f"{name}:factor": factor for name, weight in weights.items() if (factor := weight.block_factor)}


def _moves_whole_rows(step: Repacker) -> bool:
    if isinstance(step, Reshape):
        return step.shape[-1] == step.of.shape[-1]
    if isinstance(step, Take | Concat):
        return step.axis < len(step.shape) - 1
    return isinstance(step, Source)


def _has_one_factor_per_matrix(tensor: PlannedTensor, factors: Mapping[str, Weight]) -> bool:
    return sum(factor.shape[0] for factor in factors.values()) == prod(tensor.shape[:-2])


# Notes on weights that the file can hold exactly as the checkpoint stores them.

NVFP4_CAVEAT = (
    "some runtimes load NVFP4 but ignore the experts' scales, and answer wrongly without an error: llama.cpp b9222 "
    "does for many architectures, and the Ollama of August 2026 for "
    f"{', '.join(IGNORING_NVFP4_SCALES[:-1])} and {IGNORING_NVFP4_SCALES[-1]}"
)
# Beside `auto`, which leaves all other weights at 16 bits.
_KEEPING_OUTTYPES = {Type.MXFP4: "mxfp4_moe", Type.Q4_0: "q4_0"}


def report_kept(tensors: Sequence[PlannedTensor], remarks: Remarks) -> Type | None:
    """Note the tensors that are repacked, and return the commonest type among them."""
    counts = Counter(tensor.type for tensor in tensors if tensor.is_lossless)
    for type_, count in counts.items():
        remarks.note(
            f"{count} tensors are repacked to {type_.name} losslessly, without passing through floats; "
            "for a file to give to llama-quantize, use --outtype bf16"
        )
    if Type.NVFP4 in counts:
        remarks.note(f"{NVFP4_CAVEAT}. Use a current llama.cpp, or dequantise it with another --outtype, such as q8_0")
    return counts.most_common(1)[0][0] if counts else None


def report_needless_loss(
    outtype: str, tensors: Sequence[PlannedTensor], tensors_as: Callable[[str], list[PlannedTensor]], remarks: Remarks
) -> None:
    """Say where quantising again saves nothing. `tensors_as` plans the same model with another outtype."""
    encoded = {each.name: each for each in tensors if not each.is_lossless and bits_per_weight(each.type) < 16}
    if not encoded:
        return
    automatic = tensors_as("auto")
    keepable = [each for each in automatic if each.is_lossless and each.name in encoded]
    for type_ in dict.fromkeys(each.type for each in keepable):
        exact = [each for each in keepable if each.type == type_]
        if _size([encoded[each.name] for each in exact]) < _size(exact):
            continue
        ways = f"{format_size(_size(automatic))} with --outtype auto"
        if (other := _KEEPING_OUTTYPES.get(type_)) and other != outtype:
            ways += f" or {format_size(_size(tensors_as(other)))} with --outtype {other}"
        remarks.note(
            f"{len(exact)} tensors that {type_.name} holds exactly are quantised again, which loses precision and "
            f"saves no space: the weights take {format_size(_size(tensors))} as {outtype}, and with those kept {ways}"
        )


def _size(tensors: Sequence[PlannedTensor]) -> int:
    return sum(tensor.size for tensor in tensors)
