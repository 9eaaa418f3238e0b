"""Vision towers: what becomes a projector, the second file that libmtmd needs for images."""

from collections.abc import Mapping
from typing import Any

from arch.base.class_names import class_names, meant_names
from arch.towers import gemma, glm, kimi, pixtral, qwen
from arch.towers.tower import TowerType

TOWERS: tuple[TowerType, ...] = (
    gemma.Gemma4Tower,
    gemma.UnifiedTower,
    glm.Glm4vTower,
    glm.Glm5Tower,
    kimi.KimiTower,
    pixtral.Pixtral,
    qwen.Qwen35Tower,
    qwen.Qwen3VlTower,
)


def tower_type(config: Mapping[str, Any]) -> TowerType | None:
    """As for the text model, model_type decides, and the class where that is not known."""
    by_type = [tower for tower in TOWERS if config.get("model_type") in tower.model_types]
    names = {meant for name in class_names(config) for meant in (name, *meant_names(name))}
    by_class = [tower for tower in TOWERS if not names.isdisjoint(tower.architectures)]
    return next(iter(by_type or by_class), None)


def tower_of_projector(projector_type: str | None) -> TowerType | None:
    return next((tower for tower in TOWERS if tower.projector_type == projector_type), None)
