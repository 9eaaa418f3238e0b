"""A text model that we know converts in any wrapper: at any depth, under any prefix, and without a name."""

import shutil
from functools import reduce

import pytest
import torch

from arch import ArchError
from arch.matching.naming import plain_names
from arch.registry.choice import load_family
from arch.registry.wrappers import with_text_model
from convert import calibrate, hf2gguf
from fixtures.edit import editing_json, editing_tensors, load_tensors
from fixtures.families import RECIPES
from tests.calibration.texts import CONTEXT, write_letters
from tests.support.files import read_raw_tensors

pytestmark = pytest.mark.quick

UNKNOWN = {"architectures": ["AcmeForConditionalGeneration"], "model_type": "acme"}
KIMI_VL = {"architectures": ["KimiVLForConditionalGeneration"], "model_type": "kimi_vl"}


def wrapped_config(text, path, wrapper=UNKNOWN, is_named=True):
    text = {key: value for key, value in text.items() if is_named or key not in ("architectures", "model_type")}
    others = {"talker_config": {"text_config": RECIPES["llama"].config_json()}, "vision_config": {"depth": 2}}
    return wrapper | others | reduce(lambda inner, key: {key: inner}, reversed(path.split(".")), text)


def wrap(folder, prefix, other, **how):
    with editing_tensors(folder) as tensors, editing_json(folder / "config.json") as config:
        tensors |= {prefix + name: tensors.pop(name) for name in list(tensors)}
        tensors[f"{other}.layers.0.weight"] = torch.ones(8, 3)
        text = {key: config.pop(key) for key in list(config)}
        config |= wrapped_config(text, **how)
    return folder


def assert_converts_and_calibrates_like(twin, folder, tmp_path):
    text = write_letters(tmp_path / "text.txt", CONTEXT + 5)

    def results(model, name):
        matrix = calibrate(model, text, tmp_path / f"{name}-imatrix.gguf", context=CONTEXT, threads=1)
        return read_raw_tensors(hf2gguf(model, tmp_path / f"{name}.gguf").paths[0]), read_raw_tensors(matrix.path)

    assert results(folder, "wrapped") == results(twin, "twin")


def test_kimi_vl(published, tmp_path):
    folder = shutil.copytree(published("deepseek-v3"), tmp_path / "model")
    wrap(folder, "language_model.", "vision_tower", path="text_config", wrapper=KIMI_VL, is_named=False)

    assert not hf2gguf(folder, dry_run=True).warnings
    assert_converts_and_calibrates_like(published("deepseek-v3"), folder, tmp_path)


@pytest.mark.parametrize(("prefix", "other"), [("llm.", "vpm"), ("omni.brain.", "omni.eyes"), ("language.", "aligner")])
def test_what_lies_beside_the_text_model_is_left_out(prefix, other, published):
    names = list(load_tensors(published("qwen3-moe")))
    plain = plain_names([*(prefix + name for name in names), f"{other}.layers.0.weight"])
    assert (list(plain.stored), plain.other_modalities) == (names, [f"{other}.layers.0.weight"])


@pytest.mark.parametrize("path", ["llm_config", "thinker_config.text_config", "a.b.decoder", "text_config.text_config"])
def test_the_text_model_is_found_at_any_depth(path):
    text = RECIPES["qwen3-moe"].config_json()
    config, remarks = with_text_model(wrapped_config(text, path), read_inventory=pytest.fail)
    assert (config["text_config"], remarks) == (text, [])


def test_a_plain_model_stays_as_it_is():
    config = RECIPES["qwen3-moe"].config_json(teacher=RECIPES["llama"].config_json())
    assert with_text_model(config, read_inventory=pytest.fail) == (config, [])


def identified(name, folder):
    shapes = {key: tuple(tensor.shape) for key, tensor in load_tensors(folder).items()}
    return with_text_model(wrapped_config(RECIPES[name].config_json(), "text_config", is_named=False), lambda: shapes)


@pytest.mark.parametrize("name", ["deepseek-v2", "deepseek-v3", "qwen3-moe", "granite-moe"])
def test_a_text_model_without_a_name_goes_by_its_keys_and_tensors(name, published):
    config, (remark,) = identified(name, published(name))
    assert load_family(config).architectures[0] == RECIPES[name].architecture
    assert remark.is_warning
    assert RECIPES[name].architecture in remark.text


def test_one_that_fits_two_families_is_refused_with_advice_that_works(published):
    config, _ = identified("glm-5", published("glm-5"))
    with pytest.raises(ArchError, match=r'names no class or model_type.*add "architectures"'):
        load_family(config)

    config["text_config"]["architectures"] = [RECIPES["glm-5"].architecture]
    assert load_family(config).gguf_architecture == "glm-dsa"


@pytest.mark.parametrize(("name", "is_named"), [("qwen3-moe", False), ("qwen3-vl-moe", True)])
def test_an_unknown_wrapper_converts_and_calibrates(name, is_named, published, tmp_path):
    twin = shutil.copytree(published(name), tmp_path / "twin")
    with editing_json(twin / "config.json") as config:
        config |= {"model_type": config["model_type"], **config.pop("text_config", {})}
        config.pop("vision_config", None)
    folder = shutil.copytree(twin, tmp_path / "model")
    wrap(folder, "omni.brain.", "omni.eyes", path="thinker_config.llm_config", is_named=is_named)

    assert_converts_and_calibrates_like(twin, folder, tmp_path)
