"""Odd class names convert if model_type settles them, and never in silence."""

import shutil

import pytest

from arch import ArchError
from arch.families import builtin_families
from arch.matching.binding import describe
from arch.registry.choice import load_family
from convert import hf2gguf
from fixtures.edit import editing_json
from fixtures.families import RECIPES

pytestmark = pytest.mark.quick

OWN_CODE = {"AutoModelForCausalLM": "modeling_acme.AcmeForCausalLM"}


def chosen(recipe, **identity):
    """The family's class name, and what is said about the choice."""
    family = load_family(RECIPES[recipe].config_json() | identity)
    return family.architectures[0], family.config_remarks


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_wrapped_and_headless_classes_of_every_family(recipe):
    usual, name = load_family(recipe.config_json()), recipe.architecture
    stem = name.partition("For")[0]
    assert not usual.config_remarks
    for odd in (f"FSDP{name}", f"{name}WithValueHead", f"{stem}Model", "PeftModelForCausalLM", "OptimizedModule"):
        family = load_family(recipe.config_json() | {"architectures": [odd]})

        (remark,) = family.config_remarks
        assert odd in remark.text
        assert not remark.is_warning
        assert type(family) is type(usual)
        assert family.config.tie_word_embeddings == usual.config.tie_word_embeddings
        assert describe(family).metadata == describe(usual).metadata


@pytest.mark.parametrize("family", builtin_families(), ids=lambda family: family.__name__)
def test_other_heads_are_refused(family):
    for head in ("ForSequenceClassification", "ForTokenClassification", "RewardModel"):
        name = family.architectures[0].partition("For")[0] + head
        with pytest.raises(ArchError, match=f"{name} is not supported: its head"):
            load_family({"architectures": [name], "model_type": family.model_types[0]})


@pytest.mark.parametrize(
    ("recipe", "name", "more", "is_warning"),
    [
        ("qwen3.5", "Qwen3_5TextModel", {}, False),
        ("llama", "FSDPLlamaModel", {"model_type": None}, False),
        ("llama", "MyLlamaForCausalLM", {}, False),
        ("llama", "LlamaBidirectionalModel", {}, True),
        ("llama", "AcmeForCausalLM", {"auto_map": OWN_CODE}, True),
        ("llama", "LlamaForCausalLM", {"auto_map": OWN_CODE}, True),
        ("deepseek-v3", "FSDPDeepseekV3ForCausalLM", {"auto_map": {"AutoModel": "own.DeepseekV3Model"}}, False),
        # The class contradicts model_type.
        ("qwen3-moe", "Qwen3ForCausalLM", {}, False),
        ("llama", "Qwen2ForCausalLM", {"use_sliding_window": False}, False),
        ("ministral-3", "Mistral3ForConditionalGeneration", {}, False),
        ("llama", "LlamaForCausalLM", {"model_type": "granite"}, True),
        ("mixtral", "MixtralForCausalLM", {"model_type": "mistral"}, True),
        ("deepseek-v3.2", "DeepseekV32ForCausalLM", {"model_type": "deepseek_v3"}, True),
        (
            "minimax-m2",
            "MiniMaxM2ForCausalLM",
            {"model_type": "mixtral", "auto_map": {"AutoModelForCausalLM": "own.MiniMaxM2ForCausalLM"}},
            False,
        ),
    ],
)
def test_the_family_and_the_remark(recipe, name, more, is_warning):
    family, (remark,) = chosen(recipe, architectures=[name], **more)

    assert family == RECIPES[recipe].architecture
    assert name in remark.text
    assert remark.is_warning == is_warning


def test_kimi_k2_has_deepseeks_class():
    assert chosen("deepseek-v3", model_type="kimi_k2") == ("DeepseekV3ForCausalLM", ())


def test_an_unknown_multimodal_wrapper():
    def wrapped(name, **more):
        text = RECIPES["qwen3"].config_json()
        family = load_family({"architectures": [name], "model_type": "acme", "text_config": text, **more})
        (remark,) = family.config_remarks
        assert (family.gguf_architecture, name in remark.text) == ("qwen3", True)
        return remark.is_warning

    assert not wrapped("LlavaForConditionalGeneration")
    assert wrapped("AcmeForCausalLM", auto_map=OWN_CODE)
    assert wrapped("AcmeEmbedder")
    with pytest.raises(ArchError, match="AcmeForRetrieval is not supported"):
        wrapped("AcmeForRetrieval")


@pytest.mark.parametrize(("recipe", "target"), [("qwen3-moe", "llama.cpp"), ("glm-5", "compat")])
def test_the_file_is_that_of_the_plain_name(recipe, target, published, tmp_path):
    folder = shutil.copytree(published(recipe), tmp_path / "model")
    plain = hf2gguf(folder, tmp_path / "plain.gguf", target=target)
    with editing_json(folder / "config.json") as config:
        config["architectures"] = [odd := f"FSDP{RECIPES[recipe].architecture}"]

    result = hf2gguf(folder, tmp_path / "odd.gguf", target=target)

    assert result.paths[0].read_bytes() == plain.paths[0].read_bytes()
    assert result.warnings == plain.warnings
    assert any(odd in note for note in result.notes)
