"""The costly directions of a layer's matrices, found from the gradients of the Fisher pass."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch

from arch.base.output import Output, Role
from arch.repack import origins
from convert.arrays import Array
from convert.layerwise.model import LayerwiseModel
from convert.layerwise.rounding.directions import MOST_ROWS, costly_directions, row_blocks, row_gain
from convert.layerwise.rounding.gatherer import place_for_rounding
from convert.plan.rounding import EMBEDDING, head_of
from convert.plan.types import free_matrices
from convert.rows import row_ranges
from convert.write.pieces import PIECE_WEIGHTS

DIRECTIONS, GAIN = ".directions", ".gain"  # they end the names of a journal's arrays
_MOST_GAIN = 0.95  # above this, feedback between rows is not worth its time
_FEWEST_TOKENS = 256
_WITHOUT_GAIN = (Role.MLP, Role.EXPERT, Role.OUTPUT)


class DirectionFinder:
    def __init__(self, model: LayerwiseModel) -> None:
        self._model = model
        whole = model.runnable.model
        free = {output.name for output in free_matrices(whole)} - {head_of(whole)}
        self._outputs: dict[str, list[Output]] = defaultdict(list)  # by the one parameter that they are made from
        for output in model.parameters.outputs:
            if output.name in free and _may_have_directions(output):
                names = {model.parameters.name_of[source.name] for source in output.repacker.sources()}
                if len(names) == 1:
                    self._outputs[names.pop()].append(output)
        self._gradients: dict[str, list[torch.Tensor]] = defaultdict(list)

    @contextmanager
    def watching(self, layer: int) -> Iterator[None]:
        """The linear layers that run in this block will show the gradients of their outputs."""

        def tap(name: str, _module: object, _inputs: object, result: torch.Tensor) -> None:
            if result.requires_grad:
                result.register_hook(partial(self.see, name))

        with ExitStack() as hooks:
            for name, module in self._model.linear_layers(layer).items():
                hooks.enter_context(module.register_forward_hook(partial(tap, name)))
            yield

    def see(self, name: str, gradient: torch.Tensor) -> None:
        """Keep the gradient at the output of this parameter."""
        if name in self._outputs and gradient.shape[-1] <= MOST_ROWS:
            self._gradients[name].append(gradient.detach().flatten(0, -2).to(torch.bfloat16, copy=True))

    def see_experts(self, names: Iterable[str], gradient: torch.Tensor) -> None:
        """Keep the gradient at the sum of the experts' outputs, which all their down projections share."""
        for name in names:
            self.see(name, gradient)

    def results(self) -> dict[str, Array]:
        """The directions and the gain of each GGUF tensor for which they are worth using."""
        found: dict[str, Array] = {}
        for name, parts in self._gradients.items():
            gradients = torch.cat(parts).to(place_for_rounding(self._model))
            if len(gradients) < _FEWEST_TOKENS or not gradients.isfinite().all():
                continue
            for output in self._outputs[name]:
                if (places := _places_of(output, gradients.shape[1])) is None:
                    continue
                directions = costly_directions(gradients[:, places])
                gain = _gain_of(output, directions)
                if gain < _MOST_GAIN:
                    found[output.name + DIRECTIONS] = directions.cpu().numpy().astype(np.float16)
                    found[output.name + GAIN] = np.array(gain)
        return found


def _may_have_directions(output: Output) -> bool:
    if output.role in _WITHOUT_GAIN or (output.role is Role.EMBEDDING and output.name != EMBEDDING):
        return False
    return len(output.repacker.shape) == 2 or output.role is Role.EXPERT_DOWN


def _gain_of(output: Output, directions: torch.Tensor) -> float:
    """The share of the tensor's cost that feedback along these directions leaves."""
    if not directions.numel():
        return 1.0
    if output.name != EMBEDDING:  # whose directions lie along each row. Other rows feed each other only within a piece
        first_piece = next(row_ranges(output.repacker.shape, PIECE_WEIGHTS))
        directions = directions[: len(first_piece)]
    return row_gain(row_blocks(directions))


def _places_of(output: Output, width: int) -> Array | None:
    """Where each of its outputs lies in its parameter's, which are `width` wide. None if they are not all there."""
    rows, columns = output.repacker.shape[-2:]
    # These two write the residual stream as it is.
    if output.name == EMBEDDING:
        return np.arange(width) if width == columns else None
    if output.role is Role.EXPERT_DOWN:
        return np.arange(width) if width == rows else None
    places, source = np.full(rows, -1), output.repacker.sources()[0]
    for _, own, elements in origins(output.repacker, np.arange(rows) * columns):
        places[own] = elements // columns
    return places if source.shape == (width, columns) and places.min() >= 0 else None
