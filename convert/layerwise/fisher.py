"""Sensitivities: the diagonal of the Fisher information, summed for each matrix.

Small, independent errors in weights raise the KL divergence by half of each error's variance times the square of that
weight's gradient. A quantiser's errors are about as large as a fixed share of their row, so each squared gradient is
weighed by its row's mean square.

The chunks go through all layers, and then their gradients go back through them. Each step back runs its layer again
from the states on disk, and leaves the gradients of those states on disk.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import prod
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from arch.base.output import Output, Role
from arch.repack import origins
from convert.arrays import F32, Array
from convert.errors import InputError
from convert.layerwise.collector import Observer
from convert.layerwise.cpu import return_freed_memory
from convert.layerwise.experts import run_together
from convert.layerwise.model import History, State
from convert.layerwise.passes import Pass, load_state, packed_state
from convert.layerwise.workspace import VERSION, StateWriter, Step
from convert.plan.types import free_matrices
from convert.threads import OnProgress

LOGITS_AT_ONCE = 2**24
# A group of chunks shares two readings of a layer's experts. It grows until autograd holds this many bytes for it.
GROUP_BYTES = {"cpu": 3e8}
_GROUP_BYTES_ON_ACCELERATORS = 6e9
_HEAD = -1  # in place of a layer's number
_SAMPLES = 2**18  # elements of a GGUF tensor, which is enough to meet every row and column of its parameter


Pending = dict[int, list[torch.Tensor | None]]  # by the step that made a state: the gradient of each of its tensors


@dataclass
class _Margins:
    """One parameter's costs, summed along each of its last two axes. A GGUF tensor may take only a part of either."""

    rows: Array
    columns: Array

    def total_of(self, elements: Array) -> float:
        """Of the rows and columns that these flat indices lie in."""
        rows, columns = np.divmod(elements, len(self.columns))
        of_rows, of_columns = self.rows[np.unique(rows % len(self.rows))], self.columns[np.unique(columns)]
        return float(of_rows.sum() * of_columns.sum() / (self.rows.sum() or 1))


class FisherCollector(Observer):
    def __init__(self, name_of: Mapping[str, str]) -> None:
        self._name_of = name_of  # the skeleton's names, by plain name
        self._margins: dict[str, _Margins] = {}
        self._transposed: set[str] = set()

    @contextmanager
    def observing(self, outputs: Sequence[Output]) -> Iterator[None]:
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
            self.see_gradient(name, values, values.grad, is_table=is_table)
        values.grad = None
        return_freed_memory()

    @torch.no_grad()
    def see_gradient(self, name: str, values: torch.Tensor, gradient: torch.Tensor, *, is_table: bool = False) -> None:
        axis = -2 if name in self._transposed else -1
        mean_squares = torch.linalg.vector_norm(values, dim=axis, keepdim=True).square() / values.shape[axis]
        costs = gradient.square_().mul_(mean_squares / 2).reshape(-1, *gradient.shape[-2:])
        if is_table:  # each call sees other rows
            costs = costs.sum().reshape(1, 1, 1)
        rows, columns = (costs.sum(dim=axes).cpu().numpy().astype(np.float64) for axes in ((0, 2), (0, 1)))
        margins = self._margins.setdefault(name, _Margins(np.zeros_like(rows), np.zeros_like(columns)))
        margins.rows += rows
        margins.columns += columns

    def take_total(self, name: str) -> float:
        """Of a parameter."""
        return float(self._margins.pop(name).rows.sum()) if name in self._margins else 0.0

    def take_totals(self, outputs: Sequence[Output]) -> dict[str, float]:
        """Of the GGUF tensors whose parameters have had gradients since the last call."""
        totals = {}
        for output in outputs:
            if any(self._name_of.get(source.name) in self._margins for source in output.repacker.sources()):
                elements = np.random.default_rng(0).integers(prod(output.repacker.shape), size=_SAMPLES)
                found: dict[str, list[Array]] = {}
                for plain, _, own in origins(output.repacker, elements):
                    found.setdefault(self._name_of.get(plain, ""), []).append(own)
                measured = (name for name in found if name in self._margins)
                totals[output.name] = sum(
                    self._margins[name].total_of(np.concatenate(found[name])) for name in measured
                )
        self._margins.clear()
        return totals


