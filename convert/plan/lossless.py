"""Tensors whose quantised codes can go into the file as they are."""

from collections.abc import Mapping
from math import prod

from gguf import GGMLQuantizationType as Type

from arch.output import Output
from arch.repack import Concat, Repacker, Reshape, Source, Take
from convert.plan.plan import PlannedTensor
from convert.sources.weights import Weight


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
