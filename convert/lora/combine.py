"""Several adapters of one base as one: by averaging their tensors, or by joining them along the rank."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from arch.repack import Concat, Repacker, Source, zeros
from convert.arrays import Array, Scratch
from convert.errors import InputError, UsageError
from convert.lora.adapter import KEY_PREFIX, Adapter, Target
from convert.rows import row_ranges
from convert.sources.weights import Weight, WrappedWeight, repacked

_PARALLEL = 0.9995  # the cosine past which the angle is too small to divide by
_TARGET_KEYS = ("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern")
_USE_CAT = "Use --method cat, which takes adapters that differ."
_ALL_MUST_SAVE = "Whole tensors can be averaged only if all adapters have them."


@dataclass(frozen=True, slots=True)
class WeightedSum(WrappedWeight):
    terms: tuple[tuple[Weight, float], ...]

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        with np.errstate(all="ignore"):  # the encoder reports what is not finite
            first, *rest = (weight.f32_rows(start, stop, scratch) * np.float32(share) for weight, share in self.terms)
            return sum(rest, first)


def weighted_sum(adapters: Sequence[Adapter], key: str, shares: Sequence[float]) -> Weight:
    terms = tuple((adapter.weights[key], share) for adapter, share in zip(adapters, shares, strict=True))
    return WeightedSum(terms[0][0].stored, terms[0][0], terms)


def require_alike(adapters: Sequence[Adapter]) -> None:
    first, *others = adapters
    for other in others:
        where = f"{first.folder} and {other.folder}"
        _require_same_tensors(first, other, first.weights.keys() | other.weights.keys(), _USE_CAT)
        theirs = {target.a.name: target for target in other.targets}
        for target in first.targets:
            twin = theirs[target.a.name]
            if (twin.name, twin.rank) != (target.name, target.rank) or not math.isclose(twin.scale, target.scale):
                raise InputError(
                    f"{where} differ in the scaling (lora_alpha, r, use_rslora) of {target.name}: "
                    f"{target.scale:g} and {twin.scale:g}. {_USE_CAT}"
                )


def _require_same_tensors(first: Adapter, other: Adapter, keys: set[str], fix: str) -> None:
    for key in sorted(keys):
        shapes = [list(each.weights[key].shape) if key in each.weights else "missing" for each in (first, other)]
        if shapes[0] != shapes[1]:
            raise InputError(f"{key} is {shapes[0]} in {first.folder}, but {shapes[1]} in {other.folder}. {fix}")


def slerp_shares(adapters: Sequence[Adapter], weights: Sequence[float]) -> list[float]:
    """Each adapter's share in a SLERP folded over all. The result lies in their span, so dot products suffice."""
    gram, basis = _dot_products(adapters), np.eye(len(adapters))
    shares, so_far = basis[0], weights[0]
    for number, weight in enumerate(weights[1:], 1):
        if weight and not so_far + weight:
            raise UsageError(f"the first {number + 1} weights sum to 0, which slerp cannot fold. Change their order.")
        t = weight / (so_far + weight) if weight else 0.0  # how far to go towards this adapter
        so_far += weight
        ours, theirs = math.sqrt(max(0, shares @ gram @ shares)), math.sqrt(gram[number, number])
        cosine = shares @ gram[number] / (ours * theirs) if ours and theirs else 1
        if abs(cosine) > _PARALLEL:
            shares = (1 - t) * shares + t * basis[number]
            continue
        angle = math.acos(cosine)
        direction = math.sin((1 - t) * angle) / ours * shares + math.sin(t * angle) / theirs * basis[number]
        shares = ((1 - t) * ours + t * theirs) / math.sin(angle) * direction
    return list(shares.tolist())


def _dot_products(adapters: Sequence[Adapter]) -> Array:
    gram, scratch = np.zeros((len(adapters), len(adapters))), Scratch()
    for key, weight in adapters[0].weights.items():
        for rows in row_ranges(weight.shape):
            scratch.release()
            pieces = [adapter.weights[key].f32_rows(rows.start, rows.stop, scratch).ravel() for adapter in adapters]
            vectors = np.array(pieces, np.float64)
            if not np.isfinite(vectors).all():
                raise InputError(f"{key} holds NaN or infinity in one of the adapters. Leave that adapter out.")
            gram += np.einsum("ik,jk->ij", vectors, vectors)
    return gram


