"""The file computes in llama.cpp what the checkpoint computes in transformers."""

from functools import cache

import gguf
import numpy as np
import pytest

from convert import hf2gguf
from fixtures.families import RECIPES
from fixtures.families.shapes import MSCALE_YARN
from tests.support.runtime import (
    F32_GATE,
    MEDIAN_GATES,
    f32_gate,
    median_nmse,
    nmse,
    reference_logits,
    runtime_logits,
    tokens,
)


def text(name):
    return tokens(RECIPES[name].length)


@pytest.fixture(scope="module")
def reference(published):
    return cache(lambda name: reference_logits(published(name), text(name), RECIPES[name].model_class))


@pytest.mark.parametrize("name", RECIPES)
def test_f32_logits_match_transformers(name, published, reference, tmp_path):
    (path,) = hf2gguf(published(name), tmp_path, outtype="f32", strict=True).paths
    assert nmse(runtime_logits(path, text(name)), reference(name)) < f32_gate(RECIPES[name])
    assert nmse(runtime_logits(path, text(name), step=1), reference(name)) < f32_gate(RECIPES[name])


@pytest.mark.parametrize("outtype", MEDIAN_GATES)
@pytest.mark.parametrize("name", RECIPES)
def test_narrower_types_stay_within_their_gates(name, outtype, published, reference, tmp_path):
    (path,) = hf2gguf(published(name), tmp_path, outtype=outtype).paths
    assert median_nmse(runtime_logits(path, text(name)), reference(name)) < MEDIAN_GATES[outtype]


def untranspose_k_b(tensors):
    tensors["blk.1.attn_k_b.weight"][:] = tensors["blk.1.attn_k_b.weight"].swapaxes(1, 2).copy()


def swap_gate_and_up(tensors):
    gate, up = tensors["blk.1.ffn_gate_exps.weight"], tensors["blk.1.ffn_up_exps.weight"]
    gate[:], up[:] = up.copy(), gate.copy()


def order_experts_as_text(tensors):
    for projection in ("gate", "up", "down"):
        experts = tensors[f"blk.1.ffn_{projection}_exps.weight"]
        experts[:] = experts[sorted(range(len(experts)), key=str)]


@pytest.mark.parametrize("fault", [untranspose_k_b, swap_gate_and_up, order_experts_as_text])
def test_the_gates_catch_a_fault_in_one_layer(fault, published, reference, tmp_path):
    (path,) = hf2gguf(published("moonlight-square"), tmp_path, outtype="f32").paths
    reader = gguf.GGUFReader(path, "r+")
    fault({tensor.name: tensor.data for tensor in reader.tensors})
    reader.data.flush()

    logits = runtime_logits(path, tokens())

    assert np.isfinite(logits).all()
    assert nmse(logits, reference("moonlight-square")) > F32_GATE
    assert median_nmse(logits, reference("moonlight-square")) > max(MEDIAN_GATES.values())


def test_the_flags_that_the_yarn_warning_names_restore_parity(tmp_path):
    scaling = {
        **MSCALE_YARN,
        "beta_fast": 1.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 128,
        "factor": 2.0,
    }
    folder = RECIPES["deepseek-v3"].publish(tmp_path / "model", rope_scaling=scaling)
    result = hf2gguf(folder, outtype="f32")
    expected = reference_logits(folder, tokens())

    assert "--yarn-beta-fast 1 --yarn-beta-slow 1" in result.warnings[0]
    assert nmse(runtime_logits(result.paths[0], tokens()), expected) > F32_GATE
    assert nmse(runtime_logits(result.paths[0], tokens(), yarn_beta_fast=1, yarn_beta_slow=1), expected) < F32_GATE
