"""`hf2npz`, and tensor-parallel checkpoints."""

import shutil

import numpy as np
import pytest
import torch

from fixtures.edit import editing_tensors, fuse_experts, load_file, load_tensors, save_file, save_tensors
from tests.support.command import BAD_INPUT, USAGE, convert, refusal, run
from tests.support.real import SMOLLM, real_model

LLAMA_LAYER = {
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}


def export(folder, path, *options):
    done = run(folder, "--outfile", path, *options, command="hf2npz")
    assert done.returncode == 0, done.stderr
    return path


def slice_into_ranks(folder, count):
    tensors = load_tensors(folder)
    (folder / "model.safetensors").unlink()
    for rank in range(count):
        held = {}
        for name, tensor in tensors.items():
            is_replicated = tensor.ndim == 1 or any(part in name for part in ("_a_proj", ".gate."))
            axis = int("o_proj" in name or "down_proj" in name)
            held[name] = tensor if is_replicated else tensor.tensor_split(count, axis)[rank].contiguous()
        save_file(held, folder / f"rank{rank}.safetensors")


def test_smollm_whole_and_in_slices(tmp_path):
    source = load_tensors(real_model(SMOLLM))
    names = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm"}
    names |= {f"layers.{n}.{key}": f"model.layers.{n}.{name}" for n in range(30) for key, name in LLAMA_LAYER.items()}
    path = export(real_model(SMOLLM), tmp_path / "whole.npz")
    with np.load(path) as arrays:
        assert set(arrays) == set(names)
        for key, name in names.items():
            assert arrays[key].tobytes() == source[f"{name}.weight"].half().numpy().tobytes(), key
    slice_into_ranks(copy := shutil.copytree(real_model(SMOLLM), tmp_path / "model"), 3)
    assert export(copy, tmp_path / "joined.npz", "--tensor-parallel").read_bytes() == path.read_bytes()


def test_latent_attention_and_experts_in_any_layout(model, tmp_path):
    source = load_tensors(model) | {"model.layers.0.novel.weight": torch.ones(2, 3), "model.steps": torch.tensor(2**40)}
    save_tensors(model, source)
    path = export(model, tmp_path / "split.npz", "--dtype", "float32")
    names = {
        "output": "lm_head.weight",
        "layers.1.attention.wkv_b": "model.layers.1.self_attn.kv_b_proj.weight",
        "layers.1.feed_forward.gate": "model.layers.1.mlp.gate.weight",
        "layers.1.feed_forward.gate.score_bias": "model.layers.1.mlp.gate.e_score_correction_bias",
        "layers.2.feed_forward.experts.10.w3": "model.layers.2.mlp.experts.10.up_proj.weight",
        "layers.2.feed_forward.shared_experts.w2": "model.layers.2.mlp.shared_experts.down_proj.weight",
        "layers.0.novel": "model.layers.0.novel.weight",
    }
    with np.load(path) as arrays:
        assert (len(arrays), arrays["steps"]) == (len(source), 2**40)
        for key, name in names.items():
            np.testing.assert_array_equal(arrays[key], source[name].float().numpy(), strict=True)
    save_tensors(model, fuse_experts(source))
    assert export(model, tmp_path / "fused.npz", "--dtype", "float32").read_bytes() == path.read_bytes()


def test_refusals_leave_an_earlier_export_alone(model, tmp_path):
    earlier = export(model, tmp_path / "out.npz").read_bytes()
    with editing_tensors(model) as tensors:
        tensors["lm_head.weight"][0, 0] = 1e6
    done = run(model, "--outfile", tmp_path / "out.npz", command="hf2npz")
    assert (done.returncode, (tmp_path / "out.npz").read_bytes()) == (BAD_INPUT, earlier)
    assert "lm_head.weight" in done.stderr
    assert "--dtype float32" in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out.npz"]
    assert run(model, "--outfile", model / "config.json", command="hf2npz").returncode == USAGE


def test_hf2gguf_joins_ranks_in_natural_order(model):
    expected = convert(model).read_bytes()
    slice_into_ranks(model, 11)
    assert "--tensor-parallel" in refusal(model)
    assert convert(model, "--tensor-parallel").read_bytes() == expected


@pytest.mark.parametrize("fault", ["differs", "missing rank"])
def test_ranks_are_checked(fault, model):
    slice_into_ranks(model, 4)
    tensors = load_file(model / "rank2.safetensors")
    (model / "rank2.safetensors").unlink()
    if fault == "differs":
        save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] + 1}, model / "rank2.safetensors")
    assert ("model.norm.weight differs" if fault == "differs" else "misshapen") in refusal(model, "--tensor-parallel")
