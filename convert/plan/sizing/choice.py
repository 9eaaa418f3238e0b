"""From a wish for a size to an output whose every type is chosen."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.containers.gguf_file import alignment_of
from convert.containers.gguf_packing import aligned
from convert.containers.imatrix import Imatrix
from convert.errors import UnwritableValueError, UsageError
from convert.model.model import Loaded
from convert.plan.build import build_plan
from convert.plan.importance import entry_for
from convert.plan.plan import Plan, PlannedTensor
from convert.plan.presets import Proportions, is_left_unquantised, is_q8_0_or_better
from convert.plan.sizing.knapsack import Options, cheapest_choice
from convert.plan.sizing.sampling import read_sample, relative_errors
from convert.plan.sizing.sensitivity import sensitivities_of
from convert.plan.types import free_matrices
from convert.remarks import Remarks
from convert.specs import OutputSpec
from convert.tensor_types import ENCODABLE, FLOAT_TYPES, bits_per_weight, block_size, facts_of
from convert.units import format_size

_QUANTISED = tuple(type_ for type_ in ENCODABLE if type_ not in FLOAT_TYPES)
_ROOM_FOR_EDITS = 2**16  # bytes, so that a longer chat template does not take the file past its size
_LEAST_BITS_BESIDE_EXACT = 4  # exact 4-bit codes are kept if that leaves all other matrices this many


@dataclass(frozen=True)
class _Item:
    """A matrix whose type is open."""

    kept: PlannedTensor  # as it is without any quantising
    sizes: dict[Type, int]  # of that type, and of each smaller one that it may have

    @property
    def is_exact(self) -> bool:
        return self.kept.is_lossless and bits_per_weight(self.kept.type) < 8


class TypeChooser:
    """For one model, one importance matrix and one set of named types. Further sizes cost it little."""

    def __init__(self, loaded: Loaded, output: OutputSpec, imatrix: Imatrix | None, threads: int) -> None:
        self._loaded, self._model, self._imatrix, self._threads = loaded, loaded.model, imatrix, threads
        self._output = output
        unquantised = self._plan(output, {})
        self.weight_count = sum(prod(tensor.shape) for tensor in unquantised.tensors)
        free = {each.name for each in free_matrices(self._model, output.types)}
        self._proportions = Proportions.of(self._model.architecture, self._model.keys)
        self._items = [self._item(tensor) for tensor in unquantised.tensors if tensor.name in free and tensor.size]

    def size_range(self, output: OutputSpec) -> tuple[Plan, int]:
        """The smallest plan, and the most bytes that the output will take. Refuse a size below that plan's."""
        assert output.target_size
        target = output.target_size.in_bytes(self.weight_count)
        plan = self._plan(output, {item.kept.name: min(item.sizes, key=item.sizes.__getitem__) for item in self._items})
        if plan.size > target:
            raise self._too_small(output.target_size.label, plan.size)
        return plan, min(target, self._plan(output, {}).size)

    def choose(self, output: OutputSpec, remarks: Remarks) -> OutputSpec:
        smallest, target = self.size_range(output)
        if (size := self._plan(output, {}).size) <= target:
            remarks.note(f"the model takes only {format_size(size)} as it is, so --target-size quantises nothing")
            return output
        least = sum(min(item.sizes.values()) for item in self._items)
        budget = target - min(_ROOM_FOR_EDITS, target // 1000) - (smallest.size - least)
        self._say_how(remarks)
        while True:  # headers change a little with the types: a split may need another file
            chosen = self._cheapest(budget) if budget >= least else {each.name: each.type for each in smallest.tensors}
            size = self._plan(output, chosen).size
            if size <= target:
                break
            budget = min(budget, sum(item.sizes[chosen[item.kept.name]] for item in self._items)) - (size - target)
        return self._with_types(output, chosen)

    def with_types(self, output: OutputSpec, types: Mapping[str, Type]) -> OutputSpec | None:
        """An earlier choice, or None if it does not suit this model."""
        is_possible = all(types.get(item.kept.name) in item.sizes for item in self._items)
        return self._with_types(output, types) if types and is_possible else None

    def _item(self, kept: PlannedTensor) -> _Item:
        types = [type_ for type_ in _QUANTISED if kept.shape[-1] % block_size(type_) == 0]
        if not entry_for(kept.name, kept.shape, self._imatrix):
            types = [type_ for type_ in types if not facts_of(type_).needs_imatrix]
        if is_q8_0_or_better(kept.name, self._proportions):
            types = [type_ for type_ in types if type_ == Type.Q8_0]
        if is_left_unquantised(kept.name, self._proportions) or self._may_not_requantise(kept):
            types = []
        types = [type_ for type_ in types if bits_per_weight(type_) < bits_per_weight(kept.type)]
        alignment = alignment_of(self._model.typed_keys)
        return _Item(kept, {each: aligned(replace(kept, type=each).size, alignment) for each in (kept.type, *types)})

    def _may_not_requantise(self, kept: PlannedTensor) -> bool:
        return self._model.has_types and kept.type not in FLOAT_TYPES and not self._output.allow_requantize

    @cached_property
    def _costs(self) -> list[dict[Type, float]]:
        """For each item, the KL divergence that each type is expected to add."""
        measured = self._imatrix.sensitivities if self._imatrix else {}
        sensitivities = sensitivities_of([each.name for each in free_matrices(self._model)], measured)
        with ThreadPoolExecutor(self._threads) as pool:
            errors = pool.map(self._errors_of, self._items)
            return [
                {type_: error * sensitivities[item.kept.name] for type_, error in by_type.items()}
                for item, by_type in zip(self._items, errors, strict=True)
            ]

    def _errors_of(self, item: _Item) -> dict[Type, float]:
        kept, types = item.kept, list(item.sizes)[1:]
        if not types:
            return {kept.type: 0}
        try:
            sample = read_sample(
                kept, entry_for(kept.name, kept.shape, self._imatrix), self._model.weights, len(self._items)
            )
            return {kept.type: 0, **relative_errors(sample, types)}
        except UnwritableValueError:  # the writer names the damaged tensor
            return {type_: 4 ** -bits_per_weight(type_) for type_ in item.sizes}

    def _cheapest(self, budget: int) -> dict[str, Type]:
        costs = self._costs
        if sum(map(_size_beside_exact, self._items)) <= budget:
            costs = [
                {item.kept.type: 0} if item.is_exact else each for item, each in zip(self._items, costs, strict=True)
            ]
        options = [
            Options(np.array([item.sizes[type_] for type_ in by_type]), np.array(list(by_type.values()), float))
            for item, by_type in zip(self._items, costs, strict=True)
        ]
        choice = cheapest_choice(options, max(budget, sum(int(each.sizes.min()) for each in options)))
        return {
            item.kept.name: list(by_type)[number]
            for item, by_type, number in zip(self._items, costs, choice, strict=True)
        }

    def _with_types(self, output: OutputSpec, chosen: Mapping[str, Type]) -> OutputSpec:
        """A tensor that stays as it is needs no name, and may have a type that cannot be named."""
        changed = (item.kept for item in self._items if chosen[item.kept.name] != item.kept.type)
        return replace(output, chosen_types={tensor.name: chosen[tensor.name] for tensor in changed})

    def _plan(self, output: OutputSpec, chosen: dict[str, Type]) -> Plan:
        typed = self._with_types(output, chosen) if chosen else output
        return build_plan(self._loaded, typed, self._imatrix, Remarks(quiet=True))

    def _say_how(self, remarks: Remarks) -> None:
        if not self._imatrix:
            remarks.note(
                "the types are chosen by the kinds of tensor and the weights alone, and none of the smallest is used; "
                "calibrating gives a better file of this size (hf2gguf --calibrate FILE)"
            )
        elif not any(item.kept.name in self._imatrix.sensitivities for item in self._items):
            remarks.note(
                f"{self._imatrix.name} does not say how much each tensor's error costs, so that is guessed from "
                "its kind; hf2gguf --calibrate and calibrate --sensitivity measure it"
            )

    def _too_small(self, label: str, size: int) -> UsageError:
        ways = []
        if any(self._may_not_requantise(item.kept) for item in self._items):
            ways.append("add --allow-requantize")
        if not self._imatrix:
            ways.append("calibrate, which allows smaller types")
        if len(self._items) < len(free_matrices(self._model)):
            ways.append("name fewer or smaller types")
        bits = np.ceil(800 * size / max(1, self.weight_count)) / 100
        return UsageError(
            f"--target-size {label.upper()} cannot be reached: the smallest file takes {size:,} bytes "
            f"({format_size(size)}, {bits:.2f}bpw). {', or '.join(['Give at least that', *ways])}."
        )


def _size_beside_exact(item: _Item) -> int:
    if item.is_exact:
        return item.sizes[item.kept.type]
    sizes: Sequence[int] = [
        size for type_, size in item.sizes.items() if bits_per_weight(type_) >= _LEAST_BITS_BESIDE_EXACT
    ]
    return min(sizes, default=item.sizes[item.kept.type])
