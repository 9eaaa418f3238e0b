"""What marks a GGUF file as a projector. It is apart from `arch.towers`, which only projectors need."""

from collections.abc import Mapping
from typing import Any

ARCHITECTURE = "clip"


def is_projector(keys: Mapping[str, Any]) -> bool:
    return keys.get("general.architecture") == ARCHITECTURE


def projector_type(keys: Mapping[str, Any]) -> str | None:
    """The type of the vision tower. A file that also has an audio tower names each."""
    found = keys.get("clip.projector_type") or keys.get("clip.vision.projector_type")
    return str(found) if found else None
