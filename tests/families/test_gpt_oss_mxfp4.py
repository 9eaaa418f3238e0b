"""gpt-oss as it is published: its experts stay MXFP4, bit for bit."""

import shutil

import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from convert import hf2gguf
from fixtures.edit import editing_json, editing_tensors
from fixtures.families import RECIPES
from tests.support.files import read_tensors, read_types
from tests.support.runtime import F32_GATE, MEDIAN_GATES, median_nmse, nmse, reference_logits, runtime_logits, tokens


@pytest.fixture(scope="module", params=[128, 96], ids=["square", "oblong"])
def folders(request, tmp_path_factory):
    """A checkpoint with random MXFP4 experts, and its twin as transformers unpacks it."""
    root, generator = tmp_path_factory.mktemp("gpt-oss"), torch.Generator().manual_seed(0)
    twin = RECIPES["gpt-oss"].publish(root / "twin", intermediate_size=request.param)
    packed = shutil.copytree(twin, root / "packed")
    with editing_tensors(twin) as floats, editing_tensors(packed) as tensors:
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            floats[name] = convert_moe_packed_tensors(blocks, scales).float()
    with editing_json(packed / "config.json") as config:
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    return packed, twin


def test_experts_stay_exact(folders, tmp_path):
    packed, twin = folders
    (path,) = hf2gguf(packed, tmp_path / "packed.gguf", strict=True).paths
    expected = read_tensors(*hf2gguf(twin, tmp_path / "twin.gguf", outtype="f32").paths)

    experts = [name for name in expected if name.endswith("_exps.weight")]
    assert [name for name, type_ in read_types(path).items() if type_ == "MXFP4"] == experts
    written = read_tensors(path)
    for name in experts:
        np.testing.assert_array_equal(written[name], expected[name], err_msg=name)
    # The runtime multiplies MXFP4 weights by Q8_0 activations.
    assert median_nmse(runtime_logits(path, tokens()), reference_logits(twin, tokens())) < MEDIAN_GATES["q8_0"]


def test_f32_parity(folders, tmp_path):
    packed, twin = folders
    (path,) = hf2gguf(packed, tmp_path, outtype="f32", strict=True).paths
    assert nmse(runtime_logits(path, tokens()), reference_logits(twin, tokens())) < F32_GATE
