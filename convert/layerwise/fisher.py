"""Sensitivities: the diagonal of the Fisher information, summed for each matrix.

Small, independent errors in weights raise the KL divergence by half of each error's variance times the square of that
weight's gradient. A quantiser's errors are about as large as a fixed share of their row, so each squared gradient is
weighed by its row's mean square.

The chunks go through all layers, and then their gradients go back through them. On the way back each layer runs again,
with the outputs that its experts gave on the way there. So the experts are read once in each direction.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import product
from math import ceil, prod

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from arch.base.output import Output, Role
from arch.repack import origins
from convert.arrays import F32, Array
from convert.errors import InputError
from convert.layerwise.device import return_freed_memory
from convert.layerwise.experts import Experts, Routed, Routing
from convert.layerwise.model import HEAD, History, State
from convert.layerwise.observer import Observer
from convert.layerwise.passes import BEFORE_EXPERTS, Pass, fingerprint_of
from convert.layerwise.rounding.finder import DIRECTIONS, GAIN, DirectionFinder
from convert.layerwise.spill import Batches, Rows, tensors_in
from convert.plan.rounding import head_of
from convert.plan.types import free_matrices
from convert.remarks import doing

LOGITS_AT_ONCE = 2**24
_VALUES_AT_ONCE = 2**22  # of a gradient, as it is squared in F32
# Random signs are drawn once, and used round and round. This is a prime, so no two tokens get the same.
_SIGNS = 2**24 - 3
_SAMPLES_FOR_EACH_ROW = 12  # or column
_SINK_SHARE = 32  # one token in so many
_OF_EXPERTS = "-experts"  # ends the keys of their outputs

Pending = dict[int, list[torch.Tensor | None]]  # by the call that made a state: the gradient of each of its tensors


@dataclass
class _Margins:
    """One parameter's costs, summed along each of its last two axes. A GGUF tensor may take only a part of either."""

    rows: torch.Tensor
    columns: torch.Tensor

    def total_of(self, elements: Array) -> float:
        """The cost of the rows and columns that these flat indices lie in."""
        by_row, by_column = (each.cpu().double().numpy() for each in (self.rows, self.columns))
        rows, columns = np.divmod(elements, len(by_column))
        of_rows, of_columns = by_row[np.unique(rows % len(by_row))], by_column[np.unique(columns)]
        return float(of_rows.sum() * of_columns.sum() / (by_row.sum() or 1))


