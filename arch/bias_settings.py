"""Configs that ask for biases which llama.cpp lacks. Such a model converts if those biases are all zero."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from arch.config import DecoderConfig
from arch.errors import ArchError
from arch.family import Family
from arch.registry import load_family

_BIAS_SETTINGS = ("attention_bias", "mlp_bias", "use_bias", "conv_bias", "mamba_proj_bias")


def load_family_despite_biases(config: Mapping[str, Any]) -> tuple[Family[DecoderConfig], ArchError | None]:
    """If only the biases are refused: the family without them, and the refusal that holds unless all are zero."""
    try:
        family = load_family(config)
        family.parts()
    except ArchError as refusal:
        with suppress(ArchError):
            family = load_family(_without_biases(config))
            family.parts()
            return family, refusal
        raise
    return family, None


def _without_biases(config: Mapping[str, Any]) -> dict[str, Any]:
    changed = {key: False if key in _BIAS_SETTINGS else value for key, value in config.items()}
    if isinstance(text := config.get("text_config"), Mapping):
        changed["text_config"] = _without_biases(text)
    return changed
