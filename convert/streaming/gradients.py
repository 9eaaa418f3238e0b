"""How much the predictions mind noise in each matrix, taken from its gradients.

Small, independent errors in weights raise the KL divergence by half of each error's variance times the square of that
weight's gradient. A quantiser's errors are about as large as a fixed share of their row, so each squared gradient is
weighed by its row's mean square.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
import torch

from arch.output import Output
from arch.tracing import origins
from convert.arrays import Array
from convert.streaming.heap import return_freed_memory
from convert.streaming.statistics import Observer

_SAMPLES = 2**18  # elements of a GGUF tensor, which is enough to meet every row and column of its parameter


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


class Gradients(Observer):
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
