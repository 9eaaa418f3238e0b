"""The text model in a multimodal wrapper's config: where it lies, and its family if the config does not say."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from arch.base.class_names import class_names
from arch.base.family import FamilyType
from arch.base.output import Remark
from arch.base.scope import Inventory
from arch.errors import ArchError
from arch.families import builtin_families
from arch.matching.binding import bind, describe
from arch.matching.in_memory import restored_inventory
from arch.registry.choice import Config, load_family, names_its_family
from arch.registry.plugins import working_plugins

_TEXT_SECTION = re.compile(r"(text|llm|language)(_model)?(_config)?")
# Models that stand beside the text model, and may have a vocabulary too.
_OTHER_SECTION = re.compile(r"vis|audio|speech|talker|tts|code_|codec|draft|mtp|quantiz")
_MAX_DEPTH = 8
# Of nested wrappers, the innermost holds the head and the tower.
_OF_INNER_WRAPPERS = ("tie_word_embeddings", "vision_config", "quantization_config")
# The model types that wrappers are usually built on, the likeliest last. Other families have copied their tensors.
_USUAL_TYPES = ("glm4_moe", "deepseek_v2", "deepseek_v3", "mixtral", "qwen3_moe", "qwen3", "mistral", "llama")

_Path = list[tuple[str, Config]]  # sections, each within the one before, with their keys


class _Fit(NamedTuple):
    config: dict[str, Any]  # which names the family
    rank: tuple[int, int, int]  # the more keys it reads, the fewer it warns of, and the more usual it is, the higher
    file: object  # the keys and tensors that it would write, to compare with those of other families


def with_text_model(config: Config, read_inventory: Callable[[], Inventory]) -> tuple[dict[str, Any], list[Remark]]:
    """The config as transformers has a wrapper's: its text model lies under `text_config`, and has a name.

    `read_inventory` gives the shapes of the checkpoint's weights by plain name. It is called only if they must decide.
    """
    path = _path_to_text(config)
    if not path:
        return dict(config), []
    *inner_wrappers, text = (section for _, section in path)
    lifted = {key: each[key] for each in inner_wrappers for key in _OF_INNER_WRAPPERS if each.get(key) is not None}
    config = {**config, **lifted, "text_config": text}
    if class_names(text) or text.get("model_type") or names_its_family(config):
        return config, []
    named = _identified(config, read_inventory())
    if named is None:  # load_family will refuse it
        return config, []
    (name,) = class_names(named["text_config"])
    warning = Remark(
        f"the text model's config names no class or model_type, so it is taken for {name}, which its keys and tensors "
        "fit best; if the wrapper's code builds another, add that model_type to it"
    )
    return named, [warning]


def _path_to_text(config: Config, depth: int = 0) -> _Path:
    """The sections down to the innermost that describes a language model, unless the config describes one itself."""
    if depth > _MAX_DEPTH or ("num_hidden_layers" in config and "text_config" not in config):
        return []
    paths = []
    for key, section in config.items():
        if isinstance(section, Mapping) and not _OTHER_SECTION.search(key):
            inner = _path_to_text(section, depth + 1)
            if inner or _TEXT_SECTION.fullmatch(key) or {"vocab_size", "num_hidden_layers"} <= section.keys():
                paths.append([(key, section), *inner])
    return max(paths, key=_likelihood, default=[])


def _likelihood(path: _Path) -> tuple[bool, ...]:
    """A section that is named for text outranks one that only has a vocabulary."""
    keys = [key for key, _ in path]
    return keys[0] == "text_config", bool(_TEXT_SECTION.fullmatch(keys[0])), any(map(_TEXT_SECTION.fullmatch, keys))


def _identified(config: Config, inventory: Inventory) -> dict[str, Any] | None:
    """The config with the name of the family that fits best, or None if none fits or the best give different files."""
    fits: list[_Fit] = []
    for family_type in (*builtin_families(), *working_plugins()):
        with suppress(ArchError):
            fits.append(_fit(config, family_type, inventory))
    if not fits:
        return None
    best = max(fits, key=lambda fit: fit.rank)
    is_ambiguous = any(fit.rank == best.rank and fit.file != best.file for fit in fits)
    return None if is_ambiguous else best.config


def _fit(config: Config, family_type: FamilyType, inventory: Inventory) -> _Fit:
    """It raises ArchError unless the family converts this checkpoint."""
    text = config["text_config"]
    model_type = max(family_type.model_types, key=lambda name: name.endswith("_text"), default="")
    identity = {"architectures": [family_type.architectures[0]], "model_type": model_type}
    named = {**config, "text_config": {**text, **identity}}
    family = load_family(named)
    summary = describe(family)
    binding = bind(family, restored_inventory(inventory, family.restore(inventory)))
    settings = {**family.required_settings, **family.unread_settings}
    read = family.config.known_keys() | {key for key, value in settings.items() if text.get(key) == value}
    warnings = sum(remark.is_warning for remark in summary.remarks)
    likelihood = _USUAL_TYPES.index(model_type) if model_type in _USUAL_TYPES else -1
    rank = (len(read & text.keys()), -warnings, likelihood)
    return _Fit(named, rank, file=(summary.metadata, binding.outputs))
