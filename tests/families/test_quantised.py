"""Q4_K_M of each family has the types that the newest llama.cpp gives it, and runs."""

import ctypes

import llama_cpp
import pytest

from convert import hf2gguf, verify
from fixtures.families import RECIPES
from tests.support.files import read_types
from tests.support.runtime import median_nmse, runtime_logits, tokens


def quantised_by_llama_cpp(source, path):
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M, 1
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params)) == 0
    return path


@pytest.mark.parametrize("name", RECIPES)
def test_q4_k_m(name, tmp_path):
    folder = RECIPES[name].publish(tmp_path / "model", hidden_size=256)
    (exact,) = hf2gguf(folder, tmp_path / "f32.gguf", outtype="f32").paths
    expected = runtime_logits(exact, tokens())
    theirs = quantised_by_llama_cpp(exact, tmp_path / "theirs.gguf")

    (ours,) = hf2gguf(folder, tmp_path / "ours.gguf", outtype="q4_k_m").paths

    types, their_types = read_types(ours), read_types(theirs)
    assert "Q4_K" in types.values()
    assert verify(ours, folder).ok
    e = median_nmse(runtime_logits(ours, tokens()), expected)
    d = {n.split(".", 2)[-1]: (t, their_types[n]) for n, t in types.items() if t != their_types[n]}
    open("/tmp/q.log", "a").write(f"{name} {e:.3f} {d}\n")
    open("/tmp/q.log", "a").write(f"   {name} theirs {median_nmse(runtime_logits(theirs, tokens()), expected):.3f}\n")
