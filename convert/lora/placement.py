"""Which rows of a checkpoint each of an adapter's tensors changes, and which lie on modules that the file leaves out.

Adapters use transformers' names and layouts in memory, and a checkpoint's may differ in both.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.matching.binding import Aliases, Mtp
from arch.matching.expert_names import ExpertName, is_interleaved_transposed, parse_expert_name
from arch.repack import Repacker, Shape, Source
from convert.errors import InputError
from convert.lora.adapter import Adapter, Target, plain_name, report_left_out
from convert.remarks import Remarks
from convert.sources.expert_matrices import Rows, expert_matrices, matrices_in
from convert.sources.weights import Weight

_MTP = "multi-token prediction"
_MTP_MODULE = re.compile(r"model\.mtp[._]|model\.layers\.(\d{1,9})\.")
_MTP_MARKER = re.compile(r"model\.layers\.(\d{1,9})\.(eh_proj|enorm|hnorm|shared_head)\.")
_MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")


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
    """Finds an adapter's targets among the tensors of a checkpoint."""

    def __init__(self, family: Family[DecoderConfig], shapes: Mapping[str, Shape]) -> None:
        self._aliases = Aliases(family, shapes)
        self._shapes = shapes
        self._matrices = {_identity(name): rows for name, rows in expert_matrices(shapes).items()}
        self._fused = {name: Rows(*rows) for name, rows in family.fused_rows().items() if rows[0] in shapes}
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
            changed = (left.shape[0], right.shape[1])
            if changed != needed or (target.magnitude and target.magnitude.shape != needed[:1]):
                raise misfit(adapter, target.name, f"changes a {list(changed)} matrix, not {list(needed)}")
            yield Update(rows, left, right, target.scale, target.magnitude, adapter.weights)

    def _plain(self, name: str) -> str:
        name = plain_name(name)
        return name.removeprefix("model.") if self._has_mtp_beside_model and name.startswith("model.mtp.") else name

    def _placed(self, adapter: Adapter, target: Target) -> Iterator[tuple[Rows, Repacker, Repacker]]:
        """The rows of each matrix that a target changes, with its left and right factor."""
        stored = self.stored(target.name)
        expert = parse_expert_name(self._plain(target.name))
        has_single_matrices = expert and _identity(replace(expert, number=0, projection="down")) in self._matrices
        if stored and not has_single_matrices:
            shape = self._shapes[stored]
            if len(shape) not in (2, 3) or prod(shape[:-2]) != target.experts:
                raise misfit(adapter, target.name, f"does not fit a tensor of {list(shape)}")
            flip = target.is_embedding or (len(shape) == 3 and is_interleaved_transposed(stored))
            for number in range(target.experts):
                yield Rows(stored, number * shape[-2], (number + 1) * shape[-2]), *target.factors(number, flip=flip)
        elif rows := self._fused.get(self._plain(target.name)):
            yield rows, target.b, target.a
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
        if shape[0] == shape[1]:  # the factors' shapes cannot tell which way round they are
            flip = adapter.config.transposes_experts != self._holds_experts_transposed
        else:
            flip = target.b.shape[0] == shape[1]
        height = target.a.shape[1] if flip else target.b.shape[0]
        for single, part in matrices_in(target.name, expert, (target.experts, height, shape[1])):
            number, start = divmod(part.start, height)
            left, right = target.factors(number, flip=flip)
            yield self._rows(adapter, target.name, single), left.slice(0, start, start + part.stop - part.start), right

    def _rows(self, adapter: Adapter, name: str, expert: ExpertName) -> Rows:
        if rows := self._matrices.get(_identity(expert)):
            return rows
        raise misfit(adapter, name, f"needs expert {expert.number}, which the base lacks")


def misfit(adapter: Adapter, name: str, problem: str) -> InputError:
    return InputError(f"{adapter.file.name}: {name} {problem}. Check that the adapter was trained on this base model.")


def _identity(name: ExpertName) -> tuple[str, int | None, str]:
    return name.layer, name.number, name.projection


def without_left_out_modules(
    adapter: Adapter, family: Family[DecoderConfig], stored: Collection[str], mtp: Mtp, remarks: Remarks
) -> Adapter:
    """The adapter without its tensors on modules that the file will not have, such as the MTP layers.

    `stored` are the names of the base's tensors, as far as they are known.
    """
    keys = {name: [key] for name, key in adapter.saved.items()}
    for target in adapter.targets:
        keys.setdefault(target.name, []).extend(each.name for each in (target.a, target.b, target.magnitude) if each)
    plain_stored = list(map(plain_name, stored))
    unwritten = _mtp_modules(family.config, [*map(plain_name, keys), *plain_stored])
    if mtp is not Mtp.OMIT:
        unwritten -= set(map(_module, plain_stored))
    rules = [(re.compile(pattern), reason) for pattern, reason in family.ignored().items()]
    left_out: dict[str, list[str]] = {}
    kept = set()
    for name, own_keys in keys.items():
        plain = plain_name(name)
        reason = next((reason for pattern, reason in rules if pattern.fullmatch(plain)), None)
        if _module(plain) in unwritten:
            reason = _MTP
        if reason:
            left_out.setdefault(reason, []).extend(own_keys)
        else:
            kept.add(name)
    report_left_out(adapter.file.name, left_out, remarks, must_refuse=not kept and not adapter.is_own)
    return replace(
        adapter,
        targets=tuple(target for target in adapter.targets if target.name in kept),
        saved={name: key for name, key in adapter.saved.items() if name in kept},
    )


def _module(plain: str) -> str | None:
    """The number of the layer that a tensor of this plain name lies in, or "mtp"."""
    match = _MTP_MODULE.match(plain)
    return (match[1] or "mtp") if match else None


def _mtp_modules(config: DecoderConfig, plain_names: Collection[str]) -> set[str | None]:
    """MTP modules, as `_module` names them. A layer past the last is one if its tensors or the config say so."""
    counts = [getattr(config, key, 0) for key in _MTP_COUNTS]
    layers = config.num_hidden_layers
    counted = range(layers, layers + max((count for count in counts if isinstance(count, int)), default=0))
    marked = {int(match[1]) for name in plain_names if (match := _MTP_MARKER.match(name))}
    numbers = {int(module) for module in map(_module, plain_names) if module and module != "mtp"}
    return {"mtp", *(str(each) for each in numbers if each in counted or (each >= layers and each in marked))}
