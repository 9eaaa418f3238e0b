"""A tower and the names and shapes in a checkpoint give the tensors of a projector."""

import re
from collections import defaultdict

from arch.binding import Binding
from arch.component import keys_of, tensors_of
from arch.errors import ArchError
from arch.mismatches import Mismatches
from arch.scope import Inventory
from arch.towers.tower import AnyTower


def bind_tower(tower: AnyTower, inventory: Inventory) -> Binding:
    """Account for every tensor of the tower, or raise an ArchError that lists all mismatches."""
    outputs = tensors_of(tower, tower.stacks(), inventory)
    expected = {source.name: source.shape for output in outputs for source in output.repacker.sources()}
    ignored, unexpected = defaultdict(list), []
    for name in sorted(inventory.keys() - expected.keys()):
        if reason := next((why for pattern, why in tower.ignored().items() if re.fullmatch(pattern, name)), None):
            ignored[reason].append(name)
        else:
            unexpected.append(name)
    if unexpected or any(inventory.get(name) != shape for name, shape in expected.items()):
        layer = re.compile(r"(\d{1,9})".join(map(re.escape, tower.layer_prefix.split("{}"))))
        stored_layers = {int(match[1]) for match in map(layer.match, inventory) if match}
        raise ArchError(Mismatches(inventory, expected, unexpected, (), stored_layers, tower.layer_count).report())
    return Binding(tuple(outputs), dict(ignored), keys_of(tower))
