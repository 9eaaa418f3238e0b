"""Which rows of a checkpoint each of an adapter's tensors changes.

Adapters use transformers' names and layouts in memory, and a checkpoint's may differ in both.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

from arch.config import DecoderConfig
from arch.expert_names import ExpertName, is_interleaved_transposed, parse_expert_name
from arch.family import Family
from arch.lookup import Aliases
from arch.repack import Repacker, Shape, Source
from convert.errors import InputError
from convert.lora.adapter import Adapter, Target
from convert.lora.names import plain_name
from convert.sources.expert_matrices import Rows, expert_matrices, matrices_in
from convert.sources.weights import Weight


@dataclass(frozen=True)
class Update:
    """rows += scale * left @ right. With a magnitude, DoRA then gives each row that length."""

    rows: Rows
    left: Repacker
    right: Repacker
    scale: float
    magnitude: Source | None
    weights: Mapping[str, Weight]  # those that the repackers name
    strength: float = 1.0  # how much of the whole change is made


class Placement:
    def __init__(self, family: Family[DecoderConfig], shapes: Mapping[str, Shape]) -> None:
        self._aliases = Aliases(family, shapes)
        self._shapes = shapes
        self._matrices = {_identity(name): rows for name, rows in expert_matrices(shapes).items()}
        self._holds_experts_transposed = family.holds_experts_transposed
        self._normalises_embedding = family.normalises_embedding
        self._has_mtp_beside_model = any(name.startswith("mtp.") for name in shapes)

    def stored(self, name: str) -> str | None:
        """The checkpoint's name for a tensor."""
        name = self._plain(name)
        return f"{name}_blocks" if f"{name}_blocks" in self._shapes else self._aliases.stored_name(name)

    def updates(self, adapter: Adapter) -> Iterator[Update]:
        seen: dict[str, Target] = {}  # under two prefixes, one module would be changed twice
        for target in adapter.targets:
            if (earlier := seen.setdefault(plain_name(target.name), target)) is not target:
                raise InputError(
                    f"{adapter.file.name}: {earlier.a.name} and {target.a.name} are one factor. Remove the stale one."
                )
            yield from self._updates(adapter, target)

    def _updates(self, adapter: Adapter, target: Target) -> Iterator[Update]:
        if target.is_embedding and target.magnitude:
            raise InputError(f"{adapter.file.name}: DoRA on {target.module} is not supported. Merge it with PEFT.")
        if target.is_embedding and self._normalises_embedding:
            raise InputError(
                f"{adapter.file.name}: PEFT adds the factors of {target.module} after this model's norm of the "
                "embedding, which no file can express. Train the embedding whole, with modules_to_save."
            )
        for rows, left, right in self._placed(adapter, target):
            needed = (rows.stop - rows.start, self._shapes[rows.weight][-1])
            if (left.shape[0], right.shape[1]) != needed or (target.magnitude and target.magnitude.shape != needed[:1]):
                raise misfit(
                    adapter, target.name, f"changes a {[left.shape[0], right.shape[1]]} matrix, not {list(needed)}"
                )
            yield Update(rows, left, right, target.scale, target.magnitude, adapter.weights)

    def _plain(self, name: str) -> str:
        name = plain_name(name)
        return name.removeprefix("model.") if self._has_mtp_beside_model and name.startswith("model.mtp.") else name

    def _placed(self, adapter: Adapter, target: Target) -> Iterator[tuple[Rows, Repacker, Repacker]]:
        stored = self.stored(target.name)
        expert = parse_expert_name(self._plain(target.name))
        has_single_matrices = expert and _identity(replace(expert, number=0, projection="down")) in self._matrices
        if stored and not has_single_matrices:
            shape = self._shapes[stored]
            if len(shape) not in (2, 3) or prod(shape[:-2]) != target.experts:
                raise misfit(adapter, target.name, f"does not fit a tensor of {list(shape)}")
            flip = target.is_embedding or (len(shape) == 3 and is_interleaved_transposed(stored))
            for number in range(target.experts):
                yield Rows(stored, number * shape[-2], (number + 1) * shape[-2]), *_factors(target, number, flip=flip)
        elif expert:
            yield from self._on_experts(adapter, target, expert)
        else:
            raise misfit(adapter, target.name, "is not in the base's text model")

    def _on_experts(
        self, adapter: Adapter, target: Target, expert: ExpertName
    ) -> Iterator[tuple[Rows, Repacker, Repacker]]:
        if expert.number is not None:
            yield self._rows(adapter, target.name, expert), target.b, target.a
            return
        halves = expert.projection.split("_")
        first = self._rows(adapter, target.name, replace(expert, number=0, projection=halves[0]))
        if _identity(replace(expert, number=target.experts, projection="down")) in self._matrices:
            raise misfit(adapter, target.name, f"covers only {target.experts} experts")
        shape = (len(halves) * (first.stop - first.start), self._shapes[first.weight][-1])
        flip = target.b.shape[0] == shape[1]
        if shape[0] == shape[1]:
            flip = adapter.config.transposes_experts != self._holds_experts_transposed
        height = target.a.shape[1] if flip else target.b.shape[0]
        for single, part in matrices_in(target.name, expert, (target.experts, height, shape[1])):
            number, start = divmod(part.start, height)
            left, right = _factors(target, number, flip=flip)
            yield self._rows(adapter, target.name, single), left.slice(0, start, start + part.stop - part.start), right

    def _rows(self, adapter: Adapter, name: str, expert: ExpertName) -> Rows:
        if rows := self._matrices.get(_identity(expert)):
            return rows
        raise misfit(adapter, name, f"needs expert {expert.number}, which the base lacks")


def misfit(adapter: Adapter, name: str, problem: str) -> InputError:
    return InputError(f"{adapter.file.name}: {name} {problem}. Check that the adapter was trained on this base model.")


def _identity(name: ExpertName) -> tuple[str, int | None, str]:
    return name.layer, name.number, name.projection


def _factors(target: Target, expert: int, *, flip: bool) -> tuple[Repacker, Repacker]:
    b, a = target.factors(expert)
    return (a.transpose(), b.transpose()) if flip else (b, a)
