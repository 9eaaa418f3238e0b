"""Where a part finds its source tensors: the replacement table, applied to one layer of a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass

from arch.base.output import Output, Role
from arch.repack import Repacker, Shape, Source

Inventory = Mapping[str, Shape]

# GGUF name -> the checkpoint's name, or the several that it goes by. Names are whole, never substrings, and
# relative to their layer. An entry for a module (`attn_q`) covers its `.weight` and its `.bias`.
Replacements = Mapping[str, str | tuple[str, ...]]


def merge(*tables: Replacements) -> Replacements:
    """One table with the names of all, those of earlier tables preferred."""
    merged: dict[str, tuple[str, ...]] = {}
    for table in tables:
        for name, templates in table.items():
            merged[name] = merged.get(name, ()) + _as_tuple(templates)
    return merged


@dataclass(frozen=True)
class Scope:
    """One layer, or the tensors outside the layers."""

    inventory: Inventory
    replacements: Replacements
    source_prefix: str = ""
    output_prefix: str = ""

    def candidates(self, name: str) -> list[str]:
        """The checkpoint names that a GGUF name such as `attn_q.weight` may have, the usual one first."""
        module, _, parameter = name.rpartition(".")
        if name in self.replacements:
            return [self.source_prefix + template for template in _as_tuple(self.replacements[name])]
        return [f"{self.source_prefix}{template}.{parameter}" for template in _as_tuple(self.replacements[module])]

    def source_name(self, name: str) -> str:
        candidates = self.candidates(name)
        return next((candidate for candidate in candidates if candidate in self.inventory), candidates[0])

    def stored_shape(self, name: str) -> Shape | None:
        return self.inventory.get(self.source_name(name))

    def has(self, name: str) -> bool:
        return self.source_name(name) in self.inventory

    def source(self, name: str, *shape: int) -> Source:
        """The tensor behind `name`, which the checkpoint must hold in this shape."""
        return Source(self.source_name(name), shape)

    def output(self, name: str, role: Role, repacker: Repacker) -> Output:
        return Output(self.output_prefix + name, role, repacker)

    def copy(self, name: str, role: Role, *shape: int) -> Output:
        """An output that is only renamed."""
        return self.output(name, role, self.source(name, *shape))

    def linear(self, module: str, role: Role, rows: int, columns: int, *, bias: bool = False) -> list[Output]:
        """The weight of a linear module and, if it has one, its bias."""
        weight = self.copy(f"{module}.weight", role, rows, columns)
        return [weight, self.copy(f"{module}.bias", Role.BIAS, rows)] if bias else [weight]

    def convolution(self, name: str, channels: int, taps: int) -> Output:
        """The kernel of a depthwise convolution, without torch's middle axis of length 1."""
        kernel = self.source(name, channels, 1, taps)
        return self.output(name, Role.CONSTANT, kernel.reshape(channels, taps))


def _as_tuple(templates: str | tuple[str, ...]) -> tuple[str, ...]:
    return (templates,) if isinstance(templates, str) else templates
