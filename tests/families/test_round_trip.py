"""llama.cpp's reader gives back every key and tensor that numpy expects."""

import numpy as np
import pytest

from arch.registry.choice import supported_architectures
from convert import hf2gguf
from fixtures.edit import load_tensors
from fixtures.families import IN_TRANSFORMERS, RECIPES
from tests.families.expected import EXPECTED
from tests.support.files import read_keys, read_tensors

pytestmark = pytest.mark.quick


def as_stored(value):
    return float(np.float32(value)) if isinstance(value, float) else value


@pytest.mark.parametrize("name", RECIPES)
def test_the_file_holds_the_expected_keys_and_tensors(name, published, tmp_path):
    source = {key: tensor.numpy() for key, tensor in load_tensors(published(name)).items()}
    architecture, keys, tensors = EXPECTED[name](RECIPES[name].config, source)

    (path,) = hf2gguf(published(name), tmp_path, outtype="f32", strict=True).paths

    found = read_keys(path)
    assert found["general.architecture"] == architecture
    own = {key: value for key, value in found.items() if not key.startswith(("general.", "tokenizer."))}
    assert own == {f"{architecture}.{key}": as_stored(value) for key, value in keys.items()}
    written = read_tensors(path)
    assert written.keys() == tensors.keys()
    for key, tensor in tensors.items():
        np.testing.assert_array_equal(written[key], tensor, err_msg=key, strict=True)


@pytest.mark.parametrize("original_format", [True, False], ids=["original-names", "in-memory-names"])
@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_published_and_saved_checkpoints_give_the_same_file(name, original_format, published, tmp_path):
    saved = RECIPES[name].save(tmp_path / "model", original_format=original_format)
    assert (saved / "config.json").read_text() != (published(name) / "config.json").read_text()

    (first,) = hf2gguf(published(name), tmp_path / "published.gguf").paths
    (second,) = hf2gguf(saved, tmp_path / "saved.gguf").paths

    assert first.read_bytes() == second.read_bytes()


def test_every_family_has_a_recipe():
    supported = supported_architectures()
    assert {supported[recipe.architecture] for recipe in RECIPES.values()} == set(supported.values())
