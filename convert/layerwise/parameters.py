"""The parameters of transformers' model, decoded from a checkpoint's weights when they are needed.

Embeddings and the output head are too large to hold, so they are read as far as each call needs them.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from math import prod
from typing import Any

import numpy as np
import torch
import xxhash

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.matching.binding import Aliases
from arch.matching.in_memory import in_memory
from arch.matching.naming import plain_names
from arch.repack import Repacker, Source, Transpose, zeros
from convert.arrays import BF16, F16, Array, Scratch, as_bytes
from convert.layerwise.collector import Observer
from convert.model.model import Model
from convert.rows import PIECE_WEIGHTS, RowReader, row_ranges

HEAD_WEIGHTS_AT_ONCE = 2**24
_AS_TORCH = {BF16: torch.bfloat16, F16: torch.float16}


class Parameters:
    """Names are those of the skeleton's `state_dict`."""

    def __init__(self, skeleton: Any, family: Family[DecoderConfig], model: Model, pool: Executor) -> None:
        self._weights, self._pool, self._local = model.weights, pool, threading.local()
        tensors = skeleton.state_dict(keep_vars=True)
        self.name_of = plain_names(tensors).stored  # by plain name, for the text model
        shapes = {plain: tuple(tensors[name].shape) for plain, name in self.name_of.items()}
        head, embedding = skeleton.get_output_embeddings().weight, skeleton.get_input_embeddings().weight
        solved = in_memory(family, shapes, model.outputs)
        self.outputs = solved.outputs

        aliases = Aliases(family, {name: weight.shape for name, weight in model.weights.items()})
        self.recipes: dict[str, Repacker] = {}
        for plain, name in self.name_of.items():
            if plain in solved.parameters:
                self.recipes[name] = solved.parameters[plain]
            elif stored := aliases.stored_name(plain):  # such as integers that the file holds as keys
                self.recipes[name] = Source(stored, model.weights[stored].shape)
            elif plain.endswith("bias"):  # which was left out for being all zeros
                self.recipes[name] = zeros(*shapes[plain])
        if head is embedding:
            twins = [name for name, tensor in tensors.items() if tensor is embedding]
            known = next(self.recipes[name] for name in twins if name in self.recipes)
            self.recipes = dict.fromkeys(twins, known) | self.recipes

    def read(self, name: str, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        """The whole parameter, in the shape and type of `like`."""
        values = torch.empty(like.shape, dtype=like.dtype, device=device)
        self.read_rows(name, np.arange(prod(self.recipes[name].shape[:-1])), values)
        return values

    def read_rows(self, name: str, rows: Array, out: torch.Tensor) -> None:
        """Rows are counted over all axes but the last."""
        if not out.numel():
            return
        recipe = self.recipes[name]
        if isinstance(recipe, Transpose) and np.array_equal(rows, rows[0] + np.arange(recipe.shape[-2])):
            # One whole matrix. Each thread would read all of it for its few rows, so they share out its columns.
            width, number = recipe.shape[-1], rows[0] // len(rows)
            self._read(recipe.of, number * width + np.arange(width), out.view(len(rows), width).T)
        else:
            self._read(recipe, rows, out.view(len(rows), -1))

    def _read(self, recipe: Repacker, rows: Array, matrix: torch.Tensor) -> None:
        step = max(1, PIECE_WEIGHTS // matrix.shape[1])

        def read_run(start: int) -> Array:
            scratch = self._scratch()
            reader = RowReader(lambda source, first, last: self._weights[source].rows(first, last, scratch), scratch)
            return reader.rows(recipe, rows[start : start + step])

        def fill_run(start: int) -> None:
            """It leaves torch out, which would start a team of threads for each of ours."""
            from convert.kernels.floats import widened

            values = read_run(start)
            wide = widened(values, self._local.scratch) if values.dtype in _AS_TORCH else values
            matrix[start : start + step].numpy()[...] = wide

        starts = range(0, len(rows), step)
        if matrix.is_cpu:
            list(self._pool.map(fill_run, starts))
            return
        # Only this thread touches the device, since torch's MPS backend can crash if several do.
        for start, values in zip(starts, self._pool.map(lambda start: read_run(start).copy(), starts), strict=True):
            tensor = torch.from_numpy(values)  # 16 bits cross to the device faster than 32
            matrix[start : start + step].copy_(tensor.view(_AS_TORCH.get(values.dtype, tensor.dtype)).to(matrix.device))

    def checksum(self, names: Iterable[str]) -> str:
        """Of every value of the weights that these parameters are made from."""

        def of_run(run: tuple[str, range]) -> bytes:
            source, rows = run
            return xxhash.xxh3_64_digest(as_bytes(self._weights[source].rows(rows.start, rows.stop, self._scratch())))

        digest = xxhash.xxh3_128()
        for name in names:
            sources = dict.fromkeys(source.name for source in self.recipes[name].sources())
            runs = [(source, rows) for source in sources for rows in row_ranges(self._weights[source].shape)]
            digest.update(b"".join(self._pool.map(of_run, runs)))
        return digest.hexdigest()

    def _scratch(self) -> Scratch:
        scratch: Scratch = vars(self._local).setdefault("scratch", Scratch())
        scratch.release()
        return scratch


def put(root: torch.nn.Module, name: str, values: torch.Tensor) -> None:
    """Replace a parameter or a buffer."""
    path, _, last = name.rpartition(".")
    module = root.get_submodule(path)
    is_parameter = isinstance(getattr(module, last), torch.nn.Parameter)
    setattr(module, last, torch.nn.Parameter(values, requires_grad=False) if is_parameter else values)


def names_under(prefix: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if name.startswith(f"{prefix}.")]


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
