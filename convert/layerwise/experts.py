"""Routed experts, run one at a time for many chunks together.

Each chunk runs its layer in a greenlet, which pauses where the layer calls its experts. So attention sees one chunk at
a time, while each expert is read once for a whole group of chunks.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from greenlet import getcurrent, greenlet

from convert.layerwise.collector import Observer
from convert.layerwise.cpu import return_freed_memory
from convert.layerwise.parameters import Parameters, names_under, put

_TOKENS_AT_ONCE = 2048  # through one expert


@dataclass(frozen=True)
class _Call:
    experts: "Experts"
    hidden: torch.Tensor  # [tokens, width]
    chosen: torch.Tensor  # [tokens, experts used]
    weights: torch.Tensor


def run_together(runs: Iterable[Callable[[], None]], observer: Observer) -> None:
    """Run each to its end, with their calls of experts joined."""
    started: list[greenlet] = []
    try:
        paused = []
        for each in map(greenlet, runs):
            started.append(each)
            if call := each.switch():
                paused.append((each, call))
        while paused:
            results = paused[0][1].experts.compute([call for _, call in paused], observer)
            waiting, paused = [each for each, _ in paused], []
            for each in waiting:
                if call := each.switch(results.pop(0)):
                    paused.append((each, call))
    finally:
        for each in started:  # after an error, nothing else would free those that are paused
            each.throw()


class Experts:
    """Stands in for the `forward` of a module of experts. The module's own then runs, holding one expert."""

    def __init__(self, skeleton: Any, path: str, parameters: Parameters) -> None:
        self._skeleton, self._parameters = skeleton, parameters
        module = skeleton.get_submodule(path)
        self._count: int = module.num_experts
        self._forward = module.forward
        under = {name: skeleton.get_parameter(name) for name in names_under(path, parameters.recipes)}
        self.stacks = {name: parameter for name, parameter in under.items() if parameter.ndim > 1}
        self._takes_routing = len(inspect.signature(module.forward).parameters) > 1
        if self._takes_routing:
            module.forward = self
        else:
            block = skeleton.get_submodule(path.rpartition(".")[0])
            block.forward = partial(self._route_sparsely, block)

    def __call__(self, hidden: torch.Tensor, *routing: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        chosen, weights = (*routing, *named.values())
        flat = hidden.reshape(-1, hidden.shape[-1])
        call = _Call(self, flat, chosen.reshape(len(flat), -1), weights.reshape(len(flat), -1))
        result: torch.Tensor = getcurrent().parent.switch(call)
        return result.view(hidden.shape)

    def _route_sparsely(self, block: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For a block that would send every token through every expert, scaled by a score that is mostly zero."""
        hidden = hidden.reshape(-1, hidden.shape[-1])
        scores, logits = block.router(hidden)
        weights, chosen = scores.topk(block.top_k)
        return block.shared_expert(hidden) + self(hidden, chosen, weights), logits

    def compute(self, calls: Sequence[_Call], observer: Observer) -> list[torch.Tensor]:
        hidden = torch.cat([call.hidden for call in calls])
        chosen = torch.cat([call.chosen for call in calls])
        weights = torch.cat([call.weights for call in calls])
        total = _ExpertsFunction.apply(hidden, weights, chosen, self, observer)  # type: ignore[no-untyped-call]
        return [
            part.clone() if part.requires_grad else part for part in total.split([len(each.hidden) for each in calls])
        ]

    def mixture(
        self, hidden: torch.Tensor, weights: torch.Tensor, chosen: torch.Tensor, observer: Observer
    ) -> torch.Tensor:
        total = torch.zeros_like(hidden)
        for tokens, slots in self._batches(chosen, observer):
            total.index_add_(0, tokens, self._one_expert(hidden[tokens], weights[tokens, slots, None]))
        return total

    def input_gradients(
        self,
        hidden: torch.Tensor,
        weights: torch.Tensor,
        chosen: torch.Tensor,
        observer: Observer,
        gradient: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Of `hidden` and `weights`. The observer gets those of each expert's own."""
        of_hidden, of_weights = torch.zeros_like(hidden), torch.zeros_like(weights)
        for tokens, slots in self._batches(chosen, observer):
            own = {name: self._skeleton.get_parameter(name).requires_grad_() for name in self.stacks}
            inputs = hidden[tokens].requires_grad_(), weights[tokens, slots, None].requires_grad_()
            with torch.enable_grad():
                result = self._one_expert(*inputs)
            found = torch.autograd.grad(result, [*inputs, *own.values()], gradient[tokens], materialize_grads=True)
            of_hidden.index_add_(0, tokens, found[0])
            of_weights[tokens, slots] = found[1][:, 0]
            for (name, values), each in zip(own.items(), found[2:], strict=True):
                observer.see_gradient(name, values, each.contiguous())
            return_freed_memory()
        return of_hidden, of_weights

    def _batches(self, chosen: torch.Tensor, observer: Observer) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Tokens that chose the expert which is loaded meanwhile, and as which of their choices."""
        used = [number for number in chosen.unique().tolist() if number < self._count]  # any other means none
        for number in self._each_loaded(used, chosen.device, observer):
            tokens, slots = torch.where(chosen == number)
            yield from zip(tokens.split(_TOKENS_AT_ONCE), slots.split(_TOKENS_AT_ONCE), strict=True)

    def _one_expert(self, hidden: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        first = torch.zeros_like(weights, dtype=torch.long)
        result: torch.Tensor = (
            self._forward(hidden, first, weights) if self._takes_routing else self._forward(hidden * weights)
        )
        return result.view(hidden.shape)

    def _each_loaded(self, numbers: Sequence[int], device: torch.device, observer: Observer) -> Iterator[int]:
        buffers = {
            name: torch.empty(len(stack) // self._count, *stack.shape[1:], device=device)
            for name, stack in self.stacks.items()
        }
        for name, buffer in buffers.items():
            put(self._skeleton, name, buffer)
        for number in numbers:
            for name, buffer in buffers.items():
                height = prod(buffer.shape[:-1])
                self._parameters.read_rows(name, np.arange(number * height, (number + 1) * height), buffer)
                observer.watch(name, buffer, number, self._count)
            yield number
        for name, stack in self.stacks.items():
            observer.forget(buffers[name])
            put(self._skeleton, name, stack)


class _ExpertsFunction(torch.autograd.Function):
    """It loads each expert again for the way back, where autograd would hold them all."""

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weights: torch.Tensor,
        chosen: torch.Tensor,
        experts: Experts,
        observer: Observer,
    ) -> torch.Tensor:
        context.experts = experts
        context.arguments = (hidden.detach(), weights.detach(), chosen, observer)
        return experts.mixture(hidden, weights, chosen, observer)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *context.experts.input_gradients(*context.arguments, gradients[0]), None, None, None