@dataclass(frozen=True)
class _Chunk:
    """One chunk's part in a step back."""

    ids: Array
    leaves: History  # they collect the gradients
    history: History  # copies, which a layer may change in place
    pending: Pending

    @classmethod
    def of(cls, ids: Array, history: History, pending: Pending) -> "_Chunk":
        leaves = tree_map_only(torch.Tensor, lambda each: each.requires_grad_(each.is_floating_point()), history)
        return cls(ids, leaves, tree_map_only(torch.Tensor, torch.clone, leaves), pending)

    def with_new_gradients(self) -> Pending:
        for number, state in self.leaves.items():
            new = [tensor.grad for tensor in _tensors(state)]
            old = self.pending.get(number, [None] * len(new))
            self.pending[number] = [
                b if a is None else a if b is None else a + b for a, b in zip(old, new, strict=True)
            ]
        return self.pending


class FisherPass(Pass):
    keeps_every_state = True

    @property
    def step_count(self) -> int:
        return 2 * self.layer_steps + 1

    def scratch_size(self) -> int:
        state_size = self.chunks.size * self.streams * self.runnable.family.config.hidden_size * F32.itemsize
        return int((self.layer_steps + 2) * state_size)

    def sensitivities(self, fingerprint: str, progress: OnProgress | None) -> dict[str, float]:
        """For each matrix, the KL divergence that errors as large as its weights would cause, were it proportional."""
        if _HEAD not in self._layers():
            self.run(Observer(), fingerprint, progress)
            self._step_back(len(self.workspace.steps), _HEAD, fingerprint)
        turn = self._layers().index(_HEAD)
        for number in reversed(range(2 * turn + 1 - len(self.workspace.steps))):
            self._step_back(number, self._layers()[number], fingerprint)
            if progress:
                progress(len(self.workspace.steps) * len(self.chunks), self.step_count * len(self.chunks))
        totals: Counter[str] = Counter()
        for number in range(turn, len(self.workspace.steps)):
            totals.update(
                {name: total.item() / self.chunks.size for name, total in self.workspace.arrays(number).items()}
            )
        expected = [each.name for each in free_matrices(self.runnable.model) if self._has_gradient(each)]
        if lacking := [name for name in expected if not 0 < totals[name] < np.inf]:
            raise InputError(
                f"{self.runnable.origin.folder}: the sensitivity of {lacking[0]} is {totals[lacking[0]]:g}, and "
                f"{len(lacking)} tensors have none. Weights in or after them are zero or damaged: check the "
                "checkpoint. The importance matrix itself is finished, and --imatrix takes it as it is."
            )
        return {name: total for name, total in totals.items() if 0 < total < np.inf}

    def _has_gradient(self, output: Output) -> bool:
        """An indexer only chooses what to attend to, a compressor waits for a whole window, and padding is constant."""
        ratios = self.runnable.model.own_keys.get("attention.compress_ratios", ())
        is_idle = "compressor" in output.name and self.chunks.shape[1] < max(ratios, default=0)
        return "indexer" not in output.name and not is_idle and bool(output.repacker.sources())

    def _layers(self) -> list[int]:
        return [step.layer for step in self.workspace.steps]

    def _step_back(self, number: int, layer: int, fingerprint: str) -> None:
        return_freed_memory()
        steps, gradients = self.workspace.steps, FisherCollector(self.model.parameters.name_of)
        with self.workspace.writing_states() as writer, self.model.differentiating(gradients):
            if layer == _HEAD:
                totals = self._through_head(self._chunks_at(number, is_first=True), gradients, writer)
            else:
                with self.model.holding(layer, gradients):
                    self._through_layer(number, self._chunks_at(number), gradients, writer)
                totals = gradients.take_totals(self.model.parameters.outputs)
        states = {each: checksum for each, checksum in steps[-1].states.items() if int(each) < number - 1}
        weights = self.model.layer_checksum(_HEAD) if layer == _HEAD else steps[number].weights
        step = Step(VERSION, fingerprint, layer, weights, states | {str(len(steps)): writer.checksum})
        self.workspace.finish_step(step, {name: np.array(total) for name, total in totals.items()})

    def _chunks_at(self, number: int, *, is_first: bool = False) -> Iterator[_Chunk]:
        gradients = None if is_first else self.workspace.states(len(self.workspace.steps) - 1)
        for ids, history in zip(self.chunks, self.histories(number), strict=False):
            yield _Chunk.of(ids, history, load_state(next(gradients), self.model.device) if gradients else {})

    def _through_head(
        self, chunks: Iterator[_Chunk], gradients: FisherCollector, writer: StateWriter
    ) -> dict[str, float]:
        generator = torch.Generator().manual_seed(0)
        step = max(1, LOGITS_AT_ONCE // self.model.vocabulary_size)
        for chunk in chunks:
            for start in range(0, len(chunk.ids), step):
                history = tree_map_only(torch.Tensor, torch.clone, chunk.leaves)
                logits = self.model.logits_tensor(chunk.ids, history, slice(start, start + step))
                logits.backward(_probe(logits, generator))
            writer.append(packed_state(chunk.with_new_gradients()))
        heads = [output.name for output in self.runnable.model.outputs if output.role is Role.OUTPUT]
        of_head = {next(iter(heads), "token_embd.weight"): gradients.take_total(self.model.head_name)}
        return gradients.take_totals(self.model.parameters.outputs) | of_head

    def _through_layer(
        self, number: int, chunks: Iterator[_Chunk], gradients: FisherCollector, writer: StateWriter
    ) -> None:
        while writer.count < len(self.chunks):
            self._through_group(number, chunks, gradients, writer)

    def _through_group(
        self, number: int, chunks: Iterator[_Chunk], gradients: FisherCollector, writer: StateWriter
    ) -> None:
        group, outputs = self._run_group(chunks, gradients)
        pairs = [
            (tensor, gradient)
            for chunk, state in zip(group, outputs, strict=True)
            for tensor, gradient in zip(_tensors(state), chunk.pending.pop(number), strict=True)
            if gradient is not None and tensor.requires_grad
        ]
        return_freed_memory()
        torch.autograd.backward([tensor for tensor, _ in pairs], [gradient for _, gradient in pairs])
        for chunk in group:
            writer.append(packed_state(chunk.with_new_gradients()))

    def _run_group(self, chunks: Iterator[_Chunk], gradients: FisherCollector) -> tuple[list[_Chunk], list[State]]:
        group: list[_Chunk] = []
        outputs: dict[int, State] = {}
        held: dict[int, int] = {}
        budget = GROUP_BYTES.get(self.model.device.type, _GROUP_BYTES_ON_ACCELERATORS)

        def count(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(tensor._base if tensor._is_view() else tensor, torch.nn.Parameter):
                held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        def runs() -> Iterator[Callable[[], None]]:
            while sum(held.values()) < budget and (following := list(islice(chunks, 1))):
                return_freed_memory()
                keep = partial(outputs.__setitem__, len(group))
                group.extend(following)
                yield partial(self.model.run_layer, group[-1].ids, group[-1].history, keep)

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            run_together(runs(), gradients)
        return group, [outputs[number] for number in range(len(group))]


def _tensors(state: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor)]


@torch.no_grad()
def _probe(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """A random gradient whose covariance is the curvature of KL divergence. A sampled token's would vary far more."""
    probabilities = logits.softmax(-1)
    probe = torch.randint(2, logits.shape, generator=generator, dtype=logits.dtype).to(logits.device)
    probe.mul_(2).sub_(1).mul_(probabilities.sqrt())
    return probe.sub_(probabilities.mul_(probe.sum(-1, keepdim=True)))
