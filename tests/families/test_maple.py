"""Maple's clamp, which the activations of the recipe's model never reach."""

import shutil

import pytest
import torch

from convert import hf2gguf, verify
from fixtures.edit import editing_tensors
from fixtures.references.common import GatedMlp
from fixtures.references.maple import Maple
from tests.support.runtime import F32_GATE, nmse, reference_logits, runtime_logits, tokens

pytestmark = pytest.mark.family("maple")


def test_large_activations_are_clamped_in_the_file_and_in_the_layer_pass(published, tmp_path):
    folder = shutil.copytree(published("maple"), tmp_path / "model")
    with editing_tensors(folder) as tensors:
        for name, tensor in tensors.items():
            if ".experts." in name:
                tensor *= 1 / 36 if "down_proj" in name else 6
    unclamped = Maple.from_pretrained(folder).requires_grad_(False)
    for module in unclamped.modules():
        if isinstance(module, GatedMlp):
            module.limit = torch.inf

    (path,) = hf2gguf(folder, tmp_path, outtype="f32").paths

    logits = runtime_logits(path, tokens())
    assert nmse(logits, reference_logits(folder, tokens(), Maple)) < F32_GATE
    assert nmse(logits, unclamped.logits(torch.tensor(tokens())).numpy()) > 1e-3
    assert verify(path, folder, logits=True).checks[-1].status == "pass"
