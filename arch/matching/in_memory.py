"""How transformers' parameters are made from a checkpoint's weights.

A family reads both: the names that a publisher stores, and those that transformers holds in memory. So each GGUF tensor
has two repackers, and equating them solves for the parameters.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.base.output import Output
from arch.base.scope import Inventory
from arch.errors import ArchError
from arch.matching.binding import Mtp, outputs_of
from arch.repack import Combine, Concat, Map, Repacker, Reshape, Source, Take, Transpose


@dataclass(frozen=True)
class InMemory:
    outputs: tuple[Output, ...]  # the GGUF tensors, as repackers of the parameters
    parameters: Mapping[str, Repacker]  # by plain name, as repackers of the checkpoint's weights


def in_memory(family: Family[DecoderConfig], parameters: Inventory, stored: Iterable[Output]) -> InMemory:
    """`stored` are the GGUF tensors as repackers of the checkpoint's weights."""
    recipes = family.restore(parameters)
    inventory = restored_inventory(parameters, recipes)
    outputs = tuple(
        replace(output, repacker=_substituted(output.repacker, recipes))
        for output in outputs_of(family, inventory, Mtp.OMIT)
    )
    values = {output.name: output.repacker for output in stored}
    solver = _Solver()
    for output in outputs:
        if absent := [each.name for each in output.repacker.sources() if parameters.get(each.name) != each.shape]:
            raise ArchError(
                f"transformers builds another model from config.json than the weights are for: it has no {absent[0]} "
                "of their shape. Save the config with transformers 5, and check that it loads the model."
            )
        if output.name in values:
            solver.equate(output.repacker, values[output.name])
    return InMemory(outputs, {name: value for name, value in solver.solved.items() if name in parameters})


def restored_inventory(inventory: Inventory, recipes: Mapping[str, Repacker]) -> Inventory:
    """With the tensors that a family's `restore` makes, in place of those that they are made from."""
    used = {source.name for recipe in recipes.values() for source in recipe.sources()}
    kept = {name: shape for name, shape in inventory.items() if name not in used}
    return kept | {name: recipe.shape for name, recipe in recipes.items()}


def _substituted(step: Repacker, recipes: Mapping[str, Repacker]) -> Repacker:
    match step:
        case Source():
            return recipes.get(step.name, step)
        case Concat():
            return replace(step, parts=tuple(_substituted(part, recipes) for part in step.parts))
        case Combine():
            return replace(step, left=_substituted(step.left, recipes), right=_substituted(step.right, recipes))
        case Reshape() | Take() | Transpose() | Map():
            return replace(step, of=_substituted(step.of, recipes))
    return step


class _Solver:
    def __init__(self) -> None:
        self.solved: dict[str, Repacker] = {}
        # By a tensor and its axis: the slices of it that are known so far, and their positions.
        self._slices: dict[tuple[Repacker, int], list[tuple[list[int], Repacker]]] = defaultdict(list)

    def equate(self, unknown: Repacker, value: Repacker) -> None:
        if isinstance(unknown, Source):
            self.solved.setdefault(unknown.name, value)
        elif _is_same_step(unknown, value):
            for inner_unknown, inner_value in zip(unknown.inputs, value.inputs, strict=True):
                self.equate(inner_unknown, inner_value)
        elif isinstance(unknown, Reshape):
            self.equate(unknown.of, value.reshape(*unknown.of.shape))
        elif isinstance(unknown, Transpose):
            self.equate(unknown.of, value.transpose())
        elif isinstance(unknown, Concat):
            for part, start, stop in zip(unknown.parts, unknown.starts, unknown.starts[1:], strict=False):
                self.equate(part, value.slice(unknown.axis, start, stop))
        elif isinstance(unknown, Take):
            self._add_slice(unknown, value)

    def _add_slice(self, taken: Take, value: Repacker) -> None:
        slices = self._slices[taken.of, taken.axis]
        slices.append((list(taken.indices), value))
        positions = [position for indices, _ in slices for position in indices]
        place_of = {position: place for place, position in enumerate(positions)}
        if len(place_of) < taken.of.shape[taken.axis]:
            return
        joined: Repacker = Concat(tuple(part for _, part in slices), taken.axis)
        if positions != list(range(len(place_of))):
            joined = joined.take(taken.axis, [place_of[position] for position in range(len(place_of))])
        self.equate(taken.of, joined)


def _is_same_step(first: Repacker, second: Repacker) -> bool:
    """Whether they do the same to inputs of the same shapes."""
    return type(first) is type(second) and _settings(first) == _settings(second)


def _settings(step: Repacker) -> list[object]:
    names = [field.name for field in fields(step) if field.name not in ("of", "parts", "left", "right")]  # type: ignore[arg-type]
    return [*(getattr(step, name) for name in names), *(each.shape for each in step.inputs)]
