"""The supported families, and the choice of one for a config."""

import logging
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from arch.config import DecoderConfig
from arch.errors import ArchError
from arch.families import builtin_families
from arch.family import Family, FamilyType
from arch.plugins import load_plugins

# This wrapper holds any text model, so its name tells nothing about the family.
_MISTRAL_WRAPPER = ("Mistral3ForConditionalGeneration", "mistral3")
# Unless they say otherwise, these tie the head, whatever the text model's config holds.
_TYING_WRAPPERS = (
    *_MISTRAL_WRAPPER,
    "Gemma4ForConditionalGeneration",
    "gemma4",
    "Gemma4UnifiedForConditionalGeneration",
    "gemma4_unified",
)


def supported_architectures() -> dict[str, FamilyType]:
    """The names that `architectures` in config.json may hold. A broken plug-in is logged as a warning."""
    plugins = load_plugins()
    for failure in plugins.failures:
        logging.getLogger(__name__).warning(failure)
    return _by_name([*plugins.families, *builtin_families()])


def builtin_family(architecture: str) -> FamilyType:
    """The class that converts an architecture, for a plug-in to derive from."""
    if family := _match({"architectures": [architecture]}, builtin_families(architecture)):
        return family
    raise ArchError(f"{architecture} is not a built-in architecture.")


def load_family(config: Mapping[str, Any]) -> Family[DecoderConfig]:
    """The family of a config or, if that is a multimodal wrapper's, of the text model inside."""
    text = _text_config(config)
    if text is not config and _name(config) in _MISTRAL_WRAPPER:
        config = text = {"model_type": "mistral", **text}
    family = _find(config) or _find(text)
    if family is None:
        raise _unsupported(config)
    return family(family.config_type.parse(text))


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    text = config.get("text_config")
    if not isinstance(text, Mapping):
        return config
    # The output head belongs to the wrapper.
    tied = config.get("tie_word_embeddings")
    if tied is None and _name(config) in _TYING_WRAPPERS:
        tied = True
    return text if tied is None else {**text, "tie_word_embeddings": tied}


def _architectures(config: Mapping[str, Any]) -> list[str]:
    listed = config.get("architectures") or []
    return [str(name) for name in (listed if isinstance(listed, list) else [listed])]


def _name(config: Mapping[str, Any]) -> str:
    return next(iter(_architectures(config)), str(config.get("model_type") or ""))[:100]


def _by_name(families: Iterable[FamilyType]) -> dict[str, FamilyType]:
    return {name: family for family in families for name in family.architectures}


def _find(config: Mapping[str, Any]) -> FamilyType | None:
    return _match(config, builtin_families(_name(config))) or _match(config, load_plugins().families)


def _match(config: Mapping[str, Any], families: Iterable[FamilyType]) -> FamilyType | None:
    if names := set(_architectures(config)):
        return next((family for family in families if names.intersection(family.architectures)), None)
    return next((family for family in families if config.get("model_type") in family.model_types), None)


def _unsupported(config: Mapping[str, Any]) -> ArchError:
    name = _name(config)
    if not name:
        return ArchError("config.json has neither `architectures` nor `model_type`. Add the model's class name.")
    plugins = load_plugins()
    nearest = ", ".join(get_close_matches(name, _by_name([*plugins.families, *builtin_families()]), cutoff=0))
    refusal = (
        f"config.json: the architecture {name} is not supported. The nearest supported ones are {nearest}; "
        "--print-supported-models lists them all."
    )
    return ArchError(" ".join([refusal, *plugins.failures]))
