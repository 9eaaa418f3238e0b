"""Why a checkpoint's tensors are not those that its config implies, in words that name the cause and the fix."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod

from arch.base.scope import Inventory
from arch.repack import Shape

_LISTED_PER_KIND = 40
_LISTED_BESIDE_A_CAUSE = 3
_LAYER_NUMBER = re.compile(r"(?<=\.layers\.)\d{1,9}(?=\.)")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d{1,9}(?=\.)")
_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Mismatches:
    inventory: Inventory
    expected: Mapping[str, Shape]
    unexpected: Collection[str]
    routers: Collection[str]  # the names of the expected matrices that have a row for each expert
    stored_layers: Collection[int]  # without those of multi-token prediction
    layer_count: int

    @property
    def missing(self) -> list[str]:
        return [name for name in self.expected if name not in self.inventory]

    @property
    def misshapen(self) -> list[str]:
        return [name for name, shape in self.expected.items() if self.inventory.get(name, shape) != shape]

    def report(self) -> str:
        """Causes that no config.json could mend come first, and alone."""
        return (
            self._ungathered() or self._uneven_experts() or self._uneven_widths() or self._no_head() or self._listing()
        )

    def _ungathered(self) -> str | None:
        stored = {name: self.inventory[name] for name in self.misshapen}
        empty = [name for name, shape in stored.items() if not prod(shape)]
        flat = [name for name, shape in stored.items() if len(shape) == 1 and len(self.expected[name]) > 1]
        flat += (name for name in self.unexpected if name.endswith("_flat_param"))
        if empty:
            return (
                f"{len(empty):,} tensors, such as {empty[0]}, are empty placeholders: the weights were saved without "
                "gathering them from DeepSpeed ZeRO-3. Save again with stage3_gather_16bit_weights_on_model_save, or "
                "run zero_to_fp32.py on the training checkpoint."
            )
        in_layers = [shape for name, shape in self.inventory.items() if _LAYER_NUMBER.search(name)]
        if self.missing and in_layers and all(len(shape) < 2 for shape in in_layers) and not flat:
            return (
                f"the layers have no matrices, such as {self.missing[-1]}: the weights were saved without gathering "
                "them from DeepSpeed ZeRO-3, and safetensors dropped the placeholders. Gather them, and save again."
            )
        if len(flat) > 1 or (flat and flat[0] in self.unexpected):
            return (
                f"{len(flat):,} tensors, such as {flat[0]}, are flat pieces of matrices: the weights were saved "
                "without gathering them from FSDP or ZeRO-3. Save the full state dict."
            )
        return None

    def _uneven_experts(self) -> str | None:
        counts = {name: shape[0] for name in self.routers if len(shape := self.inventory.get(name, ())) == 2}
        if len(set(counts.values())) < 2:
            return None
        most, fewest = max(counts, key=counts.__getitem__), min(counts, key=counts.__getitem__)
        return (
            f"the number of experts differs between layers: {most} has {counts[most]}, and {fewest} has "
            f"{counts[fewest]}. llama.cpp has one count for all layers. Prune every layer to the same number."
        )

    def _uneven_widths(self) -> str | None:
        """Tensors that play one role in different layers, or experts, and should have one shape."""
        by_role: dict[tuple[str, Shape], dict[Shape, str]] = defaultdict(dict)
        for name, shape in self.expected.items():
            has_same_axes = len(self.inventory.get(name, ())) == len(shape)
            if has_same_axes and len(shape) > 1:
                role = _EXPERT_NUMBER.sub("", _LAYER_NUMBER.sub("", name))
                by_role[role, shape].setdefault(self.inventory[name], name)
        uneven = [names for names in by_role.values() if len(names) > 1]
        # Pruning narrows the matrices on both sides of a width. One odd tensor is only damage.
        if len(uneven) < 2:
            return None
        (shape, name), (other_shape, other), *_ = uneven[0].items()
        return (
            f"widths differ between layers or experts, as after uneven pruning: {name} is {list(shape)}, and {other} "
            f"is {list(other_shape)}. The config has one width for all. Prune evenly, or pad with zeros."
        )

    def _no_head(self) -> str | None:
        if self.missing != [_HEAD] or self.misshapen or self.unexpected:
            return None
        return (
            f"{_HEAD} is missing: the model was saved without its head, as AutoModel does. Save it from "
            "AutoModelForCausalLM; or, if its head is the embedding, set tie_word_embeddings to true."
        )

    def _listing(self) -> str:
        causes = list(self._likely_causes())
        limit = _LISTED_BESIDE_A_CAUSE if causes else _LISTED_PER_KIND
        misshapen = [
            f"{name} is {list(self.inventory[name])}, but the config implies {list(self.expected[name])}"
            for name in self.misshapen
        ]
        lines = ["the weights do not match config.json:"]
        for kind, entries in ("missing", self.missing), ("misshapen", misshapen), ("unexpected", self.unexpected):
            lines += (f"  {kind}: {entry}" for entry in list(entries)[:limit])
            if len(entries) > limit:
                lines.append(f"  {kind}: {len(entries) - limit} more")
        lines += (f"Likely cause: {cause}." for cause in causes)
        lines.append("Use the config.json that was saved with these weights, and check that every shard is there.")
        return "\n".join(lines)

    def _likely_causes(self) -> Iterator[str]:
        layers = len(self.stored_layers)
        if layers != self.layer_count:
            yield f"num_hidden_layers is {self.layer_count}, but the weights have {layers} layers"
        if layers and max(self.stored_layers) >= layers:
            yield "the layers' numbers have gaps; after pruning, number the layers from 0"
        stored, wanted = _expert_numbers(self.inventory), _expert_numbers(self.expected)
        counts = {len(numbers) for numbers in stored.values()}
        if len(counts) > 1:
            yield f"the number of experts differs between layers, from {min(counts)} to {max(counts)}"
        elif stored and wanted and any(numbers not in wanted.values() for numbers in stored.values()):
            yield (
                f"the config counts {max(map(len, wanted.values()))} routed experts, but the weights have "
                f"{counts.pop()}; after pruning, number the experts from 0 and update the count"
            )
        if self.unexpected and all(name.endswith(".bias") for name in self.unexpected):
            yield "these biases are not zero, and the model's class or its bias settings have no place for them"


def _expert_numbers(names: Iterable[str]) -> dict[str, set[str]]:
    """The numbers of the experts that are stored one by one, by their block."""
    numbers: dict[str, set[str]] = defaultdict(set)
    for match in filter(None, map(_EXPERT_NUMBER.search, names)):
        numbers[match.string[: match.start()]].add(match[0])
    return numbers
