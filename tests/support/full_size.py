"""A config's family, bound to the tensors of the full-size model that transformers builds without any memory."""

import copy

import torch
import transformers

from arch.matching.binding import bind, describe
from arch.matching.naming import plain_names
from arch.registry.choice import load_family
from fixtures.families import RECIPES

REFERENCES = {recipe.architecture: recipe.reference for recipe in RECIPES.values() if recipe.reference}


def class_named(architecture):
    """transformers' class, or what a recipe has in its place."""
    recipes = (recipe for recipe in RECIPES.values() if recipe.architecture == architecture)
    return getattr(transformers, architecture, None) or next(recipes).model_class


def bound_at_full_size(config):
    family = load_family(config)
    model_class = class_named(family.architectures[0])
    text = config.get("text_config", config)
    with torch.device("meta"):
        if model_class in REFERENCES.values():
            model = model_class(config)
        else:
            is_wrapper = "text_config" in model_class.config_class.__dataclass_fields__
            whole = config if "text_config" in config else {"text_config": text}
            model = model_class(model_class.config_class.from_dict(copy.deepcopy(whole if is_wrapper else text)))
            saved = model.config.to_dict() | {"architectures": [model_class.__name__]}
            assert describe(load_family(saved)).metadata == describe(family).metadata
    shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    inventory = {plain: shapes[stored] for plain, stored in plain_names(shapes).stored.items()}
    restored = family.restore(inventory)
    used = {source.name for repacker in restored.values() for source in repacker.sources()}
    inventory = {name: shape for name, shape in inventory.items() if name not in used}
    return family, bind(family, inventory | {name: repacker.shape for name, repacker in restored.items()})
