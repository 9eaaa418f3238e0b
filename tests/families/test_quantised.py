"""Q4_K_M of each family has the types that the newest llama.cpp gives it, and runs."""

import ctypes
import re

import llama_cpp
import pytest
import torch

from convert import hf2gguf, verify
from fixtures.families import RECIPES
from tests.support.files import read_types
from tests.support.runtime import median_nmse, runtime_logits, tokens

# Small matrices that steer a layer, which we keep in F32.
STEERING = re.compile(r"(hc_(\w+_)?(fn|inject)|indexer\.proj|_ape|ple_conv1d|indexer_compressor_gate|v_gate)\.weight")
# Large ones, which llama.cpp leaves in floats.
QUANTISED_ONLY_HERE = {"Gemma4": "per_layer_model_proj", "Qwen4": r"indexer\.[qk]_proj"}


def with_rows_of_whole_blocks(recipe, folder):
    heads = recipe.config.get("num_attention_heads", 1)
    if "d_model" in recipe.config:
        return recipe.publish(folder, torch.bfloat16, d_model=256)
    return recipe.publish(folder, torch.bfloat16, hidden_size=768 if heads % 3 == 0 else 256)


def quantised_by_llama_cpp(source, path):
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M, 1
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params)) == 0
    return path


def is_documented_exception(recipe, name, type_):
    patterns = [pattern for start, pattern in QUANTISED_ONLY_HERE.items() if recipe.architecture.startswith(start)]
    return (type_ == "F32" and STEERING.search(name)) or any(re.search(each, name) for each in patterns)


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_q4_k_m_has_llama_cpps_types_and_quality(recipe, tmp_path):
    folder = with_rows_of_whole_blocks(recipe, tmp_path / "model")
    (exact,) = hf2gguf(folder, tmp_path / "bf16.gguf", outtype="bf16").paths
    theirs = quantised_by_llama_cpp(exact, tmp_path / "theirs.gguf")

    (ours,) = hf2gguf(folder, tmp_path / "ours.gguf", outtype="q4_k_m").paths

    types = {name: each for name, each in read_types(ours).items() if not is_documented_exception(recipe, name, each)}
    assert types.items() <= read_types(theirs).items()
    assert "Q4_K" in types.values()
    assert verify(ours, folder).ok
    # Rounding flips choices of experts, so two encoders of equal quality differ by chance.
    expected = runtime_logits(exact, tokens())
    error, their_error = (median_nmse(runtime_logits(path, tokens()), expected) for path in (ours, theirs))
    assert error < 2 * their_error
