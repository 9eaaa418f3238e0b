"""Questions about a family's source tensors, for jobs other than binding."""

from arch.binding import Mtp, outputs_of
from arch.config import DecoderConfig
from arch.family import Family
from arch.repack import Shape
from arch.scope import Inventory, Scope


def expected_shapes(family: Family[DecoderConfig], inventory: Inventory) -> dict[str, Shape]:
    """The shapes that the config implies, for the layout that the inventory's names show."""
    outputs = outputs_of(family, inventory, Mtp.OMIT)
    return {source.name: source.shape for output in outputs for source in output.repacker.sources()}


class Aliases:
    """Finds a tensor under any of the names that the family's replacement table knows for it."""

    def __init__(self, family: Family[DecoderConfig], inventory: Inventory) -> None:
        table = family.replacement_table()
        # An entry is a module or a whole tensor, and either may hold a dot.
        names = [key + suffix for key in table for suffix in ("", ".weight", ".bias")]
        prefixes = ["", *map(family.layer_prefix.format, range(family.config.num_hidden_layers))]
        self._inventory = inventory
        self._stored = {
            alias: scope.source_name(name)
            for scope in (Scope(inventory, table, prefix) for prefix in prefixes)
            for name in names
            if scope.has(name)
            for alias in scope.candidates(name)
        }

    def stored_name(self, name: str) -> str | None:
        return name if name in self._inventory else self._stored.get(name)
