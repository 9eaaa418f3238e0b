"""The choice of a family, and the documented table of them."""

import subprocess
import sys

import pytest

from arch import ArchError
from arch.families import builtin_families
from arch.registry import load_family
from fixtures.families import RECIPES
from tests.families.model_table import model_table
from tests.support.real import ROOT


def test_the_documented_table_is_the_registry():
    def has_mtp(family):
        recipe = next(recipe for recipe in RECIPES.values() if recipe.architecture == family.architectures[0])
        return "yes" if load_family(recipe.config_json()).mtp_layout() else ""

    documented = [(row.classes, row.gguf_architecture, row.mtp) for row in model_table()]

    assert sorted(documented) == sorted(
        (list(family.architectures), family.gguf_architecture, has_mtp(family)) for family in builtin_families()
    )


def test_no_name_belongs_to_two_families():
    names = [name for family in builtin_families() for name in (*family.architectures, *family.model_types)]
    assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"architectures": ["Qwen9MoeForCausalLM"]}, "Qwen9MoeForCausalLM is not supported.*Qwen3MoeForCausalLM"),
        ({"architectures": ["Qwen3ForSequenceClassification"], "model_type": "qwen3"}, "Classification is not"),
        ({"model_type": "mamba"}, "mamba is not supported"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mamba"}}, "mamba is not supported"),
        ({}, "neither"),
    ],
)
def test_refusals(config, words):
    with pytest.raises(ArchError, match=words):
        load_family(config)


def test_a_built_in_family_loads_no_plug_in_and_no_other_family():
    script = (
        "import sys, arch.registry;"
        "arch.registry.load_plugins = None;"
        "arch.registry.load_family({'architectures': ['Qwen3ForCausalLM']});"
        "print(*(name for name in sys.modules if name.startswith('arch.families.')))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["arch.families.qwen"]
