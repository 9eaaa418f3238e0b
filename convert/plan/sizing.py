"""The type for each tensor that harms the predictions least, within a size or a machine's memories.

A type's cost is its relative error on a sample of the tensor's rows, times the tensor's sensitivity. The cheapest
choice within the size is a multiple-choice knapsack problem.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import hypot, inf, prod, sqrt
from statistics import median
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.base.output import Role
from arch.parts.ngrams import TABLE
from convert.arrays import F32, Array, Scratch
from convert.containers.gguf_decoding import decode
from convert.containers.gguf_file import alignment_of
from convert.containers.gguf_packing import aligned
from convert.containers.imatrix import Entry, Imatrix
from convert.errors import OverflowingValueError, UnwritableValueError, UsageError
from convert.model.model import Model
from convert.plan.imatrix import entry_for
from convert.plan.knapsack import Options, cheapest_choice
from convert.plan.placement import LARGEST_LOADED_TABLE, Placer, is_routed, needs_gpu, shortfall
from convert.plan.plan import Plan, PlannedTensor
from convert.plan.presets import Proportions, is_left_unquantised, is_q8_0_or_better, layer_of
from convert.plan.rounding import EMBEDDING, head_of
from convert.plan.types import free_matrices
from convert.remarks import Remarks, doing
from convert.sources.weights import Weight, read_rows
from convert.specs import OutputSpec
from convert.tensor_types import ENCODABLE, FLOAT_TYPES, Q2_0, bits_per_weight, block_size, facts_of, row_size
from convert.units import format_size

_QUANTISED = tuple(type_ for type_ in ENCODABLE if type_ not in FLOAT_TYPES)
_ROOM_FOR_EDITS = 2**16  # bytes, so that a longer chat template does not take the file past its size
_FIRST_STEP, _STEP_GROWTH = 0.002, 1.3  # the least share by which a machine's budget shrinks, from try to try
_CAP_STEP = 0.85
_LEAST_BITS_BESIDE_EXACT = 4  # exact 4-bit codes are kept if that leaves all other matrices this many

# A matrix's relative error is about that of its output, whatever its size, so one figure serves each kind. These are
# for all layers together, rounded from what calibration finds in small models. The first pattern that fits decides.
_BY_KIND = {
    r"attn_(v|v_b|qkv\w*|kv\w*)\.": 14.0,
    r"ffn_down": 5.0,
    r"ffn_up": 4.0,
    r"": 2.5,
}
_HEAD, _EMBEDDING = 5.0, 1.0
_FIRST_LAYER, _LAST_MLPS = 2.0, (6.0, 2.0)  # factors; those of the MLPs count from the last layer back
# The share of the guess that any tensor costs, with all columns alike. A few tokens can sway a measurement. And the
# massive activations of attention sinks can give two columns all of an imatrix's weight, which the encoder then fits
# almost exactly, while the errors of all others go unseen.
_LEAST_COST = 0.1
_TRUST_IN_GAINS, _COARSENESS = 0.75, 1.5
_SHARE_OF_INPUTS = 0.25  # their errors differ from token to token, so attention averages most of them away
_CAUTION = 4.0  # for a tensor that has no gradient where others do, such as one that only picks what to attend to

# The sample is of all tensors together, so that the time hardly grows with the model.
_WEIGHTS_IN_ALL, _RUNS_IN_ALL = 2**24, 2**10
_MOST_RUNS = 8
_WEIGHTS_PER_TENSOR = (2**14, 2**17)  # the least and the most

_Sample = list[tuple[Array, Array]]  # runs of rows as F32, each with the importance of its columns


class _Error(NamedTuple):
    """A mean squared error, over the weights' mean square."""

    weighted: float  # by the columns' importance
    plain: float
    of_inputs: float = 0.0  # what rounding the activations adds to the weighted one