class FisherCollector(Observer):
    """The sums stay on the device until they are taken."""

    def __init__(self, name_of: Mapping[str, str], finder: DirectionFinder | None) -> None:
        self._name_of = name_of  # the skeleton's names, by plain name
        self._margins: dict[str, _Margins] = {}
        self._transposed: set[str] = set()
        self._head_mean_squares: torch.Tensor | None = None
        self.of_head: torch.Tensor | float = 0.0
        self.finder = finder

    @contextmanager
    def observing(self, outputs: Sequence[Output]) -> Iterator[None]:
        """Find the parameters that are transposed: neighbours in a GGUF tensor's row lie apart in them."""
        strides: dict[str, set[int]] = {}
        with_columns = (output for output in outputs if output.repacker.shape[-1] > 1)
        for output in with_columns:
            for plain, _, elements in origins(output.repacker, np.arange(2)):
                strides.setdefault(self._name_of.get(plain, ""), set()).add(int(np.ptp(elements)))
        self._transposed = {name for name, found in strides.items() if min(found) > 1}
        yield

    def watch(self, name: str, values: torch.Tensor, expert: int = 0, experts: int = 1) -> None:
        if isinstance(values, torch.nn.Parameter) and values.ndim > 1 and values.is_floating_point():
            values.requires_grad_().register_post_accumulate_grad_hook(partial(self._take_gradient, name))

    def watch_table(self, name: str, rows: torch.Tensor) -> None:
        rows.requires_grad_().register_post_accumulate_grad_hook(partial(self._take_gradient, name, is_table=True))

    def _take_gradient(self, name: str, values: torch.Tensor, is_table: bool = False) -> None:
        if values.grad is not None:
            if is_table and self.finder:
                self.finder.see(name, values.grad)
            self.see_gradient(name, values, values.grad, is_table=is_table)
        values.grad = None

    @torch.no_grad()
    def see_gradient(self, name: str, values: torch.Tensor, gradient: torch.Tensor, *, is_table: bool = False) -> None:
        values, gradient = (each.reshape(-1, *each.shape[-2:]) for each in (values, gradient))
        if name in self._transposed:
            columns, rows = _costs(values.mT, gradient.mT)
        else:
            rows, columns = _costs(values, gradient)
        if is_table:  # each call sees other rows
            rows = columns = rows.sum().view(1)
        if earlier := self._margins.get(name):
            rows, columns = rows + earlier.rows, columns + earlier.columns
        self._margins[name] = _Margins(rows, columns)

    @torch.no_grad()
    def see_head_gradient(self, head: torch.Tensor, inputs: torch.Tensor, gradient: torch.Tensor) -> None:
        """The products of the inputs with each other give the squared gradient of each row, without forming it."""
        if self._head_mean_squares is None:
            blocks = head.split(max(1, _VALUES_AT_ONCE // head.shape[1]))
            self._head_mean_squares = torch.cat([_mean_squares(block) for block in blocks])
        products = (inputs @ inputs.T).to(gradient.dtype)
        by_row = (products @ gradient).mul_(gradient).sum(dim=0, dtype=torch.float32)
        self.of_head += by_row @ self._head_mean_squares / 2

    def take_totals(self, outputs: Sequence[Output]) -> dict[str, float]:
        """The costs of the GGUF tensors whose parameters have had gradients since the last call."""
        totals = {}
        for output in outputs:
            if any(self._name_of.get(source.name) in self._margins for source in output.repacker.sources()):
                elements = np.random.default_rng(0).integers(prod(output.repacker.shape), size=_sample_size(output))
                found: dict[str, list[Array]] = {}
                for plain, _, own in origins(output.repacker, elements):
                    found.setdefault(self._name_of.get(plain, ""), []).append(own)
                measured = (name for name in found if name in self._margins)
                totals[output.name] = sum(
                    self._margins[name].total_of(np.concatenate(found[name])) for name in measured
                )
        self._margins.clear()
        return totals


def _sample_size(output: Output) -> int:
    """How many random elements of a GGUF tensor it takes to miss hardly a row or column of its parameters."""
    *leading, rows, columns = 1, 1, *output.repacker.shape
    matrices = prod(leading)
    if output.role is Role.EMBEDDING:  # its rows have one cost together, and there may be a billion
        rows = 1
    is_one_parameter = len(output.repacker.sources()) < matrices  # and not one for each expert
    if output.role in (Role.EXPERT, Role.EXPERT_DOWN) and is_one_parameter:  # whose experts share their margins
        matrices = 1
    return _SAMPLES_FOR_EACH_ROW * matrices * max(rows, columns)


def _mean_squares(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.float32, copy=True).square_().mean(dim=-1)


def _costs(values: torch.Tensor, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Half of each squared gradient times its row's mean square, for a stack of matrices: by row, and by column."""
    height = max(1, _VALUES_AT_ONCE // values[:, 0].numel()) if values.is_cpu else values.shape[1]
    by_row, by_column = [], values.new_zeros(values.shape[2], dtype=torch.float32)
    for block, own in zip(values.split(height, dim=1), gradient.split(height, dim=1), strict=True):
        costs = own.to(torch.float32, copy=True).square_().mul_(_mean_squares(block)[..., None] / 2)
        by_row.append(costs.sum(dim=(0, 2)))
        by_column += costs.sum(dim=(0, 1))
    return torch.cat(by_row), by_column


@dataclass(frozen=True)
class _Batch:
    """One batch's part in the way back through a layer."""

    tokens: slice
    ids: Array
    leaves: History  # they collect the gradients
    pending: Pending
    of_experts: torch.Tensor  # what they gave on the way there
    routings: list[Routing] = field(default_factory=list)

    def answer(self, routing: Routing) -> torch.Tensor:
        self.routings.append(routing)
        torch.set_grad_enabled(True)
        return self.of_experts.clone()

    def history(self) -> History:
        """Copies, which a layer may change in place."""
        copies: History = tree_map_only(torch.Tensor, torch.clone, self.leaves)
        return copies

    def with_gradients(self, state: State, number: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The tensors that the call of this number has made, each with its gradient."""
        pairs = zip(tensors_in(state), self.pending.pop(number), strict=True)
        return [(tensor, gradient) for tensor, gradient in pairs if gradient is not None]

    def with_new_gradients(self) -> Pending:
        """The pending gradients, with those added that the leaves have collected."""
        for number, state in self.leaves.items():
            new = [tensor.grad for tensor in tensors_in(state)]
            old = self.pending.get(number, [None] * len(new))
            self.pending[number] = [_added(*pair) for pair in zip(old, new, strict=True)]
        return self.pending


def _added(first: torch.Tensor | None, second: torch.Tensor | None) -> torch.Tensor | None:
    if first is None:
        return second
    return first if second is None else first + second


def _differentiable(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The tensors that autograd can go back from, and their gradients."""
    pairs = [(tensor, gradient) for tensor, gradient in pairs if tensor.requires_grad]
    return [tensor for tensor, _ in pairs], [gradient for _, gradient in pairs]


class FisherPass(Pass):
    activity = "measuring sensitivities"
    goes_back = True
    finds_directions = False

    @property
    def record_count(self) -> int:
        return 2 * self.model.call_count + 1

    @property
    def _kept_size(self) -> int:
        of_experts = len(self.model.experts) * self._hidden_size * self.model.dtype.itemsize // F32.itemsize
        return (self.model.call_count + 2) * self._state_size + of_experts

    @property
    def _sink_count(self) -> int:
        """A chunk's first tokens are attention sinks. Nobody uses their predictions, which can outweigh all others."""
        return len(self.chunks[0]) // _SINK_SHARE

    @cached_property
    def fingerprint(self) -> str:
        directions = DIRECTIONS if self.finds_directions else ""
        return f"{fingerprint_of(self.model, self.chunks)}{_OF_EXPERTS}{self._sink_count}{directions}"

    def _keeps(self, key: str, number: int, layer: int) -> bool:
        return True

    def _keep_experts_output(self, output: torch.Tensor, number: int, kept: dict[str, Batches]) -> None:
        key = f"{number}{_OF_EXPERTS}"
        kept.setdefault(key, self.journal.new_states(key, self.batch_count)).append(output.to(self.model.dtype))

    def sensitivities(self, is_blank: Callable[[str], bool]) -> dict[str, float]:
        """For each matrix, the KL divergence that errors as large as its weights would cause, were it proportional."""
        while self.layers_left:
            self.run_next_layer()
        count = self.model.call_count
        for number in reversed(range(self.record_count - len(self.journal.records))):
            place = f"back through layer {number + 1} of {count}" if number < count else "the output head"
            with doing(f"{self.activity}, {place}"):
                self._go_back(number)
        totals: dict[str, float] = defaultdict(float)
        scored = self.chunks[:, self._sink_count :].size
        for number in range(self.model.call_count, self.record_count):
            for name, total in self.journal.arrays(number).items():
                if not name.endswith((DIRECTIONS, GAIN)):
                    totals[name] += total.item() / scored
        expected = [each.name for each in free_matrices(self.model.runnable.model) if self._has_gradient(each)]
        if lacking := [name for name in expected if not 0 < totals[name] < np.inf and not is_blank(name)]:
            raise InputError(
                f"{self.model.runnable.origin.folder}: the sensitivity of {lacking[0]} is {totals[lacking[0]]:g}, and "
                f"{len(lacking)} tensors have none. Weights in or after them are zero or damaged: check the "
                "checkpoint. The importance matrix itself is finished, and --imatrix takes it as it is."
            )
        return {name: total for name, total in totals.items() if 0 < total < np.inf}

    def found(self, suffix: str) -> Iterator[tuple[str, Array]]:
        """Once it has ended: the tensors' directions, or their gains. Of a repeated layer, those of its last call."""
        seen = set()
        for number in range(self.model.call_count, self.record_count):
            for name, values in self.journal.arrays(number).items():
                if name.endswith(suffix) and name not in seen:
                    seen.add(name)
                    yield name.removesuffix(suffix), values

    def _has_gradient(self, output: Output) -> bool:
        """An indexer only chooses what to attend to, a compressor waits for a whole window, and padding is constant."""
        ratios = self.model.runnable.model.own_keys.get("attention.compress_ratios", ())
        is_idle = "compressor" in output.name and self.chunks.shape[1] < max(ratios, default=0)
        return "indexer" not in output.name and not is_idle and bool(output.repacker.sources())

    def _go_back(self, number: int) -> None:
        """Through the call of this number. The one after the last layer is the head."""
        model, records = self.model, self.journal.records
        layer = records[number].layer if number < model.call_count else HEAD
        following = [records[number - 1].layer] if number else []
        model.fetch(layer, *following)
        return_freed_memory()
        collector = FisherCollector(model.parameters.name_of, DirectionFinder(model) if self.finds_directions else None)
        pending = self.journal.new_states(str(len(records)), self.batch_count)
        with model.watched_by(collector):
            if layer == HEAD:
                self._back_through_head(collector, pending)
            else:
                with model.holding(layer, collector):
                    self._back_through_layer(number, layer, collector, pending)
        totals = collector.take_totals(model.parameters.outputs)
        if layer == HEAD:
            totals[head_of(model.runnable.model)] = float(collector.of_head)
        needed = {*map(str, range(number - 1)), *(f"{each}{_OF_EXPERTS}" for each in range(number))}
        kept = {key: each for key, each in self.journal.states.items() if key in needed}
        self.report(1)
        arrays = {name: np.array(total) for name, total in totals.items()}
        arrays |= collector.finder.results() if collector.finder else {}
        self.commit(layer, arrays, kept | {str(len(records)): pending})

    def _batches_back(self, number: int) -> Iterator[_Batch]:
        is_head = number == self.model.call_count  # where the way back begins
        all_pending = iter(self.journal.states[str(len(self.journal.records) - 1)])
        outputs = iter(self.journal.states.get(f"{number}{_OF_EXPERTS}", ()))
        for tokens, ids, history in self.batches(number):
            leaves = tree_map_only(torch.Tensor, lambda each: each.requires_grad_(each.is_floating_point()), history)
            pending = {} if is_head else next(all_pending)
            yield _Batch(tokens, ids, leaves, pending, of_experts=next(outputs, torch.empty(0)).float())

    def _back_through_head(self, collector: FisherCollector, pending: Batches) -> None:
        model, context = self.model, self.chunks.shape[1]
        vocabulary_size = model.parameters.repackers[model.head.name].shape[0]
        probes = _Probes(self.chunks.size * vocabulary_size, model.device.place)
        length = max(1, LOGITS_AT_ONCE // vocabulary_size)
        with model.holding_head(), torch.enable_grad():
            for batch in self._batches_back(model.call_count):
                for chunk, start in product(range(len(batch.ids)), range(0, context, length)):
                    self.report_part((batch.tokens.start + chunk * context + start) / self.chunks.size)
                    logits = model.logits(batch.ids, batch.history(), chunk, slice(start, start + length))
                    probe = probes.next(logits)
                    probe[..., : max(0, self._sink_count - start), :] = 0
                    logits.backward(probe)
                    del logits, probe
                return_freed_memory()
                pending.append(batch.with_new_gradients())

    def _back_through_layer(self, number: int, layer: int, collector: FisherCollector, pending: Batches) -> None:
        experts = self.model.experts.get(layer)
        of_inputs = self._back_through_experts(number, experts, collector) if experts else None
        for batch in self._batches_back(number):
            watching = collector.finder.watching(layer) if collector.finder else nullcontext()
            with torch.enable_grad(), watching:
                state = self.model.run_layer(batch.ids, batch.history(), batch.answer)
            pairs = batch.with_gradients(state, number)
            if of_inputs:
                (routing,) = batch.routings
                of_hidden, of_weights = of_inputs
                pairs += [(routing.hidden, of_hidden.take(batch.tokens)), (routing.weights, of_weights[batch.tokens])]
            tensors, gradients = _differentiable(pairs)
            torch.autograd.backward(tensors, gradients)
            return_freed_memory()
            pending.append(batch.with_new_gradients())

    def _back_through_experts(
        self, number: int, experts: Experts, collector: FisherCollector
    ) -> tuple[Rows, torch.Tensor]:
        """The gradients of their inputs. Finding those of their outputs takes only what follows them in the layer."""
        routed = Routed(self.chunks.size, self.model.dtype, self.spill)
        of_outputs = self.spill.rows(self.chunks.size, torch.float32)
        for batch in self._batches_back(number):
            self.report_part(BEFORE_EXPERTS * batch.tokens.start / self.chunks.size)
            output = batch.of_experts.requires_grad_()
            with torch.no_grad():  # until the experts answer
                state = self.model.run_layer(batch.ids, batch.history(), batch.answer)
            tensors, gradients = _differentiable(batch.with_gradients(state, number))
            routed.put(batch.tokens, *batch.routings)
            (of_output,) = torch.autograd.grad(tensors, output, gradients)
            # A sink's massive activations lie in a few columns of one expert, which the encoders fit almost exactly.
            places = torch.arange(len(of_output), device=of_output.device) % self.chunks.shape[1]
            of_output = of_output * (places >= self._sink_count)[:, None]
            of_outputs.put(batch.tokens, of_output)
            if collector.finder:
                collector.finder.see_experts(experts.stacks, of_output)
        return experts.gradients(routed, of_outputs, self.model.device, self.spill, collector, self.report_experts)


class _Probes:
    """Random gradients whose covariance is the curvature of KL divergence. A sampled token's would vary far more."""

    def __init__(self, count: int, place: torch.device) -> None:
        signs = torch.randint(2, (min(count, _SIGNS),), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
        self._signs, self._used = (2 * signs - 1).to(place), 0

    @torch.no_grad()
    def next(self, logits: torch.Tensor) -> torch.Tensor:
        rounds = ceil(logits.numel() / len(self._signs))
        signs = self._signs.roll(-self._used).repeat(rounds)[: logits.numel()]
        self._used = (self._used + logits.numel()) % len(self._signs)
        probabilities = logits.softmax(-1)
        probe = probabilities.sqrt().mul_(signs.view_as(logits))
        return probe.addcmul_(probabilities, probe.sum(-1, keepdim=True), value=-1)
