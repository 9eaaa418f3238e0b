"""A checkpoint's model without its weights: transformers', or the family's own."""

import copy
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import torch
import transformers

from arch.base.config import DecoderConfig
from arch.base.family import Family
from convert.errors import InputError
from convert.model.checkpoint import Runnable

# Keys about how the weights are stored, and about what training wanted besides the logits.
_LEFT_OUT = (
    *("quantization_config", "quantization", "auto_map", "dtype", "torch_dtype"),
    *("output_router_logits", "output_hidden_states", "output_attentions", "return_dict"),
)


def build_skeleton(runnable: Runnable) -> Any:
    """Its parameters are on the meta device, which holds no values."""
    family = runnable.family
    if family.own_model:
        with torch.device("meta"):
            model = resolve_name(family.own_model)(family.config, runnable.model.own_keys)
    else:
        model = _from_transformers(family, runnable.config)
    return model.eval().requires_grad_(False)


def require_class(family: Family[DecoderConfig]) -> None:
    if not family.own_model:
        _classes(family, None)


def _from_transformers(family: Family[DecoderConfig], config: Mapping[str, Any]) -> Any:
    text = dict(family.transformers_settings())
    by_layer: Any = text.pop("per_layer_config", {})
    if "architectures" not in text:
        text = _plain(config.get("text_config") or config) | text
    tying = {"tie_word_embeddings": family.config.tie_word_embeddings}
    text |= tying
    model_class, config_class = _classes(family, text.get("model_type"))
    if _depth(config_class):
        # The towers of another wrapper would mean nothing to this class.
        is_own = "text_config" in config and config.get("model_type") in (None, *family.model_types)
        text = (_plain(config) if is_own else {}) | tying | {"text_config": text}
    own_config = config_class.from_dict(text)
    with torch.device("meta"):
        model = model_class._from_config(
            own_config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
        for number, changes in by_layer.items():
            layers, of_layer = model.base_model.layers, copy.copy(model.config)
            of_layer.update(changes)
            layers[number] = type(layers[number])(of_layer, number)
    return model


def _plain(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _decoded(value) for key, value in config.items() if key not in _LEFT_OUT}


def _decoded(value: Any) -> Any:
    """A copy. transformers saves infinity as {"__float__": "Infinity"}, and undoes that only as it reads a file."""
    if isinstance(value, list):
        return list(map(_decoded, value))
    if not isinstance(value, Mapping):
        return value
    return float(value["__float__"]) if "__float__" in value else {key: _decoded(each) for key, each in value.items()}


def _depth(config_class: Any) -> int:
    """How many wrappers lie around the text model. It is 0 for a text model's own config."""
    sections = getattr(config_class, "sub_configs", {})
    if "text_config" in sections:
        return 1
    return max((1 + depth for depth in map(_depth, sections.values()) if depth), default=0)


def _classes(family: Family[DecoderConfig], model_type: object) -> tuple[Any, Any]:
    """The model's and the config's: with the fewest wrappers, and then those that the config was written for."""
    names: Any = family.transformers_settings().get("architectures", family.architectures)
    if classes := [getattr(transformers, name) for name in names if hasattr(transformers, name)]:
        best = min(classes, key=lambda each: (_depth(each.config_class), each.config_class.model_type != model_type))
        return best, best.config_class
    # A model may have only a config class, and run in the class of another.
    configs, models = transformers.CONFIG_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    for name in family.model_types:
        if name in configs and configs[name] in models:
            return models[configs[name]], configs[name]
    raise InputError(
        f"{family.architectures[0]} cannot be run here: transformers {transformers.__version__} has no class for "
        "it, and a checkpoint's own code is never run. Upgrade transformers, or convert the model and use "
        "llama.cpp's tools on the GGUF file."
    )
