"""What the families with windows and chunks do beyond their recipes."""

import json

import pytest
import torch

from convert import hf2gguf, lora2gguf
from fixtures.adapters import logits_of, write_adapter
from fixtures.edit import editing_tensors
from fixtures.families import RECIPES
from fixtures.families.llama import LLAMA4
from fixtures.models import Recipe
from tests.support.files import read_raw_tensors
from tests.support.runtime import F32_GATE, nmse, reference_logits, runtime_logits, tokens

LLAMA4_TEXT = Recipe("llama-4-text", "Llama4ForCausalLM", LLAMA4)


def test_mimos_published_window_is_transformers_and_draws_a_warning(tmp_path):
    folder = RECIPES["mimo-v2-flash"].publish(tmp_path / "model", sliding_window_size=10)

    result = hf2gguf(folder, outtype="f32")

    (warning,) = result.warnings
    assert "sliding_window_size is 10: transformers and the file attend to 11 tokens" in warning
    assert nmse(runtime_logits(result.paths[0], tokens()), reference_logits(folder, tokens())) < F32_GATE


def test_step_3_5_is_the_text_model_of_3_7_with_a_layer_for_prediction(published, tmp_path):
    recipe = RECIPES["step-3.7"]
    folder = recipe.publish(tmp_path / "model")
    identity = {"architectures": ["Step3p5ForCausalLM"], "model_type": "step3p5"}
    (folder / "config.json").write_text(json.dumps(recipe.config_json()["text_config"] | identity))
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if name.startswith(("vision_model.", "vit_"))]:
            del tensors[name]
        tensors["model.layers.3.eh_proj.weight"] = torch.ones(128, 256)
        tensors["model.layers.3.transformer.shared_head.output.weight"] = torch.ones(300, 128)

    result, wrapped = hf2gguf(folder, strict=True), hf2gguf(published("step-3.7"), tmp_path / "wrapped.gguf")

    assert read_raw_tensors(result.paths[0]) == read_raw_tensors(wrapped.paths[0])
    assert any("multi-token prediction" in note for note in result.notes)


def test_llama_4_past_its_first_chunk(tmp_path):
    """The runtime fixes chunks and the temperature's steps at 8192 tokens."""
    sizes = {"hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    folder = LLAMA4_TEXT.publish(tmp_path / "model", **sizes, max_position_embeddings=16384)
    ids = tokens(8192 + 64)
    expected = logits_of(LLAMA4_TEXT.model_class.from_pretrained(folder), ids)

    (path,) = hf2gguf(folder, outtype="f32", strict=True).paths

    logits = runtime_logits(path, ids, step=256, n_ubatch=256)
    assert nmse(logits[-64:], expected[-64:]) < F32_GATE


@pytest.mark.parametrize("width", [32, 64, 128], ids=["oblong", "square-gate-and-up", "square-down"])
def test_an_adapter_on_llama_4s_transposed_experts(width, tmp_path):
    base, adapter = LLAMA4_TEXT.publish(tmp_path / "model", intermediate_size=width), tmp_path / "adapter"
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    expected = logits_of(write_adapter(base, adapter, **targets).merge_and_unload(), tokens())

    (merged,) = hf2gguf(base, tmp_path / "merged.gguf", outtype="f32", lora=[adapter]).paths
    (plain,), (exported,) = hf2gguf(base, outtype="f32").paths, lora2gguf(adapter, base).paths

    assert nmse(runtime_logits(merged, tokens()), expected) < F32_GATE
    assert nmse(runtime_logits(plain, tokens(), adapter=exported), expected) < F32_GATE
