"""The choice of a family, and the documented table of them."""

import pkgutil
import sys
from importlib import import_module

import pytest

from arch import ArchError
from arch.base.runtime import Runtime
from arch.families import ENTRIES, builtin_families
from arch.registry.choice import load_family
from arch.runtimes.architectures import runtime_of
from convert import hf2gguf
from fixtures.families import RECIPES
from tests.families.model_table import model_table
from tests.support.real import ROOT
from tests.support.waiting import run_program

pytestmark = pytest.mark.quick


def test_the_documented_table_is_the_registry():
    def has_mtp(family):
        recipe = next(recipe for recipe in RECIPES.values() if recipe.architecture in family.architectures)
        return "yes" if load_family(recipe.config_json()).mtp_layout() else ""

    documented = [(row.classes, row.gguf_architecture, row.mtp) for row in model_table()]

    assert sorted(documented) == sorted(
        (list(family.architectures), family.gguf_architecture, has_mtp(family)) for family in builtin_families()
    )


def test_the_table_says_where_each_family_is_defined():
    modules = [module.name for module in pkgutil.iter_modules([ROOT / "arch" / "families"])]
    classes = [each for module in modules for each in vars(import_module(f"arch.families.{module}")).values()]
    named = {each for each in classes if isinstance(each, type) and "architectures" in vars(each)}

    assert sorted((each.__module__, each.__name__) for each in named) == sorted(
        (f"arch.families.{entry.module}", entry.name) for entry in ENTRIES
    )
    assert {entry.module for entry in ENTRIES} == set(modules)


def test_each_architecture_declares_its_facts_once():
    for family in builtin_families():
        runtime = runtime_of(family.gguf_architecture)
        assert None not in (runtime.in_b9222, runtime.adapters), family
        is_unproven = runtime.in_b9222 and runtime.in_ollama is None
        assert is_unproven == (family.gguf_architecture in ("gpt-oss", "gemma4", "plm")), family
        assert "runtime" not in vars(family) or family.runtime is runtime, family


def test_the_declared_support_in_b9222_is_the_documented_one():
    for row in model_table():
        if "Puzzle" not in row.family:  # b9222 has the architecture, but no experts that differ by layer
            assert runtime_of(row.gguf_architecture).in_b9222 == (row.b9222 == "yes"), row.family


def test_an_unknown_architecture_promises_nothing():
    assert runtime_of("mamba") == Runtime()
    assert [name for name, value in vars(Runtime()).items() if value] == ["memory"]  # which has the usual rules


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
        ({"architectures": ["PhimoeForCausalLM"]}, "PhimoeForCausalLM is not supported.*sparsemixer"),
        ({"architectures": ["PhiMoEForCausalLM"]}, "PhiMoEForCausalLM is not supported.*sparsemixer"),
        ({"architectures": ["PeftModel"], "model_type": "phimoe"}, "sparsemixer"),
        ({"architectures": ["AXK1ForCausalLM"]}, "AXK1ForCausalLM is not supported.*post_mlp_layernorm"),
        ({"model_type": "axk1"}, "post_mlp_layernorm"),
        ({"architectures": ["AXK2ForCausalLM"]}, "AXK2ForCausalLM is not supported.*gates its RMS norms"),
        ({"model_type": "axk2"}, "gates its RMS norms"),
        ({"architectures": ["Kolibri1_1ForCausalLM"]}, "Kolibri1_1ForCausalLM is not supported.*NVFP4"),
        ({"model_type": "kolibri1_1"}, "NVFP4"),
        ({"architectures": ["MiniCPM5MoEForCausalLM"]}, "MiniCPM5MoEForCausalLM is not supported.*sigmoid gate"),
        ({"architectures": ["MiniCPM5MoeForCausalLM"], "model_type": "minicpm5_moe"}, "sigmoid gate"),
        ({}, "neither"),
    ],
)
def test_refusals(config, words):
    with pytest.raises(ArchError, match=words):
        load_family(config)


def imported_families(statement):
    script = (
        "import sys, convert; from arch.registry import choice, plugins; from arch.runtimes import architectures;"
        "choice.load_plugins = architectures.load_plugins = plugins.load_plugins = None;"
        f"{statement};"
        "print(*(name.rpartition('.')[2] for name in sys.modules if name.startswith('arch.families.')))"
    )
    done = run_program([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    return done.stdout.split()


@pytest.mark.parametrize(
    ("config", "module"),
    [({"architectures": ["Qwen3ForCausalLM"]}, "qwen"), ({"model_type": "minimax_m2"}, "minimax")],
)
def test_a_built_in_family_loads_no_plug_in_and_no_other_family(config, module):
    assert imported_families(f"choice.load_family({config})") == [module]


def test_a_gguf_file_loads_no_other_family(published, tmp_path):
    (path,) = hf2gguf(published("olmoe"), tmp_path, outtype="f32").paths

    assert imported_families(f"assert convert.model_info({str(path)!r}).supported") == []
    assert imported_families(f"assert convert.verify({str(path)!r}).ok") == ["olmoe"]
