"""LoRA and DoRA adapters, merged into a checkpoint's weights as those are read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.matching.binding import Aliases, Mtp
from arch.repack import Repacker
from convert.arrays import Array, Scratch
from convert.errors import InputError
from convert.lora.adapter import EMBEDDING, HEAD, Adapter, Scaled, plain_name, split_prefix
from convert.lora.placement import Placement, Update, misfit, without_left_out_modules
from convert.remarks import Remarks
from convert.sources.weights import Weight, WrappedWeight, have_same_values, read_rows, shapes_of


@dataclass(frozen=True, slots=True)
class MergedWeight(WrappedWeight):
    updates: tuple[Update, ...]

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        values = self.base.f32_rows(start, stop, scratch)
        for update in self.updates:
            first, last = max(start, update.rows.start), min(stop, update.rows.stop)
            if first < last:
                _apply(update, values[first - start : last - start], first - update.rows.start, scratch)
        return values


@dataclass(frozen=True, slots=True)
class SavedWeight(WrappedWeight):
    """A whole tensor from an adapter. It leaves the choice of the output's type to the tensor that it replaces."""

    replaced: Weight

    @property
    def prefers_f16(self) -> bool:
        return self.replaced.prefers_f16


def merge_adapters(
    weights: dict[str, Weight],
    adapters: Scaled,
    family: Family[DecoderConfig],
    remarks: Remarks,
    mtp: Mtp = Mtp.KEEP,
) -> None:
    """Change `weights`. Whole tensors are replaced first; then each adapter's factors apply in turn.

    PEFT runs factors beside a tied embedding or head, and so changes only that one. The pair is then untied.
    """
    adapters = [(without_left_out_modules(each, family, weights, mtp, remarks), scale) for each, scale in adapters]
    unscaled = [adapter for adapter, _ in adapters]
    aliases = Aliases(family, shapes_of(weights))
    embedding, head = (aliases.stored_name(name) or name for name in (EMBEDDING, HEAD))
    stored = [weights[name] for name in (embedding, head) if name in weights]
    is_tied = family.config.tie_word_embeddings and _are_one_tensor(stored, unscaled)
    if is_tied:
        weights[head] = weights[embedding] = stored[0]
    if any(adapter.saved for adapter in unscaled):
        _replace_saved(weights, unscaled, family, {embedding, head} if is_tied else set())
    placement = Placement(family, shapes_of(weights))
    updates: dict[str, list[Update]] = {}
    for adapter, strength in adapters:
        for update in placement.updates(adapter):
            if strength:
                updates.setdefault(update.rows.weight, []).append(replace(update, strength=strength))
        if strength != 1 and adapter.config.modules_to_save:
            remarks.note(f"the modules that {adapter.folder} saves whole are not scaled by {strength:g}")
    for name, listed in updates.items():
        weights[name] = MergedWeight(weights[name].stored, weights[name], tuple(listed))
    if is_tied and weights[head] is weights[embedding]:
        del weights[head]
    elif is_tied:
        remarks.note("an adapter changes the tied embedding or output head, so the file holds each on its own")


def resized_config(config: Mapping[str, Any], adapters: Sequence[Adapter]) -> dict[str, Any]:
    """The config with the vocabulary size of any embedding that an adapter brings."""
    sizes = [
        adapter.weights[key].shape[0]
        for adapter in adapters
        for name, key in adapter.saved.items()
        if plain_name(name) in (EMBEDDING, HEAD)
    ]
    text = config.get("text_config")
    # A head without the embedding's padding has not been resized.
    unpadded = (text if isinstance(text, dict) else config).get("unpadded_vocab_size")
    sizes = [size for size in sizes if size != unpadded]
    change = {"vocab_size": sizes[-1]} if sizes else {}
    return {**config, "text_config": {**text, **change}} if isinstance(text, dict) else {**config, **change}


def _are_one_tensor(stored: Sequence[Weight], adapters: Sequence[Adapter]) -> bool:
    """Where both of a tied pair are stored, transformers ties them only if they are equal."""
    # Comparing them takes time, and matters only where one is replaced.
    is_replaced = any(plain_name(name) in (EMBEDDING, HEAD) for each in adapters for name in each.saved)
    return len(stored) == 1 or (len(stored) == 2 and is_replaced and have_same_values(*stored))


def is_trained_whole(adapter: Adapter, name: str) -> bool:
    """Whether modules_to_save names a saved tensor. PEFT also saves copies of embeddings that it has not trained."""
    return any(f".{split_prefix(module)[1]}." in f".{name}" for module in adapter.config.modules_to_save)


def _replace_saved(
    weights: dict[str, Weight], adapters: Sequence[Adapter], family: Family[DecoderConfig], tied: set[str]
) -> None:
    placement = Placement(family, shapes_of(weights))
    trained_by: dict[str, Adapter] = {}
    for adapter in adapters:
        for name, key in adapter.saved.items():
            stored = placement.stored(name)
            if stored is None:
                raise misfit(adapter, key, "is not in the base's text model")
            is_trained = is_trained_whole(adapter, name)
            if stored in trained_by and is_trained:
                raise InputError(
                    f"{trained_by[stored].folder} and {adapter.folder} both replace {stored}. "
                    "Combine them with lora-merge first."
                )
            if stored in trained_by:
                continue
            saved = SavedWeight(adapter.weights[key].stored, adapter.weights[key], weights[stored])
            weights[stored] = saved
            if is_trained:
                trained_by[stored] = adapter
            if stored in tied and (not is_trained or adapter.config.ensure_weight_tying):
                weights |= dict.fromkeys(tied - trained_by.keys(), saved)


def _apply(update: Update, values: Array, first_row: int, scratch: Scratch) -> None:
    """LoRA adds scale * B @ A. DoRA (weight-decomposed LoRA) then gives each row the length that it has learnt."""
    from convert.kernels.floats import add_product, widened

    def read(factor: Repacker, start: int, count: int) -> Array:
        return widened(read_rows(factor, update.weights, start, start + count, scratch), scratch)

    left = read(update.left, first_row, len(values))
    right = read(update.right, 0, update.right.shape[0])
    if update.magnitude is None:
        add_product(values, left, right, np.float32(update.scale * update.strength))
        return
    adapted = values.copy()
    add_product(adapted, left, right, np.float32(update.scale))
    magnitudes = read(update.magnitude, 0, 1)[0, first_row : first_row + len(values)]
    with np.errstate(all="ignore"):  # the encoder reports what is not finite
        adapted *= (update.strength * magnitudes / np.linalg.norm(adapted, axis=1))[:, None]
        values *= 1 - update.strength
        values += adapted
