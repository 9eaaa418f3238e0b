"""Embeddings and the output head, which are too large to hold: they are read as far as each call needs them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from convert.streaming.parameters import Parameters, put
from convert.streaming.statistics import Observer

HEAD_WEIGHTS_AT_ONCE = 2**24


def look_up_on_demand(
    embedding: Any, name: str, parameters: Parameters, device: torch.device, observer: Callable[[], Observer]
) -> None:
    """The module's own `forward` runs, on a table of just the rows that it is asked for."""
    forward, width = embedding.forward, embedding.weight.shape[1]
    blank = torch.zeros((), device=device).expand(embedding.weight.shape)  # for code that asks about its device

    def look_up(ids: torch.Tensor) -> Any:
        rows, positions = ids.unique(return_inverse=True)
        table = torch.empty(len(rows), width, device=device)
        parameters.read_rows(name, rows.cpu().numpy(), table)
        put(embedding, "weight", table)
        observer().watch_table(name, embedding.weight)
        values = forward(positions)
        put(embedding, "weight", blank)
        return values

    put(embedding, "weight", blank)
    embedding.forward, embedding.padding_idx = look_up, None


class Head:
    """Stands in for the output head's `forward`. It gives logits for `positions` alone."""

    def __init__(
        self, linear: Any, name: str, parameters: Parameters, device: torch.device, observer: Callable[[], Observer]
    ) -> None:
        self.positions = slice(None)
        self.name = name
        self._linear, self._parameters, self._observer = linear, parameters, observer
        put(linear, "weight", torch.zeros((), device=device).expand(linear.weight.shape))
        linear.forward = self

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = _HeadFunction.apply(hidden[:, self.positions], self)  # type: ignore[no-untyped-call]
        return logits if self._linear.bias is None else logits + self._linear.bias

    def product(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = hidden.new_empty(*hidden.shape[:-1], self._parameters.recipes[self.name].shape[0])
        for tokens, block in self._blocks(hidden):
            logits[..., tokens] = hidden @ block.T
        return logits

    def hidden_gradient(self, hidden: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        total = torch.zeros_like(hidden)
        inputs = hidden.flatten(0, -2)
        for tokens, block in self._blocks(hidden):
            total += gradient[..., tokens] @ block
            own = gradient[..., tokens].flatten(0, -2).T @ inputs
            self._observer().see_gradient(self.name, block, own, is_table=True)
        return total

    def _blocks(self, like: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        tokens, width = self._parameters.recipes[self.name].shape
        block = like.new_empty(min(tokens, max(1, HEAD_WEIGHTS_AT_ONCE // width)), width)
        for start in range(0, tokens, len(block)):
            rows = np.arange(start, min(start + len(block), tokens))
            self._parameters.read_rows(self.name, rows, block[: len(rows)])
            yield slice(start, start + len(rows)), block[: len(rows)]


class _HeadFunction(torch.autograd.Function):
    """It reads the head again for the way back, where autograd would hold all of it."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, head: Head) -> torch.Tensor:
        context.head, context.hidden = head, hidden.detach()
        return head.product(hidden)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.head.hidden_gradient(context.hidden, gradients[0]), None
