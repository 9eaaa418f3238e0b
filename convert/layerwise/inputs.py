"""The inputs of each matrix, as llama.cpp would have them, taken from the products that a layer computes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from arch.base.output import Feed, Output
from convert.arrays import Array
from convert.layerwise.device import PRODUCTS
from convert.layerwise.observer import Observer, RoutedTokens

_COPIES = (torch.ops.aten._to_copy, torch.ops.aten.clone)  # as where a router casts its weights
_PLAIN = (torch.Tensor, torch.nn.Parameter)  # other kinds may have no storage
_QUERIES = ("attn_q", "attn_q_b")


@dataclass(frozen=True)
class Multiplied:
    """A parameter as a product has shown it: a stack of matrices. An absorbed GGUF tensor goes by its own name."""

    name: str
    matrices: int
    columns: int
    matrix_size: int = 0
    column_stride: int = 1

    def places_of(self, elements: Array) -> tuple[Array, Array]:
        """The matrix and the column of each of these flat indices."""
        return elements // self.matrix_size, elements // self.column_stride % self.columns


@dataclass(frozen=True)
class Inputs:
    of: Multiplied
    first: int  # the number of the first of these matrices within the stack
    values: torch.Tensor  # [chunks, matrices, tokens, columns]
    routed: RoutedTokens | None = None  # if they are a routed expert's


class Listener:
    """An algorithm that goes by the inputs of matrices."""

    def begin_layer(self, outputs: Sequence[Output]) -> None:
        """`outputs` are the GGUF tensors that the layer's parameters make."""

    def begin_experts(self, hidden: Iterable[torch.Tensor]) -> None:
        """As for an `Observer`."""

    def see(self, inputs: Inputs) -> None:
        """Experts come one after the other, and all other matrices batch by batch."""

    def results(self) -> dict[str, Array]:
        """What the journal keeps of the layer, which has ended."""
        return {}


class _Watched(NamedTuple):
    """A parameter, or one expert's part of it."""

    name: str
    size: int  # in values
    expert: int
    experts: int


class _Products(TorchDispatchMode):
    def __init__(self, observer: "InputObserver") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observer = observer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in PRODUCTS:
            *_, left, right = (each for each in args if isinstance(each, torch.Tensor))
            if self._observer.watches(right):
                self._observer.see_product(left, right, result)
            if self._observer.watches(left):
                self._observer.see_product(right.mT, left.mT, result.mT)
        elif func.overloadpacket in _COPIES:
            self._observer.see_copy(args[0], result)
        return result


class InputObserver(Observer):
    def __init__(self, name_of: Mapping[str, str], listeners: Sequence[Listener]) -> None:
        """`name_of` has the skeleton's names by plain name."""
        self._name_of, self._listeners = name_of, listeners
        # By the storage itself: its address may go to another tensor once it is freed.
        self._watched: WeakKeyDictionary[torch.UntypedStorage, _Watched] = WeakKeyDictionary()
        self._normalised: set[str] = set()
        self._latent: _LatentAttention | None = None

    @contextmanager
    def observing(self, outputs: Sequence[Output]) -> Iterator[None]:
        normalised = (output.repacker for output in outputs if output.feed is Feed.NORMALISED)
        self._normalised = {self._name_of[source.name] for repacker in normalised for source in repacker.sources()}
        self._latent = _LatentAttention(outputs, self._name_of) if any(map(is_absorbed, outputs)) else None
        for listener in self._listeners:
            listener.begin_layer(outputs)
        with _Products(self):
            yield
        self._watched.clear()

    def watch(self, name: str, values: torch.Tensor, expert: int = 0, experts: int = 1) -> None:
        self._watched[values.untyped_storage()] = _Watched(name, values.numel(), expert, experts)

    def begin_experts(self, hidden: Iterable[torch.Tensor]) -> None:
        for listener in self._listeners:
            listener.begin_experts(hidden)

    def see_attention(self, weights: torch.Tensor) -> None:
        if self._latent and not self.is_repeating:
            self._tell(self._latent.attended(weights))

    def watches(self, matrix: torch.Tensor) -> bool:
        return not self.is_repeating and matrix.untyped_storage() in self._watched

    def see_copy(self, original: torch.Tensor, copy: torch.Tensor) -> None:
        watched = self._watched.get(original.untyped_storage()) if type(original) in _PLAIN else None
        if watched and copy.numel() == watched.size and copy.stride() == original.stride():
            self._watched[copy.untyped_storage()] = watched

    def see_product(self, inputs: torch.Tensor, matrix: torch.Tensor, result: torch.Tensor) -> None:
        """result = inputs @ matrix, perhaps for a stack of them."""
        name, size, expert, experts = self._watched[matrix.untyped_storage()]
        columns, matrix_size = matrix.shape[-2], prod(matrix.shape[-2:])
        stacked = len(matrix) if matrix.ndim == 3 and matrix.stride(0) else 1
        if stacked * matrix_size != size:
            return
        if name in self._normalised:
            inputs = torch.rms_norm(inputs, [columns])
        multiplied = Multiplied(name, experts * stacked, columns, matrix_size, matrix.stride(-2))
        self._tell(Inputs(multiplied, expert * stacked, inputs.reshape(1, stacked, -1, columns), self.routed))
        if self._latent:
            self._tell(self._latent.see_product(name, inputs, result))

    def results(self) -> dict[str, Array]:
        return {name: values for listener in self._listeners for name, values in listener.results().items()}

    def _tell(self, inputs: Inputs | None) -> None:
        if inputs:
            for listener in self._listeners:
                listener.see(inputs)


class _LatentAttention:
    """The inputs of the two matrices that llama.cpp absorbs into attention, which transformers never forms."""

    def __init__(self, outputs: Sequence[Output], name_of: Mapping[str, str]) -> None:
        by_feed = {output.feed: output for output in outputs}
        self._keys, self._values = by_feed[Feed.QUERY_HEADS], by_feed[Feed.ATTENDED_LATENT]
        queries = next(output.repacker for output in outputs if output.module in _QUERIES)
        self._query_name = name_of[queries.sources()[0].name]
        self._expansion_name = name_of[self._values.repacker.sources()[0].name]  # kv_b_proj
        self._latents: torch.Tensor | None = None

    def see_product(self, name: str, inputs: torch.Tensor, result: torch.Tensor) -> Inputs | None:
        """Return the inputs of `attn_k_b`, if the product has made them."""
        if name == self._expansion_name:
            self._latents = inputs
        if name != self._query_name:
            return None
        heads, _, columns = self._keys.repacker.shape
        queries = result.reshape(1, -1, heads, result.shape[-1] // heads)[..., :columns]
        return _absorbed(self._keys, queries.transpose(1, 2))

    def attended(self, weights: torch.Tensor) -> Inputs | None:
        """Return the inputs of `attn_v_b`, from attention's weights."""
        if self._latents is None:
            return None
        chunks, heads, queries, keys = weights.shape
        latents = self._latents.reshape(chunks, -1, self._latents.shape[-1])[:, :keys]
        attended = weights.reshape(chunks, -1, keys).to(latents.dtype) @ latents
        return _absorbed(self._values, attended.view(chunks, heads, queries, -1))


def is_absorbed(output: Output) -> bool:
    return output.feed in (Feed.QUERY_HEADS, Feed.ATTENDED_LATENT)


def _absorbed(output: Output, values: torch.Tensor) -> Inputs:
    return Inputs(Multiplied(output.name, values.shape[1], values.shape[3]), 0, values)
