"""MiniMax-01, where transformers' class and the publisher's code differ, and where they must agree."""

import shutil
from contextlib import closing

import pytest

from convert import hf2gguf, verify
from fixtures.edit import editing_json, editing_tensors
from fixtures.families import RECIPES
from fixtures.families.options import YARN
from fixtures.families.shapes import FULL, LINEAR
from fixtures.references.minimax_01 import MiniMaxText01
from fixtures.tokenizers import write_tiny_tokenizer
from tests.calibration.test_own_layers import streamed
from tests.machines.test_memory import assert_holds_at_full_size
from tests.support.runtime import F32_GATE, nmse, reference_logits, runtime_logits, tokens
from tests.tokenizer.runtime import Runtime

PUBLISHED = "minimax-text-01"


def as_transformers_class(source, folder):
    """The same weights under the keys of the publisher's `-hf` repositories, which keep rotary_dim."""
    shutil.copytree(source, folder)
    with editing_json(folder / "config.json") as config:
        config |= {"architectures": ["MiniMaxForCausalLM"], "model_type": "minimax"}
        config["layer_types"] = [FULL if kind else LINEAR for kind in config.pop("attn_type_list")]
        for own, theirs in (("linear_attention", "linear_attn"), ("full_attention", "full_attn"), ("mlp", "mlp")):
            config[f"{theirs}_alpha_factor"] = config.pop(f"layernorm_{own}_alpha")
    return folder


def test_the_reference_is_transformers_model_where_whole_heads_are_rotated(tmp_path):
    source = RECIPES[PUBLISHED].publish(tmp_path / "source", rotary_dim=48)
    expected = reference_logits(as_transformers_class(source, tmp_path / "model"), tokens())
    assert nmse(reference_logits(source, tokens(), MiniMaxText01), expected) < F32_GATE


def test_rotary_dim_counts_under_transformers_class_too(published, tmp_path):
    folder = as_transformers_class(published(PUBLISHED), tmp_path / "model")
    expected = reference_logits(published(PUBLISHED), tokens(), MiniMaxText01)

    result = hf2gguf(folder, outtype="f32")

    (warning,) = result.warnings
    assert "rotary_dim is 16" in warning
    assert nmse(reference_logits(folder, tokens()), expected) > 1e-3
    assert nmse(runtime_logits(result.paths[0], tokens()), expected) < F32_GATE
    assert verify(result.paths[0], folder, logits=True).checks[-1].status == "pass"


def test_m1_is_the_same_model(published, tmp_path):
    folder = shutil.copytree(published(PUBLISHED), tmp_path / "model")
    with editing_json(folder / "config.json") as config:
        config |= {"architectures": ["MiniMaxM1ForCausalLM"], "model_type": "minimax_m1"}
        config["auto_map"] = {"AutoModelForCausalLM": "modeling_minimax_m1.MiniMaxM1ForCausalLM"}
    (path,) = hf2gguf(folder, outtype="f32", strict=True).paths
    assert nmse(runtime_logits(path, tokens()), reference_logits(folder, tokens(), MiniMaxText01)) < F32_GATE


def test_a_checkpoint_need_not_hold_the_decays(published, tmp_path):
    folder = shutil.copytree(published("minimax-01"), tmp_path / "model")
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith(("slope_rate", "_decay"))]:
            del tensors[name]
    (path,) = hf2gguf(folder, outtype="f32", strict=True).paths
    assert verify(path, folder, logits=True).checks[-1].status == "pass"


def test_the_own_layers_scale_rope_as_the_file_does(tmp_path):
    folder = RECIPES[PUBLISHED].publish(tmp_path / "model", rope_scaling=YARN)
    (path,) = hf2gguf(folder, outtype="f32").paths
    assert nmse(streamed(folder, [tokens()])[0], runtime_logits(path, tokens())) < F32_GATE


def test_the_own_layers_have_the_window_that_the_file_lacks(tmp_path):
    folder = RECIPES[PUBLISHED].publish(tmp_path / "model", sliding_window=16)
    assert nmse(streamed(folder, [tokens()])[0], reference_logits(folder, tokens(), MiniMaxText01)) < 1e-10


@pytest.mark.parametrize("name", ["minimax-01", PUBLISHED])
def test_the_first_layers_alone_decay_at_the_rates_of_a_shallower_model(name, tmp_path):
    kinds = {"layer_types": [LINEAR, LINEAR, FULL, LINEAR, FULL], "num_hidden_layers": 5}
    folder = RECIPES[name].publish(tmp_path / "model", **kinds)
    (path,) = hf2gguf(folder, outtype="f32").paths
    check = verify(path, folder, logits=True, layers=3).checks[-1]
    assert check.status == "pass", check


def test_the_memory_of_the_published_size(tmp_path):
    sizes = {"vocab_size": 200064, "hidden_size": 6144, "intermediate_size": 9216, "num_local_experts": 32}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "rotary_dim": 64}
    layers = {"num_hidden_layers": 80, "attn_type_list": [0, 0, 0, 0, 0, 0, 0, 1] * 10}
    assert_holds_at_full_size(RECIPES[PUBLISHED].config_json(**sizes, **heads, **layers), tmp_path)


def test_m2_under_the_model_type_of_minimax_01(published, tmp_path):
    folder = shutil.copytree(published("minimax-m2"), tmp_path / "model")
    with editing_json(folder / "config.json") as config:
        config["model_type"] = "minimax"
    (path,) = hf2gguf(folder, outtype="f32").paths
    assert nmse(runtime_logits(path, tokens()), reference_logits(published("minimax-m2"), tokens())) < F32_GATE


@pytest.mark.parametrize(("name", "is_suppressed"), [(PUBLISHED, True), ("minimax-01", True), ("minimax-m2", False)])
def test_rows_without_a_token_are_never_sampled(name, is_suppressed, tmp_path):
    folder = RECIPES[name].publish(tmp_path / "model")
    write_tiny_tokenizer(folder, 290)

    with closing(Runtime(hf2gguf(folder, tmp_path / "model.gguf").paths[0])) as runtime:
        assert runtime.suppressed_ids() == (list(range(290, 300)) if is_suppressed else [])