@dataclass(frozen=True, eq=False)
class _Item:
    """A matrix whose type is open."""

    kept: PlannedTensor  # as it is without any quantising
    sizes: dict[Type, int]  # of that type, and of each smaller one that it may have
    needs_gpu: bool  # where GPUs and RAM share the model

    @property
    def is_exact(self) -> bool:
        return self.kept.is_lossless and bits_per_weight(self.kept.type) < 8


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
        self._last = output, unquantised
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
        if (room := self._room(output, plan)[0]) < 0:
            raise self._too_small(output, plan)
        return plan, min(plan.size + room, self._plan(output, {}).size)

    def fits_as_it_is(self, output: OutputSpec) -> bool:
        return self._room(output, self._plan(output, {}))[0] >= 0

    def choose(self, output: OutputSpec, remarks: Remarks) -> OutputSpec:
        smallest, size = self.size_range(output)
        if self.fits_as_it_is(output):
            but = " but its lookup table" if self._on_disk else ""
            remarks.note(
                f"the model takes only {format_size(size)} as it is, so {output.limit_flag} quantises nothing{but}"
            )
            return self._with_types(output, {})
        self._say_how(remarks)
        chosen = self._best_that_fits(output, smallest)
        if count := list(chosen.values()).count(Q2_0):
            remarks.note(f"{count} tensors are Q2_0, which llama.cpp b9222 lacks; --target compat does without it")
        return self._with_types(output, chosen)

    def _best_that_fits(self, output: OutputSpec, smallest: Plan) -> dict[str, Type]:
        """There is a budget for all items and, where RAM and GPUs share them, one for the GPUs.

        Both shrink until the result fits, since headers grow with the types, and layers move only whole.
        """
        is_shared = output.machine.vram and output.machine.ram
        least_types, (room, gpu_room) = _smallest_types(self._items), self._room(output, smallest)
        least, least_of_gpu = _size_of(self._items, least_types), _need_of_gpu(self._items, least_types)
        budget = least + room - min(_ROOM_FOR_EDITS, (smallest.size + room) // 1000)
        gpu_budget, least_step = least_of_gpu + gpu_room, _FIRST_STEP * bool(output.machine)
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
        lowest_cap, least_of_gpu = _largest_stack(others, best), _size_of(for_gpu, best)
        least_of_others = _size_of(others, best)
        cap = _largest_stack(others, self._cheapest(others, budget - least_of_gpu, gpu_budget - least_of_gpu))
        while cap >= lowest_cap:
            chosen = self._cheapest(for_gpu, min(gpu_budget - cap, budget - least_of_others))
            chosen |= self._cheapest(others, budget - _size_of(for_gpu, chosen), cap)
            if (cost := sum(self._costs[item][chosen[item.kept.name]] for item in self._items)) >= least_cost:
                break
            best, least_cost, cap = chosen, cost, int(_CAP_STEP * _largest_stack(others, chosen)) - 1
        return best

    def _room(self, output: OutputSpec, plan: Plan) -> tuple[int, int]:
        """As a `Placer` gives it."""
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
        measured = self._imatrix.sensitivities if self._imatrix else {}
        sensitivities = _sensitivities_of(self._model, measured)
        gains = _gains_of(self._imatrix) if self._imatrix and self._output.has_feedback else {}

        def costs_of(item: _Item) -> dict[Type, float]:
            (sensitivity, guess), gain = sensitivities[item.kept.name], gains.get(item.kept.name, 1)
            costs = {item.kept.type: 0.0}
            for type_, error in self._errors_of(item).items():
                left = _left_by_feedback(gain, error.weighted)
                of_weights = sensitivity * error.weighted + _LEAST_COST * guess * error.plain
                costs[type_] = left * of_weights + sensitivity * _SHARE_OF_INPUTS * error.of_inputs
            return costs

        if self._threads:
            from convert.kernels.compiling import compile_side_by_side

            compile_side_by_side({type_ for item in self._items for type_ in list(item.sizes)[1:]}, self._threads)
        with ThreadPoolExecutor(max(1, self._threads)) as pool:
            return dict(zip(self._items, pool.map(costs_of, self._items), strict=True))

    def _errors_of(self, item: _Item) -> dict[Type, _Error]:
        kept, types = item.kept, list(item.sizes)[1:]
        if "_exps." in kept.name:  # CUDA has no fast kernel for batches of it
            types = [type_ for type_ in types if type_ != Type.IQ1_M]
        if types and self._threads:
            with suppress(UnwritableValueError):  # the writer names the damaged tensor
                entry = entry_for(kept.name, kept.shape, self._imatrix)
                return _relative_errors(_read_sample(kept, entry, self._model.weights, len(self._items)), types)
        return {type_: _Error(*[4 ** -bits_per_weight(type_)] * 2) for type_ in types}

    @doing("choosing types")
    def _cheapest(self, among: Sequence[_Item], budget: int, largest_stack: float = inf) -> dict[str, Type]:
        costs = {item: self._costs[item] for item in among}
        for item in (item for item in among if is_routed(item.kept.name)):
            allowed = {type_: cost for type_, cost in costs[item].items() if item.sizes[type_] <= largest_stack}
            costs[item] = allowed or costs[item]
        if sum(map(_size_beside_exact, among)) <= budget:
            costs |= {item: {item.kept.type: 0} for item in among if item.is_exact and item.kept.type in costs[item]}
        groups, options = list(_with_one_type(costs)), []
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
        """The last one is kept, since it is often asked for twice."""
        spec = self._with_types(output, chosen)
        if spec != self._last[0]:
            self._last = spec, self._planner(spec)
        return self._last[1]

    def _say_how(self, remarks: Remarks) -> None:
        if not self._imatrix:
            remarks.note(
                "the types are chosen by the kinds of tensor and the weights alone, and none of the smallest is used; "
                "calibrating gives a better file of this size (--calibrate builtin, from a checkpoint)"
            )
        elif not any(item.kept.name in self._imatrix.sensitivities for item in self._items):
            remarks.note(
                f"{self._imatrix.name} does not say how much each tensor's error costs, so that is guessed from "
                "its kind; hf2gguf --calibrate and calibrate --sensitivity measure it"
            )

    def _too_small(self, output: OutputSpec, smallest: Plan) -> UsageError:
        ways, size = [], smallest.size
        if any(self._may_not_requantise(item.kept) for item in self._items):
            ways.append("add --allow-requantize")
        if not self._imatrix:
            ways.append("calibrate, which allows smaller types (--calibrate builtin, from a checkpoint)")
        if len(self._items) + len(self._on_disk) < len(free_matrices(self._model)):
            ways.append("name fewer or smaller types")
        bits = np.ceil(800 * size / max(1, self.weight_count)) / 100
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


def _with_one_type(costs: Mapping[_Item, Mapping[Type, float]]) -> Iterator[tuple[list[_Item], list[Type]]]:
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
    if item.is_exact:
        return item.sizes[item.kept.type]
    sizes = (size for type_, size in item.sizes.items() if bits_per_weight(type_) >= _LEAST_BITS_BESIDE_EXACT)
    return min(sizes, default=item.sizes[item.kept.type])


# How much KL divergence each tensor's relative error causes: as calibration measured it, or else a guess.


def _sensitivities_of(model: Model, measured: Mapping[str, float]) -> dict[str, tuple[float, float]]:
    """Each with the guess, on the same scale."""
    names = [each.name for each in free_matrices(model)]
    layers = 1 + max(map(layer_of, names), default=0)
    guessed = {name: _guess(name, layers, is_tied="output.weight" not in names) for name in names}
    ratios = [measured[name] / guess for name, guess in guessed.items() if name in measured]
    if not ratios:
        return {name: (guess, guess) for name, guess in guessed.items()}
    scale = median(ratios)
    routers = sorted(layer_of(each.name) for each in model.outputs if each.role is Role.EXPERT_DOWN)
    sensitivities = {}
    for name, guess in guessed.items():
        own = measured[name] * _for_flips(name, routers) if name in measured else _CAUTION * scale * guess
        sensitivities[name] = own, scale * guess
    return sensitivities


def _for_flips(name: str, routers: Sequence[int]) -> float:
    """An error can make a later router choose another expert. No gradient shows that, and it costs as much again."""
    if name == "output.weight" or not routers:
        return 1
    later = len(routers) - bisect_left(routers, layer_of(name) + (".ffn_" in name))
    return 1 + sqrt(later / len(routers))


def _gains_of(imatrix: Imatrix) -> dict[str, float]:
    """Of feedback between columns and between rows together."""
    of_rows = {name: each.gain for name, each in (imatrix.directions or {}).items()}
    return {name: imatrix.gains.get(name, 1) * of_rows.get(name, 1) for name in (*imatrix.gains, *of_rows)}


def _left_by_feedback(gain: float, error: float) -> float:
    """The share of an error's cost. Other text gains less than the measured, and few levels cannot follow feedback."""
    return min(1, hypot(gain**_TRUST_IN_GAINS, _COARSENESS * error))


def _guess(name: str, layers: int, *, is_tied: bool) -> float:
    layer = layer_of(name)
    if name == "token_embd.weight":
        return _EMBEDDING + _HEAD * is_tied
    if layer < 0:
        return _HEAD if name == "output.weight" else _EMBEDDING
    guess = next(total for pattern, total in _BY_KIND.items() if re.search(pattern, name)) / layers
    layers_after = layers - 1 - layer
    if "ffn_" in name and layers_after < len(_LAST_MLPS):
        return guess * _LAST_MLPS[layers_after]
    return guess * _FIRST_LAYER if layer == 0 else guess


# How far each type would miss a tensor's weights, found by encoding a few of its rows.


def _read_sample(
    tensor: PlannedTensor, entry: Entry | None, weights: Mapping[str, Weight], tensor_count: int
) -> _Sample:
    """Runs of rows that are spread over the tensor, each within one expert or head."""
    from convert.kernels.floats import widened

    *leading, height, columns = 1, *tensor.shape
    run_count = int(np.clip(_RUNS_IN_ALL // tensor_count, 1, _MOST_RUNS))
    weight_count = int(np.clip(_WEIGHTS_IN_ALL // tensor_count, *_WEIGHTS_PER_TENSOR))
    length = int(np.clip(weight_count // run_count // columns, 1, height))
    scratch, sample = Scratch(), []
    row_count = prod(leading) * height
    middles = [(2 * run + 1) * row_count // (2 * run_count) for run in range(run_count)]  # of equal parts
    places = [divmod(middle, height) for middle in middles]
    for matrix, row in dict.fromkeys((matrix, row - row % length) for matrix, row in places):
        scratch.release()
        first = matrix * height + min(row, height - length)
        rows = widened(read_rows(tensor.repacker, weights, first, first + length, scratch), scratch).copy()
        sample.append((rows, entry.row(matrix, columns) if entry else np.ones(columns, F32)))
    if not any(rows.any() for rows, _ in sample):  # which says nothing of the other rows
        noise = np.random.default_rng(0).standard_normal(sample[0][0].shape, np.float32)
        return [(noise, sample[0][1])]
    return [(rows, importance) for rows, importance in sample if rows.any()]


def _relative_errors(sample: _Sample, types: Sequence[Type]) -> dict[Type, _Error]:
    """A type that overflows has none."""
    from convert.kernels.encode import encode

    rows = np.stack([each for each, _ in sample])
    shares = np.stack([each / each.sum(dtype=np.float64) for _, each in sample])
    energies = len(sample) * np.square(rows, dtype=np.float64).mean(axis=2).sum(axis=1, keepdims=True)
    # What a squared error in each run and column adds to the weighted error, and to the plain one.
    parts = np.stack([shares / energies, np.broadcast_to(1 / (energies * rows.shape[2]), shares.shape)])
    of_inputs = {size: _error_of_inputs(shares, size) for size in set(map(_block_of_inputs, types))}
    scratch, errors = Scratch(), {}
    for type_ in types:
        scratch.release()
        with suppress(OverflowingValueError):
            encoded = np.concatenate([encode(each, type_, scratch, importance) for each, importance in sample])
            decoded = decode(encoded.view(np.uint8).reshape(prod(rows.shape[:2]), -1), type_, scratch)
            squares = np.square(decoded.reshape(rows.shape) - rows, dtype=np.float64)
            weighted, plain = np.einsum("krc,rc->k", parts, squares.sum(axis=1)).tolist()
            errors[type_] = _Error(weighted, plain, of_inputs[_block_of_inputs(type_)])
    return errors


def _block_of_inputs(type_: Type) -> int:
    """On a CPU, llama.cpp rounds the activations for a type to 8 bits, in blocks of this size."""
    return 256 if block_size(type_) == 256 else 32


def _error_of_inputs(shares: Array, size: int) -> float:
    """A column that is far larger than the others sets the step for all of its block."""
    blocks = shares.reshape(len(shares), -1, size)
    squared_peaks = blocks.max(axis=2) + np.log(size) * blocks.mean(axis=2)
    return float(size * squared_peaks.sum(axis=1).mean() / (12 * 127**2))
