"""Questions about a family's source tensors, for jobs other than binding."""

from arch.binding import Mtp, outputs_of
from arch.component import source_shapes
from arch.config import DecoderConfig
from arch.family import Family
from arch.repack import Shape
from arch.scope import Inventory, Scope


def expected_shapes(family: Family[DecoderConfig], inventory: Inventory) -> dict[str, Shape]:
    """The shapes that the config implies, for the layout that the inventory's names show."""
    return source_shapes(outputs_of(family, inventory, Mtp.OMIT))


class Aliases:
    """Finds a tensor under any of the names that the family's replacement table knows for it."""

    def __init__(self, family: Family[DecoderConfig], inventory: Inventory) -> None:
        table = family.replacement_table()
        # An entry is a module or a whole tensor, and either may hold a dot.
        names = [key + suffix for key in table for suffix in ("", ".weight", ".bias")]
        prefixes = ["", *map(family.layer_prefix.format, range(family.config.num_hidden_layers))]
        self._inventory = inventory
        self._stored: dict[str, str] = {}
        for prefix in prefixes:
            scope = Scope(inventory, table, prefix)
            for name in filter(scope.has, names):
                self._stored |= dict.fromkeys(scope.candidates(name), scope.source_name(name))

    def stored_name(self, name: str) -> str | None:
        return name if name in self._inventory else self._stored.get(name)
