"""The imatrix: the sums of the squares of each matrix's inputs, taken from the products that a layer computes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from arch.base.output import Feed, Output, Role
from arch.repack import origins
from convert.arrays import F32, Array
from convert.containers.imatrix import Sums
from convert.errors import InputError
from convert.layerwise.device import PRODUCTS
from convert.layerwise.observer import Observer
from convert.plan.imatrix import has_inputs

_COPIES = (torch.ops.aten._to_copy, torch.ops.aten.clone)  # as where a router casts its weights
_PLAIN = (torch.Tensor, torch.nn.Parameter)  # other kinds may have no storage
_QUERIES = ("attn_q", "attn_q_b")


@dataclass
class _Tally:
    """The inputs of one parameter, which may be a stack of matrices. The sums stay on the device."""

    squares: torch.Tensor  # [matrices, columns]
    counts: Array  # [matrices]
    matrix_size: int = 0
    column_stride: int = 1

    @classmethod
    def empty(cls, matrices: int, columns: int, like: torch.Tensor) -> "_Tally":
        dtype = torch.float32 if like.is_mps else torch.float64  # MPS has no F64
        return cls(like.new_zeros(matrices, columns, dtype=dtype), np.zeros(matrices))

    def add(self, first: int, inputs: torch.Tensor) -> None:
        """`inputs` are [chunks, matrices, tokens, columns]."""
        chunks, count, tokens, _ = inputs.shape
        # torch sums BF16 in F32, and rounds only the result, as finely as the inputs are.
        self.squares[first : first + count] += inputs.square().sum(dim=2).sum(dim=0, dtype=self.squares.dtype)
        self.counts[first : first + count] += chunks * tokens


class _Products(TorchDispatchMode):
    def __init__(self, collector: "ImatrixCollector") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._collector = collector

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in PRODUCTS:
            *_, left, right = (each for each in args if isinstance(each, torch.Tensor))
            if self._collector.watches(right):
                self._collector.see_product(left, right, result)
            if self._collector.watches(left):
                self._collector.see_product(right.mT, left.mT, result.mT)
        elif func.overloadpacket in _COPIES:
            self._collector.see_copy(args[0], result)
        return result


class ImatrixCollector(Observer):
    def __init__(self, name_of: Mapping[str, str], is_blank: Callable[[str], bool]) -> None:
        """`name_of` has the skeleton's names by plain name. A GGUF tensor that `is_blank` needs no importances."""
        self._name_of, self._is_blank = name_of, is_blank
        # By the storage itself: its address may go to another tensor once it is freed.
        self._watched: WeakKeyDictionary[torch.UntypedStorage, tuple[str, int, int, int]] = WeakKeyDictionary()
        self._outputs: Sequence[Output] = ()
        self._tallies: dict[str, _Tally] = {}
        self._normalised: set[str] = set()
        self._latent: _LatentAttention | None = None

    @contextmanager
    def observing(self, outputs: Sequence[Output]) -> Iterator[None]:
        self._outputs, self._tallies = outputs, {}
        normalised = (output.repacker for output in outputs if output.feed is Feed.NORMALISED)
        self._normalised = {self._name_of[source.name] for repacker in normalised for source in repacker.sources()}
        is_absorbed = any(output.feed is Feed.ATTENDED_LATENT for output in outputs)
        self._latent = _LatentAttention(outputs, self._name_of) if is_absorbed else None
        with _Products(self):
            yield
        self._watched.clear()

    def watch(self, name: str, values: torch.Tensor, expert: int = 0, experts: int = 1) -> None:
        self._watched[values.untyped_storage()] = name, values.numel(), expert, experts

    def see_attention(self, weights: torch.Tensor) -> None:
        if self._latent and not self.is_repeating:
            self._latent.see_attention(weights)

    def watches(self, matrix: torch.Tensor) -> bool:
        return not self.is_repeating and matrix.untyped_storage() in self._watched

    def see_copy(self, original: torch.Tensor, copy: torch.Tensor) -> None:
        watched = self._watched.get(original.untyped_storage()) if type(original) in _PLAIN else None
        if watched and copy.numel() == watched[1] and copy.stride() == original.stride():
            self._watched[copy.untyped_storage()] = watched

    def see_product(self, inputs: torch.Tensor, matrix: torch.Tensor, result: torch.Tensor) -> None:
        """result = inputs @ matrix, perhaps for a stack of them."""
        name, size, expert, experts = self._watched[matrix.untyped_storage()]
        columns, matrix_size = matrix.shape[-2], prod(matrix.shape[-2:])
        stacked = len(matrix) if matrix.ndim == 3 and matrix.stride(0) else 1
        if stacked * matrix_size != size:
            return
        if name not in self._tallies:
            self._tallies[name] = replace(
                _Tally.empty(experts * stacked, columns, inputs),
                matrix_size=matrix_size,
                column_stride=matrix.stride(-2),
            )
        if name in self._normalised:
            inputs = torch.rms_norm(inputs, [columns])
        self._tallies[name].add(expert * stacked, inputs.reshape(1, stacked, -1, columns))
        if self._latent:
            self._latent.see_product(name, inputs, result)

    def results(self) -> dict[str, Array]:
        """For each GGUF tensor, its `.squares` and its `.counts`."""
        for tally in self._tallies.values():
            tally.squares = tally.squares.cpu()
        absorbed = self._latent.tallies if self._latent else {}
        found: dict[str, Array] = {}
        for output in self._outputs:
            own = absorbed.get(output.name)
            sums = Sums(own.squares.cpu().numpy(), own.counts[:1]) if own else self._traced(output)
            if sums:
                with np.errstate(over="ignore"):
                    found[f"{output.name}.squares"] = (sums.squares * output.feed_scale**2).astype(F32)
                found[f"{output.name}.counts"] = sums.counts
            if has_inputs(output) and not (sums and (sums.squares.any() or self._is_blank(output.name))):
                raise _unmeasured(output.name, is_zero=bool(sums))
        return found

    def _traced(self, output: Output) -> Sums | None:
        """Each column of a GGUF matrix has the inputs of the parameter's column that its first row comes from."""
        *leading, rows, columns = 1, *output.repacker.shape
        matrices = prod(leading)
        first_rows = (np.arange(matrices)[:, None] * rows * columns + np.arange(columns)).ravel()
        squares, counts = np.zeros(matrices * columns), np.zeros(matrices)
        for plain, places, elements in origins(output.repacker, first_rows):
            if tally := self._tallies.get(self._name_of.get(plain, "")):
                matrix, column = elements // tally.matrix_size, elements // tally.column_stride % tally.squares.shape[1]
                # Groups of rows with inputs of their own are averaged: llama-quantize takes one row for a matrix.
                measured = tally.squares.numpy()
                squares[places] = measured[matrix, column] if matrices > 1 else measured.mean(axis=0)[column]
                counts[places // columns] = tally.counts[matrix]
        if not counts.any():
            return None
        is_routed = output.role in (Role.EXPERT, Role.EXPERT_DOWN)
        return Sums(squares.reshape(matrices, columns), counts if is_routed else counts[:1])


class _LatentAttention:
    """The inputs of the two matrices that llama.cpp absorbs into attention, which transformers never forms."""

    def __init__(self, outputs: Sequence[Output], name_of: Mapping[str, str]) -> None:
        by_feed = {output.feed: output for output in outputs}
        self._keys, self._values = by_feed[Feed.QUERY_HEADS], by_feed[Feed.ATTENDED_LATENT]
        queries = next(output.repacker for output in outputs if output.module in _QUERIES)
        self._query_name, self._expansion_name = (
            name_of[each.sources()[0].name] for each in (queries, self._values.repacker)
        )
        self.tallies: dict[str, _Tally] = {}
        self._latents: torch.Tensor | None = None

    def see_product(self, name: str, inputs: torch.Tensor, result: torch.Tensor) -> None:
        if name == self._expansion_name:
            self._latents = inputs
        elif name == self._query_name:
            heads, _, columns = self._keys.repacker.shape
            queries = result.reshape(1, -1, heads, result.shape[-1] // heads)[..., :columns]
            self._add(self._keys, queries.transpose(1, 2))

    def see_attention(self, weights: torch.Tensor) -> None:
        if self._latents is not None:
            chunks, heads, queries, keys = weights.shape
            latents = self._latents.reshape(chunks, -1, self._latents.shape[-1])[:, :keys]
            attended = weights.reshape(chunks, -1, keys).to(latents.dtype) @ latents
            self._add(self._values, attended.view(chunks, heads, queries, -1))

    def _add(self, output: Output, inputs: torch.Tensor) -> None:
        if output.name not in self.tallies:
            self.tallies[output.name] = _Tally.empty(inputs.shape[1], inputs.shape[3], inputs)
        self.tallies[output.name].add(0, inputs)


def _unmeasured(name: str, *, is_zero: bool) -> InputError:
    if is_zero:
        return InputError(
            f"every input of {name} was zero, so it has no importances. The weights before it are zero or damaged: "
            "check the checkpoint, or convert it without calibrating."
        )
    return InputError(
        f"transformers {transformers.__version__} was never seen to multiply by {name}, so it has no importances. "
        "Raise --context if it is only a few tokens, or try --device cpu or another version of transformers."
    )