def concatenate(
    adapters: Sequence[Adapter], shares: Sequence[float], document: Mapping[str, Any]
) -> tuple[dict[str, Weight], dict[str, Any]]:
    """The tensors and config of the adapter whose delta is the weighted mean of all. Its own scale is 1."""
    if dora := next((adapter for adapter in adapters if adapter.config.use_dora), None):
        raise InputError(f"{dora.folder} is a DoRA adapter, which is no sum of products. Use --method linear or slerp.")
    saved = {key for adapter in adapters for key in adapter.saved.values()}
    for other in adapters[1:]:
        _require_same_tensors(adapters[0], other, saved, _ALL_MUST_SAVE)
    members: dict[str, list[tuple[int, Target]]] = {}
    for number, adapter in enumerate(adapters):
        for target in adapter.targets:
            members.setdefault(target.name, []).append((number, target))
    rank = max((sum(target.rank for _, target in group) for group in members.values()), default=1)
    inputs = {f"{number}:{key}": weight for number, each in enumerate(adapters) for key, weight in each.weights.items()}
    tensors = {key: weighted_sum(adapters, key, shares) for key in sorted(saved)}
    for group in members.values():
        _require_same_layout(adapters, group)
        for key, factor in zip(_keys(group[0][1], members), _joined(group, shares, rank), strict=True):
            tensors[key] = repacked(factor, inputs)
    config = {**document, "r": rank, "lora_alpha": rank, "use_rslora": False, "rank_pattern": {}, "alpha_pattern": {}}
    if any(_targeting(adapter.document) != _targeting(document) for adapter in adapters):
        config |= dict.fromkeys(_TARGET_KEYS) | _explicit_targets(adapters)
    return tensors, config


def _require_same_layout(adapters: Sequence[Adapter], group: Sequence[tuple[int, Target]]) -> None:
    layouts = set()
    for number, target in group:
        is_transposed = target.experts > 1 and adapters[number].config.transposes_experts
        layouts.add((target.experts, target.a.shape[1], target.b.shape[0], is_transposed))
    if len(layouts) > 1:
        raise InputError(f"the adapters disagree on the shape of {group[0][1].name}. Give adapters of one base model.")


def _joined(group: Sequence[tuple[int, Target]], shares: Sequence[float], rank: int) -> tuple[Repacker, Repacker]:
    """Return A and B. Zeros fill a module that has less than the common rank."""
    first = group[0][1]
    experts, rows, columns = first.experts, first.b.shape[0], first.a.shape[1]
    rights, lefts = [], []
    for number, target in group:
        rights.append(Source(f"{number}:{target.a.name}", target.a.shape).reshape(experts, target.rank, columns))
        lefts.append(Source(f"{number}:{target.b.name}", target.b.shape).scale(shares[number] * target.scale))
    if spare := rank - sum(target.rank for _, target in group):
        rights.append(zeros(experts, spare, columns))
        lefts.append(zeros(rows, spare * experts))
    return Concat(tuple(rights), 1).reshape(experts * rank, columns), Concat(tuple(lefts), 1)


def _keys(target: Target, members: Mapping[str, object]) -> list[str]:
    """PEFT's keys for A and B. Where both of the experts' parameters have factors, down_proj's wrap the other's."""
    is_inner = target.parameter != "down_proj" and f"{target.module}.down_proj" in members
    module = KEY_PREFIX + target.module + (".base_layer" if is_inner else "")
    return [
        f"{module}.lora_embedding_{side}" if target.is_embedding else f"{module}.lora_{side}.weight" for side in "AB"
    ]


def _targeting(document: Mapping[str, Any]) -> list[object]:
    values = [document.get(key) for key in _TARGET_KEYS]
    return [sorted(map(str, value)) if isinstance(value, list) else value for value in values]


def _explicit_targets(adapters: Sequence[Adapter]) -> dict[str, list[str] | None]:
    targets = [target for adapter in adapters for target in adapter.targets]
    return {
        "target_modules": sorted({target.module for target in targets if not target.is_parameter}),
        "target_parameters": sorted({target.name for target in targets if target.is_parameter}) or None,
    }
