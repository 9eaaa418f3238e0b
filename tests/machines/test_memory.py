"""The predicted cache, state and compute buffer, against what real llama.cpp allocates."""

import json
import shutil

import pytest

from convert import hf2gguf, model_info
from fixtures.edit import editing_json
from fixtures.families import RECIPES
from tests.arch.test_defaults import FAMILIES
from tests.arch.test_real_configs import CONFIGS, default_config, read_config
from tests.machines.allocations import allocations
from tests.machines.full_size import write_header

# Its keys come from weights that the config does not hold. The family's default config stands in for it.
WITH_KEYS_IN_WEIGHTS = "Qwen--Qwen3.8-Flash-Next"


def predicted(path, context):
    (memory,) = model_info(path, ram="100T", ctx_size=context).fit.placement.memories
    return memory


@pytest.mark.parametrize("name", RECIPES)
def test_every_family(name, published, tmp_path):
    (path,) = hf2gguf(published(name), tmp_path, outtype="f16").paths
    for context in (3000, 20_000):
        ours, real = predicted(path, context), allocations(path, context, has_flash_attention=name != "plm")
        assert ours.cache == pytest.approx(real.cache, rel=0.02)
        assert ours.compute_buffer >= real.compute_buffer
        assert ours.state == pytest.approx(real.state, abs=2**14)  # which is how the log rounds
    if ours.state:
        assert ours.state == pytest.approx(allocations(path, 256, sequences=256).state, rel=0.02)


def assert_holds_at_full_size(config, tmp_path):
    path = write_header(config, tmp_path / "model.gguf")
    for context in (4096, 131_072):
        ours, real = predicted(path, context), allocations(path, context, is_simulated=True)
        assert ours.cache == pytest.approx(real.cache, rel=0.02)
        assert real.compute_buffer <= ours.compute_buffer < 4 * real.compute_buffer


@pytest.mark.parametrize("name", sorted(CONFIGS.keys() - {WITH_KEYS_IN_WEIGHTS}))
def test_published_models(name, tmp_path):
    assert_holds_at_full_size(read_config(name), tmp_path)


@pytest.mark.parametrize("architecture", FAMILIES)
def test_default_configs(architecture, tmp_path):
    assert_holds_at_full_size(default_config(architecture), tmp_path)


def test_more_groups_of_heads_in_a_sparse_attention(published, tmp_path):
    config = json.loads((published("minimax-m3") / "config.json").read_text())
    text = config.get("text_config", config)
    text |= {"num_attention_heads": 64, "num_key_value_heads": 8, "index_n_heads": 8}
    text["sparse_attention_config"]["sparse_num_index_heads"] = 8
    assert_holds_at_full_size(config, tmp_path)


def test_layers_of_linear_attention_in_any_order(published, tmp_path):
    config = json.loads((published("qwen3-next") / "config.json").read_text())
    config["layer_types"] = ["full_attention", "full_attention", "linear_attention"]
    assert_holds_at_full_size(config, tmp_path)


def test_a_checkpoint_is_predicted_as_its_file_is(published, tmp_path):
    folder = shutil.copytree(published("gpt-oss"), tmp_path / "model")
    with editing_json(folder / "config.json") as config:
        config["sliding_window"] = 700
    (path,) = hf2gguf(folder, tmp_path).paths
    assert predicted(folder, 5000).cache == pytest.approx(allocations(path, 5000).cache, rel=0.02)
