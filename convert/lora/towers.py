"""The factors that adapters have on a vision tower."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path

from arch.repack import Shape, Source
from arch.towers.tower import AnyTower
from convert.errors import InputError
from convert.lora.adapter import Adapter, Scaled, Target, read_adapters
from convert.lora.merge import MergedWeight, SavedWeight
from convert.lora.placement import Update, misfit
from convert.remarks import Remarks
from convert.sources.checkpoint import Checkpoint
from convert.sources.expert_matrices import Rows
from convert.sources.weights import PlainWeight, Weight, repacked, restored, shapes_of


def read_tower_adapters(
    checkpoint: Checkpoint, given: Sequence[tuple[Path, float]], tower: AnyTower, remarks: Remarks
) -> Scaled:
    """The adapters with only what they have on the tower, which may be nothing."""

    def on_the_tower(weights: Mapping[str, Weight]) -> dict[str, Weight]:
        return {key: _as_a_matrix(key, weight) for key, weight in weights.items() if tower.plain_name(key)}

    return read_adapters(checkpoint, given, remarks, select=on_the_tower)


def _as_a_matrix(key: str, weight: Weight) -> Weight:
    """A convolution's factors work as those of a matrix with a row for each output channel."""
    if ".lora_magnitude_vector" in key or not weight.shape:
        return PlainWeight(replace(weight.stored, shape=(prod(weight.shape),)))
    if ".lora_" in key and len(weight.shape) > 2:
        return _reshaped(weight, (weight.shape[0], prod(weight.shape[1:])))
    return weight


def restore_and_merge(weights: Mapping[str, Weight], tower: AnyTower, adapters: Scaled) -> dict[str, Weight]:
    """The weights as transformers holds them. An adapter may know them so, or as the checkpoint stores them."""
    repackers = tower.restore(shapes_of(weights))
    rearranged = {source.name for repacker in repackers.values() for source in repacker.sources()}
    merged = dict(weights)
    for adapter, strength in adapters:
        _merge(merged, tower, adapter, strength, lambda name: name in rearranged)
    merged = restored(merged, repackers)
    for adapter, strength in adapters:
        _merge(merged, tower, adapter, strength, lambda name: name not in rearranged)
    return merged


def _merge(
    weights: dict[str, Weight], tower: AnyTower, adapter: Adapter, strength: float, is_due: Callable[[str], bool]
) -> None:
    """Apply those of the adapter's tensors whose plain names `is_due` accepts."""

    def due(name: str) -> str | None:
        plain = tower.plain_name(name) or name
        if not is_due(plain):
            return None
        if plain not in weights:
            raise misfit(adapter, name, "is not in the base's tower")
        return plain

    for name, key in adapter.saved.items():
        if plain := due(name):
            if isinstance(weights[plain], SavedWeight | MergedWeight):
                raise InputError(
                    f"{adapter.folder} replaces {name}, which an earlier adapter changes. Combine them with "
                    "lora-merge first."
                )
            weights[plain] = SavedWeight(adapter.weights[key].stored, adapter.weights[key], weights[plain])
    for target in adapter.targets:
        if plain := due(target.name):
            weights[plain] = _updated(weights[plain], adapter, target, strength)


def _updated(weight: Weight, adapter: Adapter, target: Target, strength: float) -> Weight:
    left, right = target.factors(0, flip=target.is_embedding)
    # A's stored shape tells the order of a convolution's axes.
    inputs = right.shape[1:] if target.is_embedding else adapter.weights[target.a.name].stored.shape[1:]
    has_fitting_magnitude = not target.magnitude or (
        target.magnitude.shape == left.shape[:1] and not target.is_embedding
    )
    if (left.shape[0], *inputs) != weight.shape or not has_fitting_magnitude:
        raise misfit(adapter, target.name, f"does not fit a tensor of {list(weight.shape)}")
    rows = Rows(target.name, 0, weight.shape[0])
    update = Update(rows, left, right, target.scale, target.magnitude, adapter.weights, strength)
    matrix = _reshaped(weight, (left.shape[0], right.shape[1]))
    return _reshaped(MergedWeight(weight.stored, matrix, (update,)), weight.shape)


def _reshaped(weight: Weight, shape: Shape) -> Weight:
    return weight if shape == weight.shape else repacked(Source("", weight.shape).reshape(*shape), {"": weight})
