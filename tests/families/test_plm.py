"""PLM, whose graph in llama.cpp has no head of its own and aborts with flash attention."""

import shutil

import pytest

from convert import gguf2gguf, hf2gguf, model_info, verify
from fixtures.edit import editing_tensors

pytestmark = pytest.mark.family("plm")


def test_every_command_that_runs_it_turns_flash_attention_off(published, tmp_path):
    result = hf2gguf(published("plm"), tmp_path / "m.gguf", outtype="f32")
    (path,) = result.paths
    again = gguf2gguf(path, tmp_path / "again.gguf", outtype="q8_0")

    for each in (result, again, model_info(path, ram="8G").fit):
        assert "--flash-attn off" in each.run_command
        assert "--flash-attn on" not in each.run_command


def test_verify_keeps_the_gate_of_f32(published, tmp_path):
    (path,) = hf2gguf(published("plm"), tmp_path, outtype="f32").paths
    check = verify(path, published("plm"), logits=True).checks[-1]
    assert check.status == "pass"
    assert "the gate is 1e-08" in str(check)


def test_a_stored_copy_of_the_tied_head_is_left_out(published, tmp_path):
    folder = shutil.copytree(published("plm"), tmp_path / "model")
    with editing_tensors(folder) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    result = hf2gguf(folder, tmp_path / "copy.gguf")

    assert any("tie_word_embeddings" in note for note in result.notes)
    assert result.paths[0].read_bytes() == hf2gguf(published("plm"), tmp_path / "usual.gguf").paths[0].read_bytes()
