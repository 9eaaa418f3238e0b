"""Inkling 2 is published with experts in NVFP4 and MXFP8, whose rows alternate between gate and up."""

import json
import shutil

import numpy as np
import pytest
import torch

from convert import InputError, hf2gguf, verify
from fixtures.edit import editing_tensors
from fixtures.families import RECIPES
from tests.support.files import read_tensors, read_types
from tests.support.runtime import F32_GATE, MEDIAN_GATES, median_nmse, nmse, reference_logits, runtime_logits, tokens

RECIPE = RECIPES["inkling-2-loop"]


def nvfp4(shape):
    experts, rows, columns = shape
    return {
        "": torch.randint(256, (experts, rows, columns // 2), dtype=torch.uint8),
        "_scale": (64 + 384 * torch.rand(experts, rows, columns // 16)).to(torch.float8_e4m3fn),
        "_amax": 0.2 + 0.3 * torch.rand(experts),
        "_outer_scale_denominator": torch.tensor([2000.0]),
    }


def mxfp8(shape):
    experts, rows, columns = shape
    return {
        "": torch.randn(shape).to(torch.float8_e4m3fn),
        "_scale": torch.randint(122, 125, (experts, rows, columns // 32), dtype=torch.uint8),
    }


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = RECIPE.publish(tmp_path_factory.mktemp("packed") / "model", hidden_size=128, intermediate_size=64)
    with editing_tensors(folder) as tensors, torch.random.fork_rng():
        torch.manual_seed(0)
        for name in [name for name in tensors if ".experts." in name]:
            scheme = mxfp8 if ".layers.3." in name else nvfp4
            tensors |= {name + suffix: each for suffix, each in scheme(tensors[name].shape).items()}
    manifest = {"quant_method": "inkling2", "model": {"parameter_groups": []}}
    (folder / "hf_quant_config.json").write_text(json.dumps(manifest))
    return folder


def test_they_are_decoded_as_in_transformers_or_keep_their_codes(packed, tmp_path):
    (floats,) = hf2gguf(packed, tmp_path / "f32.gguf", outtype="f32", strict=True).paths
    (kept,) = hf2gguf(packed, tmp_path / "auto.gguf", strict=True).paths

    expected = reference_logits(packed, tokens(), RECIPE.model_class)
    assert nmse(runtime_logits(floats, tokens()), expected) < F32_GATE
    assert median_nmse(runtime_logits(kept, tokens()), expected) < MEDIAN_GATES["q8_0"]
    decoded, written = read_tensors(floats), read_tensors(kept)
    names = [f"blk.{index}.ffn_{each}_exps" for index in range(3) for each in ("gate_up", "down")]
    assert {name for name, type_ in read_types(kept).items() if type_ == "NVFP4"} == {f"{x}.weight" for x in names}
    for name in names:
        scaled = written[f"{name}.weight"] * written[f"{name}.scale"][:, None, None]
        np.testing.assert_allclose(scaled, decoded[f"{name}.weight"], rtol=1e-6)
    assert verify(kept, packed).ok


def test_a_missing_factor_is_named(packed, tmp_path):
    folder = shutil.copytree(packed, tmp_path / "model")
    with editing_tensors(folder) as tensors:
        del tensors["model.llm.layers.1.mlp.experts.w2_weight_amax"]

    with pytest.raises(InputError, match="w2_weight_amax is missing"):
        hf2gguf(folder)
