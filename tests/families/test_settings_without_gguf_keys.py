"""Settings that llama.cpp has no key for: made exact through the weights, or by the flags that a warning names."""

import shutil

import pytest

from arch.matching.binding import describe
from arch.registry.choice import load_family
from convert import calibrate, hf2gguf
from fixtures.edit import editing_json
from fixtures.families import RECIPES
from fixtures.families.options import YARN
from tests.calibration.texts import CONTEXT, write_letters
from tests.support.files import read_keys, read_raw_tensors
from tests.support.runtime import F32_GATE, nmse, reference_logits, runtime_logits, tokens

OTHER_RAMP = {**YARN, "beta_fast": 4.0, "beta_slow": 0.2, "truncate": False}


def error_of(name, result, folder, ids):
    return nmse(runtime_logits(result.paths[0], ids), reference_logits(folder, ids, RECIPES[name].model_class))


# The config sweep has Llama and Ministral 3. For Step, transformers ignores `truncate`.
@pytest.mark.parametrize("name", ["mixtral", "granite-moe", "llama-4", "exaone-moe", "step-3.7"])
def test_any_yarn_ramp_is_exact_where_frequencies_can_be_divided(name, tmp_path):
    folder = RECIPES[name].publish(tmp_path / "model", rope_scaling=OTHER_RAMP | {"truncate": name == "step-3.7"})
    result = hf2gguf(folder, outtype="f32", strict=True)
    assert error_of(name, result, folder, tokens()) < F32_GATE


def test_ollamas_own_engine_is_said_to_lack_that_ramp(tmp_path):
    folder = RECIPES["ministral-3"].publish(tmp_path / "model", rope_parameters={**OTHER_RAMP, "rope_theta": 2e4})
    (warning,) = hf2gguf(folder, target="ollama", dry_run=True).warnings
    assert "beta_fast" in warning


def test_an_unrounded_ramp_is_recorded_under_the_key_of_llama_cpps_converter(tmp_path):
    folder = RECIPES["gpt-oss"].publish(tmp_path / "model", rope_scaling={**YARN, "truncate": False})
    result = hf2gguf(folder)
    assert "truncate is false" in result.warnings[0]
    assert read_keys(result.paths[0])["gpt-oss.rope.scaling.yarn_truncate"] is False


def flags_of(name, **changes):
    remarks = describe(load_family(RECIPES[name].config_json(**changes))).remarks
    return [remark.run_flags for remark in remarks if remark.is_warning]


def test_a_lost_window_names_the_context_in_which_the_file_is_exact(tmp_path):
    folder = RECIPES["mixtral"].publish(tmp_path / "model", sliding_window=16)
    result = hf2gguf(folder, outtype="f32")

    assert flags_of("mixtral", sliding_window=16) == [("--ctx-size", "16")]
    assert error_of("mixtral", result, folder, tokens(16)) < F32_GATE < error_of("mixtral", result, folder, tokens(17))


def test_of_two_limits_the_shorter_comes_first():
    flags = flags_of("llama-4", attention_chunk_size=32, floor_scale=9)
    assert flags == [("--ctx-size", "8"), ("--ctx-size", "32")]


def test_dbrx_is_calibrated_with_the_base_that_its_file_has(published, tmp_path):
    folder = shutil.copytree(published("dbrx"), tmp_path / "model")
    with editing_json(folder / "config.json") as config:
        config["attn_config"]["rope_theta"] = config.pop("rope_theta")  # as it is published
    text = write_letters(tmp_path / "text.txt", CONTEXT + 5)

    def matrix(model, name):
        return read_raw_tensors(calibrate(model, text, tmp_path / name, context=CONTEXT, threads=1).path)

    assert matrix(folder, "published.gguf") == matrix(published("dbrx"), "twin.gguf")
