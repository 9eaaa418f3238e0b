"""What an algorithm gets to see of a layer. The layer pass itself knows no algorithm."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from arch.base.output import Output
from convert.arrays import Array


class RoutedTokens(NamedTuple):
    tokens: torch.Tensor  # their places in the text
    weights: torch.Tensor  # [tokens, 1]


class Observer:
    """This one keeps nothing."""

    is_repeating = False  # the layer computes something for the second time, on its way back to the experts
    routed: RoutedTokens | None = None  # while a routed expert runs

    @contextmanager
    def observing(self, outputs: Sequence[Output]) -> Iterator[None]:
        """`outputs` are the GGUF tensors that the layer's parameters make."""
        yield

    def watch(self, name: str, values: torch.Tensor, expert: int = 0, experts: int = 1) -> None:
        """From now on, this tensor is this parameter, or one expert's part of it."""

    def begin_experts(self, hidden: Iterable[torch.Tensor]) -> None:
        """The routed experts are about to run. `hidden` is the input of them all, batch by batch."""

    def watch_table(self, name: str, rows: torch.Tensor) -> None:
        """These rows of an embedding are about to be looked up."""

    def see_attention(self, weights: torch.Tensor) -> None:
        """They are [chunks, heads, some queries, the keys up to the last of those]."""

    def see_gradient(self, name: str, values: torch.Tensor, gradient: torch.Tensor) -> None:
        """Of one expert's part of a parameter."""

    def see_head_gradient(self, head: torch.Tensor, inputs: torch.Tensor, gradient: torch.Tensor) -> None:
        """That of the logits, which are `inputs @ head.T`."""

    def results(self) -> dict[str, Array]:
        """What the journal keeps of the layer that was observed last."""
        return {}
