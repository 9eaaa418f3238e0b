"""A tower and the names and shapes in a checkpoint give the tensors of a projector."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from arch.base.component import keys_of, layer_numbers, source_shapes, tensors_of
from arch.base.scope import Inventory
from arch.errors import ArchError
from arch.matching.binding import Binding
from arch.matching.mismatches import Mismatches
from arch.projectors import ARCHITECTURE
from arch.towers.audio import AudioEncoder
from arch.towers.tower import AnyTower

_IGNORED = {
    r".*\.(original_)?inv_freq": "RoPE buffers",
    r".*\.original_module\..*": "the untrained twins of modules that PEFT saves whole",
}
_AUDIO = ("audio_", "embed_audio.")


def has_audio(names: Iterable[str]) -> bool:
    return any(name.startswith(_AUDIO) for name in names)


def bind_projector(tower: AnyTower, audio: AudioEncoder | None, inventory: Inventory) -> Binding:
    """Account for every tensor, or raise an ArchError that lists all mismatches."""
    of_audio = {name: shape for name, shape in inventory.items() if name.startswith(_AUDIO)}
    vision = _bind(tower, {name: shape for name, shape in inventory.items() if name not in of_audio})
    if audio is None:
        left_out = {"the audio tower": sorted(of_audio)} if of_audio else {}
        return replace(vision, ignored={**vision.ignored, **left_out})
    sound = _bind(audio, of_audio)
    # The plain key would stand for both.
    plain, own = f"{ARCHITECTURE}.projector_type", f"{ARCHITECTURE}.vision.projector_type"
    keys = {own if key == plain else key: value for key, value in vision.metadata.items()}
    return Binding((*vision.outputs, *sound.outputs), {**sound.ignored, **vision.ignored}, keys | sound.metadata)


def _bind(tower: AnyTower | AudioEncoder, inventory: Inventory) -> Binding:
    outputs = tensors_of(tower, tower.stacks(), inventory)
    expected = source_shapes(outputs)
    ignored, unexpected = defaultdict(list), []
    for name in sorted(inventory.keys() - expected.keys()):
        if reason := next((why for pattern, why in _IGNORED.items() if re.fullmatch(pattern, name)), None):
            ignored[reason].append(name)
        else:
            unexpected.append(name)
    if unexpected or any(inventory.get(name) != shape for name, shape in expected.items()):
        mismatches = Mismatches(
            inventory,
            expected,
            unexpected,
            routers=(),
            stored_layers=layer_numbers(tower.layer_prefix, inventory),
            layer_count=tower.layer_count,
        )
        raise ArchError(mismatches.report())
    return Binding(tuple(outputs), dict(ignored), keys_of(tower))
