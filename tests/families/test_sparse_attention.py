"""What the tests of all recipes do not reach in the families of fixtures/families/indexed.py."""

import json
import shutil

import llama_cpp
import pytest
import torch

from convert import InputError, hf2gguf, lora2gguf, verify
from fixtures.adapters import logits_of, write_adapter
from fixtures.edit import load_tensors, save_tensors
from fixtures.families import RECIPES
from fixtures.families.minimax import BLOCKS
from tests.support.files import read_keys, read_raw_tensors
from tests.support.runtime import F32_GATE, nmse, reference_logits, runtime_logits, tokens

MINIMAX = RECIPES["minimax-m3"]
FLASH = {"flash_attn_type": llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED}
# With flash attention, a layer without an indexer would round its keys to F16.
FEW_BLOCKS = {**BLOCKS, "sparse_topk_blocks": 4, "sparse_attention_freq": [1, 1, 1]}


@pytest.mark.parametrize("local", [0, 2])
def test_minimaxs_indexer_runs_with_the_flag_that_the_note_names(local, tmp_path):
    folder = MINIMAX.publish(tmp_path / "model", sparse_attention_config={**FEW_BLOCKS, "sparse_local_block": local})
    result, expected = hf2gguf(folder, outtype="f32"), reference_logits(folder, tokens(), MINIMAX.model_class)
    dense = runtime_logits(result.paths[0], tokens())

    assert any("--flash-attn on" in note and "16 tokens" in note for note in result.notes)
    assert nmse(dense[:16], expected[:16]) < F32_GATE < nmse(dense, expected)
    for step in (None, 1):
        assert nmse(runtime_logits(result.paths[0], tokens(), step, **FLASH), expected) < F32_GATE


def test_an_adapter_on_minimaxs_indexer(tmp_path):
    base, adapter = MINIMAX.publish(tmp_path / "model", sparse_attention_config=FEW_BLOCKS), tmp_path / "adapter"
    modules = r".*indexer\.[qk]_proj"
    expected = logits_of(
        write_adapter(base, adapter, model_class=MINIMAX.model_class, target_modules=modules), tokens()
    )

    (plain,), (exported,) = hf2gguf(base, tmp_path, outtype="f32").paths, lora2gguf(adapter, base).paths

    assert nmse(runtime_logits(plain, tokens(), **FLASH), expected) > F32_GATE
    assert nmse(runtime_logits(plain, tokens(), adapter=exported, **FLASH), expected) < F32_GATE


PARAMS = {
    "dim": 96,
    "n_layers": 4,
    "hidden_dim": 224,
    "n_heads": 3,
    "vocab_size": 300,
    "rope_theta": 20000.0,
    "max_position_embeddings": 256,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "nope": "rope,nope",
    "ragged_attention": None,
    "softmax_tanh_gating": 3.0,
    "ssmax_scaling": True,
    "lerope": True,
    "kv_sharing": {"source_layers_str": "0,1,2,1"},
    "yarn": {"factor": 4, "original_max_position_embeddings": 64, "apply_scale": False},
    "mtp": {"n_layers": 1},
    "moe": {
        "num_experts": 12,
        "num_experts_per_tok": 4,
        "expert_hidden_dim": 32,
        "num_shared_experts": 2,
        "first_k_dense_replace": 1,
    },
    "dsa": {
        "topk": 20,
        "n_heads": 22,
        "head_dim": 64,
        "rope_head_dim": 16,
        "sharing": "full,full,shared",
        "norm_eps": 1e-6,
        "match_nope": True,
        "ssmax_scaling": True,
        "fp8_indexer": True,
    },
}


@pytest.fixture
def own_format(published, tmp_path):
    """transformers saves this family's tensors under Mistral's names."""
    folder = shutil.copytree(published("mistral-large-4"), tmp_path / "model")
    save_tensors(folder, load_tensors(folder) | {"mtp_dspark.backbone.layers.0.attention.wq.weight": torch.ones(4, 4)})
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    (folder / "config.json").unlink()
    (folder / "params.json").write_text(json.dumps(PARAMS))
    return folder


def test_mistral_large_4_in_mistrals_format(own_format, published, tmp_path):
    def own_keys(path):
        return {key: value for key, value in read_keys(path).items() if key.startswith("mistral-large4.")}

    (expected,) = hf2gguf(published("mistral-large-4"), tmp_path / "twin.gguf").paths

    result = hf2gguf(own_format, strict=True)

    assert own_keys(result.paths[0]) == own_keys(expected)
    assert read_raw_tensors(result.paths[0]) == read_raw_tensors(expected)
    assert any("multi-token prediction" in note for note in result.notes)
    assert verify(result.paths[0], own_format).ok


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"lerope": False}, "lerope"),
        ({"nope": "rope,half"}, "nope"),
        ({"kv_sharing": {"every": 2}}, "kv_sharing.every"),
        ({"yarn": {**PARAMS["yarn"], "apply_scale": True}}, "apply_scale"),
        ({"dsa": {**PARAMS["dsa"], "match_nope": False}}, "dsa.match_nope"),
        ({"dsa": {**PARAMS["dsa"], "rope_head_dim": 8}}, "dsa.rope_head_dim"),
        ({"dsa": {**PARAMS["dsa"], "window": 8}}, "dsa.window"),
    ],
)
def test_sparse_params_that_the_file_cannot_follow(changes, key, own_format):
    (own_format / "params.json").write_text(json.dumps(PARAMS | changes))
    with pytest.raises(InputError, match=key):
        hf2gguf(own_format, dry_run=True, strict=True)
