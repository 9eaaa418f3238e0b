"""Whatever the config says, the outcome is parity, or a warning or refusal that names a changed key."""

import random

import pytest

from convert import InputError, hf2gguf
from fixtures.families import RECIPES
from fixtures.models import Inexact
from tests.support.runtime import f32_gate, nmse, reference_logits, runtime_logits, tokens

COMBINATIONS = 3


def setting(keys, value):
    """The changes to the config, and whether they must convert exactly."""
    exact = not isinstance(value, Inexact)
    value = value if exact else value.value
    return dict(zip(keys, value, strict=True)) if isinstance(keys, tuple) else {keys: value}, exact


def settings(recipe):
    """Every option alone, and then seeded combinations of them."""
    by_option = [[setting(keys, value) for value in values] for keys, values in recipe.options.items() if values]
    yield from (each for option in by_option for each in option)
    rng = random.Random(recipe.name)
    for _ in range(COMBINATIONS if by_option else 0):
        picked = [rng.choice(option) for option in rng.sample(by_option, min(3, len(by_option)))]
        yield (
            {key: value for changes, _ in picked for key, value in changes.items()},
            all(exact for _, exact in picked),
        )


CASES = [
    pytest.param(recipe, changes, exact, id=f"{recipe.name}-{number}-{'+'.join(changes)}")
    for recipe in RECIPES.values()
    for number, (changes, exact) in enumerate(settings(recipe))
]


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize(("recipe", "changes", "exact"), CASES)
def test_parity_or_a_named_cause(recipe, changes, exact, tmp_path):
    folder, ids = recipe.publish(tmp_path / "model", **changes), tokens(recipe.length)
    try:
        result = hf2gguf(folder, outtype="f32")
    except InputError as error:
        complaints = [str(error)]
    else:
        complaints = result.warnings
        logits = runtime_logits(result.paths[0], ids)  # a file with warnings must still run
    assert not (exact and complaints), complaints
    for complaint in complaints:
        assert any(key in complaint for key in changes), complaint
    if not complaints:
        assert nmse(logits, reference_logits(folder, ids, recipe.model_class)) < f32_gate(recipe)
