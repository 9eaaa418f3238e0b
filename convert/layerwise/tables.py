"""Embeddings and the output head, which would be too large in F32."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from convert.layerwise.observer import Observer
from convert.layerwise.parameters import Parameters, put

HEAD_WEIGHTS_AT_ONCE = 2**24


class Table:
    """Stands in for an embedding's `forward`. The module's own runs, on just the rows that it is asked for."""

    def __init__(
        self, embedding: Any, name: str, parameters: Parameters, place: torch.device, observer: Callable[[], Observer]
    ) -> None:
        self.name, self._embedding, self._parameters, self._observer = name, embedding, parameters, observer
        self._forward = embedding.forward
        self._blank = torch.zeros((), device=place).expand(embedding.weight.shape)  # for code that asks for its device
        self._held: tuple[torch.Tensor, torch.Tensor] | None = None  # numbers of rows, and their values
        put(embedding, "weight", self._blank)
        embedding.forward, embedding.padding_idx = self, None

    def hold(self, ids: torch.Tensor) -> None:
        """Keep the rows of the text's tokens, since every layer looks them up again."""
        rows = ids[ids < len(self._blank)].unique()
        self._held = rows, self._parameters.pick(self.name, rows)

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled():  # each chunk gets a gradient of its own
            return torch.cat([self._look_up(chunk) for chunk in ids.split(1)])
        return self._look_up(ids)

    def _look_up(self, ids: torch.Tensor) -> torch.Tensor:
        rows, positions = ids.unique(return_inverse=True)
        if self._held and torch.isin(rows, self._held[0]).all():
            table = self._held[1][torch.searchsorted(self._held[0], rows)]
        else:
            table = self._parameters.pick(self.name, rows)
        put(self._embedding, "weight", table.float())
        self._observer().watch_table(self.name, self._embedding.weight)
        values: torch.Tensor = self._forward(positions)
        put(self._embedding, "weight", self._blank)
        return values


class Head:
    """Stands in for the output head's `forward`. It gives logits only for the `chosen` chunk and positions."""

    def __init__(
        self, linear: Any, name: str, parameters: Parameters, place: torch.device, observer: Callable[[], Observer]
    ) -> None:
        self.name, self.chosen = name, (0, slice(None))
        self._linear, self._parameters, self._place, self._observer = linear, parameters, place, observer
        self._weight, self._dtype = torch.empty(0), torch.float32
        put(linear, "weight", torch.zeros((), device=place).expand(linear.weight.shape))
        linear.forward = self

    @contextmanager
    def holding(self, dtype: torch.dtype) -> Iterator[None]:
        """For products in this type. A head of 16 bits is widened only block by block."""
        self._dtype = dtype
        self._weight = self._parameters.read(self.name, self._place, None if dtype == torch.float32 else dtype)
        try:
            yield
        finally:
            self._weight = torch.empty(0)

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = _HeadFunction.apply(hidden[self.chosen], self)[None]  # type: ignore[no-untyped-call]
        return logits if self._linear.bias is None else logits + self._linear.bias

    def product(self, hidden: torch.Tensor) -> torch.Tensor:
        logits, inputs = hidden.new_empty(len(hidden), len(self._weight)), hidden.to(self._dtype)
        for tokens, block in self._blocks():
            logits[:, tokens] = inputs @ block.T
        return logits

    def hidden_gradient(self, hidden: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        total, gradient = torch.zeros_like(hidden), gradient.to(self._dtype)
        for tokens, block in self._blocks():
            total += gradient[:, tokens].contiguous() @ block
        self._observer().see_head_gradient(self._weight, hidden, gradient)
        return total

    def _blocks(self) -> Iterator[tuple[slice, torch.Tensor]]:
        is_ready = self._weight.dtype == self._dtype and not self._weight.is_cpu
        height = len(self._weight) if is_ready else max(1, HEAD_WEIGHTS_AT_ONCE // self._weight.shape[1])
        for start in range(0, len(self._weight), height):
            yield slice(start, start + height), self._weight[start : start + height].to(self._dtype)


class _HeadFunction(torch.autograd.Function):
    """autograd would hold all the widened blocks."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, head: Head) -> torch.Tensor:
        context.head, context.hidden = head, hidden.detach()
        return head.product(hidden)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.head.hidden_gradient(context.hidden, gradients[0]), None
