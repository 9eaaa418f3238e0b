"""Experts in attention, which the layer pass holds as one linear layer each."""

import numpy as np
import pytest
import torch

from convert import calibrate, hf2gguf, verify
from fixtures.edit import editing_tensors
from fixtures.families import RECIPES
from tests.calibration.test_own_layers import divergence_under_noise, sensitivities
from tests.calibration.texts import CONTEXT, chunks_of, write_letters
from tests.support.activations import read_mean_squares

RECIPE, STACK = RECIPES["k2-horizon"], "blk.2.attn_v_exps.weight"


def test_the_sensitivity_of_the_stack_is_that_of_all_its_experts(tmp_path):
    folder = RECIPE.publish(tmp_path / "model", mova_num_experts=24)
    text = write_letters(tmp_path / "text.txt", 3 * CONTEXT)

    found = sensitivities(calibrate(folder, text, tmp_path, context=CONTEXT, sensitivity=True).path)[STACK]

    model, chunks = RECIPE.reference.from_pretrained(folder), torch.tensor(chunks_of(text, folder))
    experts = model.model.layers[2].self_attn.v_experts
    model.register_buffer("stack", torch.stack([expert.weight.detach() for expert in experts]))
    for expert, matrix in zip(experts, model.stack, strict=True):
        expert.weight.data = matrix
    assert found == pytest.approx(divergence_under_noise(model, ".stack", chunks), rel=0.25)


def test_an_expert_that_no_token_chooses(text, tmp_path):
    folder = RECIPE.publish(tmp_path / "model")
    with editing_tensors(folder) as tensors:
        tensors["model.layers.2.self_attn.v_router.bias"][5] = -10

    result = hf2gguf(folder, tmp_path, outtype="q4_0", calibrate=text, context=CONTEXT)

    _, counts = read_mean_squares(result.imatrix)[STACK]
    assert counts[5] == 0 < np.median(counts)
    assert verify(result.paths[0], folder).ok
