"""The supported families, and the choice of one for a config."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from arch.config import DecoderConfig
from arch.errors import ArchError
from arch.families import FAMILIES
from arch.family import Family

FamilyType = type[Family[DecoderConfig]]


def supported_architectures() -> dict[str, FamilyType]:
    """The names that `architectures` in config.json may hold."""
    return {name: family for family in FAMILIES for name in family.architectures}


def load_family(config: Mapping[str, Any]) -> Family[DecoderConfig]:
    """The family of a config or, if that is a multimodal wrapper's, of the text model inside."""
    text = _text_config(config)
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
    return text if tied is None else {**text, "tie_word_embeddings": tied}


def _architectures(config: Mapping[str, Any]) -> list[str]:
    listed = config.get("architectures") or []
    return [str(name) for name in (listed if isinstance(listed, list) else [listed])]


def _find(config: Mapping[str, Any]) -> FamilyType | None:
    supported = supported_architectures()
    if names := _architectures(config):
        return next((supported[name] for name in names if name in supported), None)
    return next((family for family in supported.values() if config.get("model_type") in family.model_types), None)


def _unsupported(config: Mapping[str, Any]) -> ArchError:
    name = next(iter(_architectures(config)), str(config.get("model_type") or ""))[:100]
    if not name:
        return ArchError("config.json has neither `architectures` nor `model_type`. Add the model's class name.")
    nearest = ", ".join(get_close_matches(name, supported_architectures(), cutoff=0))
    return ArchError(
        f"config.json: the architecture {name} is not supported. The nearest supported ones are {nearest}; "
        "--print-supported-models lists them all."
    )
