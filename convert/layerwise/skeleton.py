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
        _model_class(family, None)


def _from_transformers(family: Family[DecoderConfig], config: Mapping[str, Any]) -> Any:
    text = _plain(config.get("text_config") or config) | dict(family.transformers_settings())
    text["tie_word_embeddings"] = family.config.tie_word_embeddings
    model_class = _model_class(family, text.get("model_type"))
    if _is_wrapper(model_class):
        text = (_plain(config) if "text_config" in config else {}) | {"text_config": text}
    own_config = model_class.config_class.from_dict(text)
    with torch.device("meta"):
        return model_class._from_config(
            own_config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )


def _plain(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: copy.deepcopy(value) for key, value in config.items() if key not in _LEFT_OUT}


def _is_wrapper(model_class: Any) -> bool:
    return "text_config" in model_class.config_class.sub_configs


def _model_class(family: Family[DecoderConfig], model_type: object) -> Any:
    """A class for text alone if there is one, and of those the one that the config was written for."""
    classes = [getattr(transformers, name) for name in family.architectures if hasattr(transformers, name)]
    if not classes:
        raise InputError(
            f"{family.architectures[0]} cannot be run here: transformers {transformers.__version__} has no class for "
            "it, and a checkpoint's own code is never run. Upgrade transformers, or convert the model and use "
            "llama.cpp's tools on the GGUF file."
        )
    return min(classes, key=lambda each: (_is_wrapper(each), each.config_class.model_type != model_type))
