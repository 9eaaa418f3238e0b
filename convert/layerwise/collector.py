"""The imatrix: the sums of the squares of each matrix's inputs."""

from collections.abc import Callable, Mapping, Sequence
from math import prod

import numpy as np
import torch
import transformers

from arch.base.output import Output, Role
from arch.repack import origins
from convert.arrays import F32, Array
from convert.containers.imatrix import Sums
from convert.errors import InputError
from convert.layerwise.inputs import Inputs, Listener
from convert.plan.imatrix import has_inputs

_SQUARES, _COUNTS = ".squares", ".counts"  # they end the names of a journal's arrays


class _Tally:
    """The inputs of one parameter, which may be a stack of matrices. The sums stay on the device."""

    def __init__(self, first: Inputs) -> None:
        self.of = first.of
        dtype = torch.float32 if first.values.is_mps else torch.float64  # MPS has no F64
        self.squares = first.values.new_zeros(self.of.matrices, self.of.columns, dtype=dtype)
        self.counts = np.zeros(self.of.matrices)

    def add(self, inputs: Inputs) -> None:
        chunks, count, tokens, _ = inputs.values.shape
        matrices = slice(inputs.first, inputs.first + count)
        # torch sums BF16 in F32, and rounds only the result, as finely as the inputs are.
        self.squares[matrices] += inputs.values.square().sum(dim=2).sum(dim=0, dtype=self.squares.dtype)
        self.counts[matrices] += chunks * tokens


class ImatrixCollector(Listener):
    def __init__(self, name_of: Mapping[str, str], is_blank: Callable[[str], bool]) -> None:
        """`name_of` has the skeleton's names by plain name. A GGUF tensor that `is_blank` needs no importances."""
        self._name_of, self._is_blank = name_of, is_blank
        self._outputs: Sequence[Output] = ()
        self._tallies: dict[str, _Tally] = {}

    def begin_layer(self, outputs: Sequence[Output]) -> None:
        self._outputs, self._tallies = outputs, {}

    def see(self, inputs: Inputs) -> None:
        if inputs.of.name not in self._tallies:
            self._tallies[inputs.of.name] = _Tally(inputs)
        self._tallies[inputs.of.name].add(inputs)

    def results(self) -> dict[str, Array]:
        """Two arrays for each GGUF tensor, which `sums_in` puts together again."""
        for tally in self._tallies.values():
            tally.squares = tally.squares.cpu()
        found: dict[str, Array] = {}
        for output in self._outputs:
            absorbed = self._tallies.get(output.name)
            sums = Sums(absorbed.squares.numpy(), absorbed.counts[:1]) if absorbed else self._traced(output)
            if sums:
                with np.errstate(over="ignore"):
                    found[output.name + _SQUARES] = (sums.squares * output.feed_scale**2).astype(F32)
                found[output.name + _COUNTS] = sums.counts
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
                matrix, column = tally.of.places_of(elements)
                # Groups of rows with inputs of their own are averaged: llama-quantize takes one row for a matrix.
                measured = tally.squares.numpy()
                squares[places] = measured[matrix, column] if matrices > 1 else measured.mean(axis=0)[column]
                counts[places // columns] = tally.counts[matrix]
        if not counts.any():
            return None
        is_routed = output.role in (Role.EXPERT, Role.EXPERT_DOWN)
        return Sums(squares.reshape(matrices, columns), counts if is_routed else counts[:1])


def sums_in(arrays: Mapping[str, Array]) -> dict[str, Sums]:
    """Each tensor's entry, from a collector's results. Other listeners' arrays may be among them."""
    names = [name.removesuffix(_SQUARES) for name in arrays if name.endswith(_SQUARES)]
    return {name: Sums(arrays[name + _SQUARES], arrays[name + _COUNTS]) for name in names}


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
