"""`pytest --family NAME`: which families a name stands for, and which a test is about.

A test is about the families that its `family` marker or its parameters name. If those name none, it is about the ones
whose recipes are named in its code, or in the fixtures and helpers of its module that it uses.
"""

import inspect
import json
from collections import defaultdict
from functools import cache

import pytest

from arch import Family
from arch.registry.choice import load_family, supported_architectures
from fixtures.families import RECIPES, SERIES
from fixtures.models import Recipe
from fixtures.towers import TOWERS, TowerRecipe
from tests.support.real import REAL_FILES


@cache
def families_named(name):
    """The families of a series, a recipe, a transformers class or a GGUF architecture."""
    choices = defaultdict(set, {each: set(families) for each, families in _exact_names().items()})
    for series, recipes in SERIES.items():
        choices[series] |= set(map(_family_of, recipes))
    for family in supported_architectures().values():
        choices[family.gguf_architecture].add(family)
    if name not in choices:
        raise pytest.UsageError(f"--family {name} names no family. The choices are {', '.join(sorted(choices))}.")
    return choices[name]


def families_of_test(item):
    marked = [name for mark in item.iter_markers("family") for name in mark.args]
    parameters = list(item.callspec.params.values()) if hasattr(item, "callspec") else []
    if families := _families_in(parameters).union(*map(families_named, marked)):
        return families
    names = [item.originalname, *item.fixturenames]
    return _families_in(list(_values_used(names, item.module, set())))


def _family_of(recipe):
    return type(load_family(recipe.config_json()))


@cache
def _exact_names():
    names = defaultdict(set, {name: {family} for name, family in supported_architectures().items()})
    for name, recipe in [*RECIPES.items(), *((name, tower.text) for name, tower in TOWERS.items())]:
        names[name].add(_family_of(recipe))
        names[recipe.architecture].add(_family_of(recipe))
    return dict(names)


@cache
def _real_configs():
    """The families of publishers' configs, by the names of their folders."""
    configs = {path.parent.name: json.loads(path.read_text()) for path in REAL_FILES.glob("configs/*/config.json")}
    return {name: _families_in(config.get("architectures")) for name, config in configs.items()}


def _families_in(value):
    match value:
        case str() if "--" in value:
            return _real_configs().get(value, set())
        case str():
            return _exact_names().get(value, set())
        case Recipe():
            return _families_in(value.name) or _families_in(value.architecture)
        case TowerRecipe():
            return _families_in(value.text)
        case list() | tuple():
            return set().union(*map(_families_in, value))
        case type():
            return {value} if issubclass(value, Family) else set()
    return set()


def _values_used(names, module, seen):
    """The module's constants of these names, and those in the code of its functions of these names."""
    for name in set(names) & vars(module).keys() - seen:
        seen.add(name)
        value = inspect.unwrap(vars(module)[name])
        if inspect.isfunction(value) and value.__module__ == module.__name__:
            yield from value.__code__.co_consts
            yield from _values_used(value.__code__.co_names, module, seen)
        else:
            yield value
