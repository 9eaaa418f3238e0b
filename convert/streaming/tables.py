"""Embeddings and the output head, which are too large to hold: they are read as far as each call needs them."""

from typing import Any

import numpy as np
import torch

from convert.streaming.parameters import Parameters, put

HEAD_WEIGHTS_AT_ONCE = 2**24


def look_up_on_demand(embedding: Any, name: str, parameters: Parameters, device: torch.device) -> None:
    """The module's own `forward` runs, on a table of just the rows that it is asked for."""
    forward, width = embedding.forward, embedding.weight.shape[1]
    blank = torch.zeros((), device=device).expand(embedding.weight.shape)  # for code that asks about its device

    def look_up(ids: torch.Tensor) -> Any:
        rows, positions = ids.unique(return_inverse=True)
        table = torch.empty(len(rows), width, device=device)
        parameters.read_rows(name, rows.cpu().numpy(), table)
        put(embedding, "weight", table)
        values = forward(positions)
        put(embedding, "weight", blank)
        return values

    put(embedding, "weight", blank)
    embedding.forward, embedding.padding_idx = look_up, None


class Head:
    """Stands in for the output head's `forward`. It gives logits for `positions` alone."""

    def __init__(self, linear: Any, name: str, parameters: Parameters, device: torch.device) -> None:
        self.positions = slice(None)
        self._linear, self._name, self._parameters = linear, name, parameters
        put(linear, "weight", torch.zeros((), device=device).expand(linear.weight.shape))
        linear.forward = self

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden[:, self.positions]
        tokens, width = self._parameters.recipes[self._name].shape
        logits = hidden.new_empty(*hidden.shape[:-1], tokens)
        block = hidden.new_empty(min(tokens, max(1, HEAD_WEIGHTS_AT_ONCE // width)), width)
        for start in range(0, tokens, len(block)):
            rows = np.arange(start, min(start + len(block), tokens))
            self._parameters.read_rows(self._name, rows, block[: len(rows)])
            logits[..., start : start + len(rows)] = hidden @ block[: len(rows)].T
        return logits if self._linear.bias is None else logits.add_(self._linear.bias)
