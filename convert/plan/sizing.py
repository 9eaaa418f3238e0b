"""The type for each tensor that harms the predictions least, within a size or a machine's memories.

`type_costs` estimates the harm. The cheapest choice within the size is a multiple-choice knapsack problem.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, prod

import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.parts.ngrams import TABLE
from convert.containers.gguf_file import alignment_of
from convert.containers.gguf_packing import aligned
from convert.containers.imatrix import Imatrix
from convert.errors import UsageError
from convert.model.model import Model
from convert.plan.imatrix import entry_for
from convert.plan.knapsack import Options, cheapest_choice
from convert.plan.placement import LARGEST_LOADED_TABLE, Placer, is_routed, needs_gpu, shortfall
from convert.plan.plan import Plan, PlannedTensor
from convert.plan.presets import Proportions, is_left_unquantised, is_q8_0_or_better
from convert.plan.rounding import EMBEDDING, head_of
from convert.plan.type_costs import expected_costs
from convert.plan.types import free_matrices
from convert.remarks import Remarks, doing
from convert.specs import OutputSpec
from convert.tensor_types import ENCODABLE, FLOAT_TYPES, Q2_0, bits_per_weight, block_size, facts_of, row_size
from convert.units import format_size

_QUANTISED = tuple(type_ for type_ in ENCODABLE if type_ not in FLOAT_TYPES)
_ROOM_FOR_EDITS = 2**16  # bytes, so that a longer chat template does not take the file past its size
_FIRST_STEP, _STEP_GROWTH = 0.002, 1.3  # the least share by which a machine's budget shrinks, from try to try
_CAP_STEP = 0.85  # the factor by which the cap on a stack of experts falls, from try to try
_LEAST_BITS_BESIDE_EXACT = 4  # exact 4-bit codes are kept if that leaves all other matrices this many


@dataclass(frozen=True, eq=False)
class _Item:
    """A matrix whose type is open."""

    kept: PlannedTensor  # as it is without any quantising
    sizes: dict[Type, int]  # of that type, and of each smaller one that it may have
    needs_gpu: bool  # where GPUs and RAM share the model

    @property
    def is_exact(self) -> bool:
        return self.kept.is_lossless and bits_per_weight(self.kept.type) < 8

    @property
    def candidates(self) -> list[Type]:
        """The smaller types that are worth trying. For experts, CUDA has no fast kernel for batches in IQ1_M."""
        excluded = (self.kept.type, Type.IQ1_M) if "_exps." in self.kept.name else (self.kept.type,)
        return [type_ for type_ in self.sizes if type_ not in excluded]


class TypeChooser:
    """For one model, one importance matrix and one set of named types. Further sizes cost it little."""

    def __init__(
        self,
        model: Model,
        planner: Callable[[OutputSpec], Plan],
        output: OutputSpec,
        imatrix: Imatrix | None,
        threads: int,
    ) -> None:
        """With no `threads`, no weight is read, and each type's error is guessed from its bits."""
        self._model, self._planner, self._imatrix, self._threads = model, planner, imatrix, threads
        self._output = output
        unquantised = planner(output)
        self._last_spec, self._last_plan = output, unquantised
        self.weight_count = unquantised.weight_count
        free = {each.name for each in free_matrices(model, output.types)}
        self._proportions = Proportions.of(model.architecture, model.keys)
        self._is_tied = head_of(model) == EMBEDDING
        items = [self._item(tensor) for tensor in unquantised.tensors if tensor.name in free and tensor.size]
        # A table that stays on the disk takes no memory, and loses next to nothing in 8 bits.
        self._on_disk = {
            item.kept.name: Type.Q8_0
            for item in items
            if output.machine and item.kept.name == TABLE and item.sizes.get(Type.Q8_0, 0) > LARGEST_LOADED_TABLE
        }
        self._items = [item for item in items if item.kept.name not in self._on_disk]

    def smallest(self, output: OutputSpec) -> Plan:
        return self._plan(output, _smallest_types(self._items))

    def size_range(self, output: OutputSpec) -> tuple[Plan, int]:
        """The smallest plan, and the most bytes that the output will take. Refuse a limit that it does not fit."""
        plan = self.smallest(output)
        room, _ = self._room(output, plan)
        if room < 0:
            raise self._too_small(output, plan)
        return plan, min(plan.size + room, self._plan(output, {}).size)

    def fits_as_it_is(self, output: OutputSpec) -> bool:
        room, _ = self._room(output, self._plan(output, {}))
        return room >= 0

    def choose(self, output: OutputSpec, remarks: Remarks) -> OutputSpec:
        smallest, size = self.size_range(output)
        if self.fits_as_it_is(output):
            but = " but its lookup table" if self._on_disk else ""
            remarks.note(
                f"the model takes only {format_size(size)} as it is, so {output.limit_flag} quantises nothing{but}"
            )
            return self._with_types(output, {})
        self._note_guesses(remarks)
        chosen = self._best_that_fits(output, smallest)
        if count := list(chosen.values()).count(Q2_0):
            way = (
                "--tensor-type can give them another type"
                if self._model.has_types
                else "--target compat does without it"
            )
            remarks.note(f"{count} tensors are Q2_0, which llama.cpp b9222 lacks; {way}")
        return self._with_types(output, chosen)

    def _best_that_fits(self, output: OutputSpec, smallest: Plan) -> dict[str, Type]:
        """There is a budget for all items and, where RAM and GPUs share them, one for the GPUs.

        Both shrink until the result fits, since headers grow with the types, and layers move only whole.
        """
        is_shared = output.machine.vram and output.machine.ram
        least_types = _smallest_types(self._items)
        room, gpu_room = self._room(output, smallest)
        least, least_of_gpu = _size_of(self._items, least_types), _need_of_gpu(self._items, least_types)
        budget = least + room - min(_ROOM_FOR_EDITS, (smallest.size + room) // 1000)
        gpu_budget = least_of_gpu + gpu_room
        least_step = _FIRST_STEP if output.machine else 0.0
        while budget >= least:
            chosen = self._cheapest(self._items, budget)
            if is_shared and _need_of_gpu(self._items, chosen) > gpu_budget:
                chosen = self._cheapest_for_full_gpu(budget, gpu_budget)
            room, gpu_room = self._room(output, self._plan(output, chosen))
            if room >= 0:
                return chosen
            if gpu_room < 0 and gpu_budget > least_of_gpu:
                gpu_budget = max(least_of_gpu, min(gpu_budget, _need_of_gpu(self._items, chosen)) + gpu_room)
            else:
                budget = min(budget, _size_of(self._items, chosen)) - max(-room, int(least_step * budget))
                least_step *= _STEP_GROWTH
        return least_types

    def _cheapest_for_full_gpu(self, budget: int, gpu_budget: int) -> dict[str, Type]:
        """The largest stack of experts takes room from all else there, so ever lower caps on it are tried."""
        for_gpu = [item for item in self._items if item.needs_gpu]
        others = [item for item in self._items if not item.needs_gpu]
        best, least_cost = _smallest_types(self._items), inf
        lowest_cap = _largest_stack(others, best)
        least_of_gpu, least_of_others = _size_of(for_gpu, best), _size_of(others, best)
        cap = _largest_stack(others, self._cheapest(others, budget - least_of_gpu, gpu_budget - least_of_gpu))
        while cap >= lowest_cap:
            chosen = self._cheapest(for_gpu, min(gpu_budget - cap, budget - least_of_others))
            chosen |= self._cheapest(others, budget - _size_of(for_gpu, chosen), cap)
            cost = sum(self._costs[item][chosen[item.kept.name]] for item in self._items)
            if cost >= least_cost:
                break
            best, least_cost = chosen, cost
            cap = int(_CAP_STEP * _largest_stack(others, chosen)) - 1
        return best

    def _room(self, output: OutputSpec, plan: Plan) -> tuple[int, int]:
        """The bytes to spare, or lacking: in all, and on the GPUs."""
        if output.target_size:
            return output.target_size.in_bytes(self.weight_count) - plan.size, 0
        return Placer(output.machine, self._model, plan.tensors).room()

    def with_types(self, output: OutputSpec, types: Mapping[str, Type]) -> OutputSpec | None:
        """An earlier choice, or None if it does not suit this model."""
        is_possible = all(types.get(item.kept.name) in item.sizes for item in self._items)
        return self._with_types(output, types) if types and is_possible else None

    def _item(self, kept: PlannedTensor) -> _Item:
        types = [type_ for type_ in _QUANTISED if kept.shape[-1] % block_size(type_) == 0]
        if Type.Q2_K in types or not self._output.is_for_current_builds:  # the types of super-blocks beat it
            types = [type_ for type_ in types if type_ != Q2_0]
        if not entry_for(kept.name, kept.shape, self._imatrix):
            types = [type_ for type_ in types if not facts_of(type_).needs_imatrix]
        if is_q8_0_or_better(kept.name, self._proportions):
            types = [type_ for type_ in types if type_ == Type.Q8_0]
        if is_left_unquantised(kept.name, self._proportions) or self._may_not_requantise(kept):
            types = []
        types = [type_ for type_ in types if bits_per_weight(type_) < bits_per_weight(kept.type)]
        alignment = alignment_of(self._model.typed_keys)
        row_count, columns = prod(kept.shape[:-1]), kept.shape[-1]
        sizes = {each: aligned(row_count * row_size(each, columns), alignment) for each in (kept.type, *types)}
        return _Item(kept, sizes, needs_gpu(kept.name, is_tied=self._is_tied))

    def _may_not_requantise(self, kept: PlannedTensor) -> bool:
        return self._model.has_types and kept.type not in FLOAT_TYPES and not self._output.allow_requantize

    @cached_property
    @doing("choosing types")
    def _costs(self) -> dict[_Item, dict[Type, float]]:
        """For each item, the KL divergence that each type is expected to add."""
        candidates = [(item.kept, item.candidates) for item in self._items]
        has_feedback = self._output.has_feedback
        costs = expected_costs(self._model, candidates, self._imatrix, self._threads, has_feedback=has_feedback)
        return dict(zip(self._items, costs, strict=True))

    @doing("choosing types")
    def _cheapest(self, among: Sequence[_Item], budget: int, largest_stack: float = inf) -> dict[str, Type]:
        costs = {item: self._costs[item] for item in among}
        for item in (item for item in among if is_routed(item.kept.name)):
            allowed = {type_: cost for type_, cost in costs[item].items() if item.sizes[type_] <= largest_stack}
            costs[item] = allowed or costs[item]
        if sum(map(_size_beside_exact, among)) <= budget:
            costs |= {item: {item.kept.type: 0} for item in among if item.is_exact and item.kept.type in costs[item]}
        groups = list(_groups_of_one_type(costs))
        options = []
        for items, types in groups:
            sizes = [sum(item.sizes[type_] for item in items) for type_ in types]
            group_costs = [sum(costs[item][type_] for item in items) for type_ in types]
            options.append(Options(np.array(sizes), np.array(group_costs, float)))
        choice = cheapest_choice(options, max(budget, sum(int(each.sizes.min()) for each in options)))
        return {
            item.kept.name: types[number]
            for (items, types), number in zip(groups, choice, strict=True)
            for item in items
        }

    def _with_types(self, output: OutputSpec, chosen: Mapping[str, Type]) -> OutputSpec:
        """A tensor that stays as it is needs no name, and may have a type that cannot be named."""
        changed = (item.kept for item in self._items if chosen.get(item.kept.name, item.kept.type) != item.kept.type)
        return replace(output, chosen_types={tensor.name: chosen[tensor.name] for tensor in changed} | self._on_disk)

    def _plan(self, output: OutputSpec, chosen: dict[str, Type]) -> Plan:
        """The plan with these types. The last one is kept, since it is often asked for twice."""
        spec = self._with_types(output, chosen)
        if spec != self._last_spec:
            self._last_spec, self._last_plan = spec, self._planner(spec)
        return self._last_plan

    def _note_guesses(self, remarks: Remarks) -> None:
        """Say what the choice has to do without. A stand-in lacks only what calibrating is about to measure."""
        if not self._imatrix:
            remarks.note(
                "the types are chosen by the kinds of tensor and the weights alone, and none of the smallest is used; "
                "calibrating gives a better file of this size (--calibrate builtin, from a checkpoint)"
            )
            return
        is_measured = any(item.kept.name in self._imatrix.sensitivities for item in self._items)
        if not is_measured and not self._imatrix.is_stand_in:
            remarks.note(
                f"{self._imatrix.name} does not say how much each tensor's error costs, so that is guessed from "
                "its kind; hf2gguf --calibrate and calibrate --sensitivity measure it"
            )

    def _too_small(self, output: OutputSpec, smallest: Plan) -> UsageError:
        ways = []
        if any(self._may_not_requantise(item.kept) for item in self._items):
            ways.append("add --allow-requantize")
        if not self._imatrix:
            ways.append("calibrate, which allows smaller types (--calibrate builtin, from a checkpoint)")
        if len(self._items) + len(self._on_disk) < len(free_matrices(self._model)):
            ways.append("name fewer or smaller types")
        size = smallest.size
        bits = np.ceil(800 * size / max(1, self.weight_count)) / 100  # rounded up, so that asking for it works
        problem = f"the smallest file takes {size:,} bytes ({format_size(size)}, {bits:.2f}bpw)"
        if output.target_size:
            return UsageError(
                f"{output.target_size} cannot be reached: {problem}. {', or '.join(['Give at least that', *ways])}."
            )
        placement = Placer(output.machine, self._model, smallest.tensors).place()
        lack, remedies = shortfall(placement)
        advice = ", or ".join([*remedies, *ways])
        return UsageError(
            f"the model does not fit {output.machine}: {problem}, and {lack}. {advice[0].upper()}{advice[1:]}."
        )


def _smallest_types(items: Sequence[_Item]) -> dict[str, Type]:
    return {item.kept.name: min(item.sizes, key=item.sizes.__getitem__) for item in items}


def _size_of(items: Sequence[_Item], types: Mapping[str, Type]) -> int:
    return sum(item.sizes[types[item.kept.name]] for item in items)


def _largest_stack(items: Sequence[_Item], types: Mapping[str, Type]) -> int:
    return max((item.sizes[types[item.kept.name]] for item in items if is_routed(item.kept.name)), default=0)


def _need_of_gpu(items: Sequence[_Item], types: Mapping[str, Type]) -> int:
    """With all routed experts in the RAM."""
    return _size_of([item for item in items if item.needs_gpu], types) + _largest_stack(items, types)


def _groups_of_one_type(costs: Mapping[_Item, Mapping[Type, float]]) -> Iterator[tuple[list[_Item], list[Type]]]:
    """Items that share their type, and those that it can be. CUDA fuses gate and up only if they have the same."""
    pairs: dict[str, list[_Item]] = {}
    for item in costs:
        pairs.setdefault(item.kept.name.replace(".ffn_up", ".ffn_gate"), []).append(item)
    for items in pairs.values():
        if common := [type_ for type_ in costs[items[0]] if type_ in costs[items[-1]]]:
            yield items, common
        else:
            yield from (([item], list(costs[item])) for item in items)


def _size_beside_exact(item: _Item) -> int:
    """The least size that the item must be able to have for exact codes to be kept."""
    if item.is_exact:
        return item.sizes[item.kept.type]
    sizes = (size for type_, size in item.sizes.items() if bits_per_weight(type_) >= _LEAST_BITS_BESIDE_EXACT)
    return min(sizes, default=item.sizes[item.kept.type])
