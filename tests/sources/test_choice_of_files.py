"""Among several sets of weights, the file is made from the one that transformers loads."""

import json
import shutil

import pytest
import torch

from convert import InputError, hf2gguf, rewrite_experts
from fixtures.edit import editing_json, load_tensors, save_file, save_tensors
from tests.support.files import read_raw_tensors
from tests.support.hub import REPO, as_the_hub
from tests.support.runtime import F32_GATE, nmse, reference_logits, runtime_logits, tokens

INDEX = "model.safetensors.index.json"


def name_weights(folder, name):
    with editing_json(folder / "config.json") as config:
        config["transformers_weights"] = name


def single_file(folder, tensors):
    save_file(tensors, folder / "model.safetensors")


def single_file_and_half_a_series(folder, tensors):
    single_file(folder, tensors)
    (folder / "model-00002-of-00002.safetensors").unlink()


def single_file_and_a_damaged_index(folder, tensors):
    single_file(folder, tensors)
    (folder / INDEX).write_text("{")


def pickle_and_shards_without_an_index(folder, tensors):
    (folder / INDEX).unlink()
    torch.save(tensors, folder / "pytorch_model.bin")


def pickle_and_its_own_index(folder, tensors):
    torch.save(load_tensors(folder), folder / "old.bin")
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(tensors, "old.bin")}))
    pickle_and_shards_without_an_index(folder, tensors)


def named_file(folder, tensors):
    save_file(tensors, folder / "ema.safetensors")
    name_weights(folder, "ema.safetensors")


def named_index(folder, tensors):
    named_file(folder, tensors)
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "ema.safetensors")}
    (folder / "ema.safetensors.index.json").write_text(json.dumps(index))
    name_weights(folder, "ema.safetensors.index.json")


@pytest.fixture
def with_rival(published, tmp_path):
    """A checkpoint in two shards, to which `add` gives other weights."""

    def build(add):
        folder = shutil.copytree(published("mixtral"), tmp_path / "model")
        tensors = load_tensors(folder)
        save_tensors(folder, tensors, shards=2)
        add(folder, {name: 1.1 * tensor for name, tensor in tensors.items()})
        return folder

    return build


@pytest.mark.parametrize(
    "add",
    [
        single_file,
        single_file_and_half_a_series,
        single_file_and_a_damaged_index,
        pickle_and_shards_without_an_index,
        pickle_and_its_own_index,
        named_file,
        named_index,
    ],
)
def test_the_weights_that_transformers_loads(add, with_rival):
    folder = with_rival(add)
    (path,) = hf2gguf(folder, outtype="f32", strict=True).paths
    assert nmse(runtime_logits(path, tokens()), reference_logits(folder, tokens())) < F32_GATE


@pytest.mark.parametrize("add", [single_file, named_index])
def test_the_same_choice_on_the_hub(add, with_rival, tmp_path, monkeypatch):
    folder = with_rival(add)
    with as_the_hub(folder, monkeypatch):
        remote = hf2gguf(REPO, tmp_path / "remote.gguf", remote=True)
    assert read_raw_tensors(*remote.paths) == read_raw_tensors(*hf2gguf(folder).paths)


def test_rewritten_experts_no_longer_name_the_old_file(with_rival, tmp_path):
    folder = with_rival(named_file)
    rewrite_experts("fuse", folder, tmp_path / "fused")
    assert nmse(reference_logits(tmp_path / "fused", tokens()), reference_logits(folder, tokens())) < F32_GATE


@pytest.mark.parametrize("name", ["absent.safetensors", "../model/model.safetensors", "model.bin", 3])
def test_a_named_file_that_transformers_refuses(name, model):
    name_weights(model, name)
    with pytest.raises(InputError, match=rf"config\.json.*{name}"):
        hf2gguf(model)
