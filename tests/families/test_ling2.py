"""Ling 2's two ways of giving the width of RoPE, and its MTP module."""

import shutil

import pytest

from convert import InputError, hf2gguf
from fixtures.edit import editing_json, editing_tensors
from fixtures.families import RECIPES

pytestmark = pytest.mark.family("ling-2")


@pytest.fixture
def folder(published, tmp_path):
    return shutil.copytree(published("ling-2"), tmp_path / "model")


@pytest.fixture
def usual(published, tmp_path):
    return hf2gguf(published("ling-2"), tmp_path / "usual.gguf").paths[0].read_bytes()


def test_rotary_dim_is_followed_and_draws_a_warning_only_if_it_stands_alone(folder, usual, tmp_path):
    with editing_json(folder / "config.json") as config:
        config["rotary_dim"] = 16
    assert not hf2gguf(folder, dry_run=True).warnings
    with editing_json(folder / "config.json") as config:
        del config["partial_rotary_factor"]

    result = hf2gguf(folder, tmp_path / "out.gguf")

    (warning,) = result.warnings
    assert "rotary_dim is 16" in warning
    assert result.paths[0].read_bytes() == usual


def test_the_mtp_module_is_left_out(folder, usual, tmp_path):
    depth = RECIPES["ling-2"].config["num_hidden_layers"]
    with editing_tensors(folder) as tensors:
        layer = {name: tensor.clone() for name, tensor in tensors.items() if ".layers.1." in name}
        tensors |= {name.replace(".layers.1.", f".layers.{depth}."): tensor for name, tensor in layer.items()}
        for norm in ("enorm", "hnorm", "final_layernorm"):
            tensors[f"model.layers.{depth}.{norm}.weight"] = tensors["model.norm.weight"].clone()

    assert hf2gguf(folder, tmp_path / "out.gguf", strict=True).paths[0].read_bytes() == usual


@pytest.mark.parametrize(
    ("name", "model_type", "words"),
    [
        ("BailingMoeForCausalLM", "bailing_moe", "Ling 1 .*llama.cpp's own converter"),
        ("BailingMoeV2_5ForCausalLM", "bailing_hybrid", "lightning attention"),
    ],
)
def test_other_generations_with_a_known_model_type_are_refused_by_name(name, model_type, words, folder):
    with editing_json(folder / "config.json") as config:
        config |= {"architectures": [name], "model_type": model_type}
    with pytest.raises(InputError, match=f"{name} is not supported.*{words}"):
        hf2gguf(folder, dry_run=True)
