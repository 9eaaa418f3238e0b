"""A checkpoint that mlx-lm has saved gives the tensors of the one that it loaded."""

import shutil

import numpy as np
import pytest

from convert import hf2gguf, model_info
from fixtures.edit import editing_tensors, fuse_experts, load_tensors, save_file, save_tensors
from fixtures.families import RECIPES
from fixtures.families.shapes import MSCALE_YARN
from fixtures.mlx import resave
from tests.support.files import read_tensors

# By recipe: what mlx-lm needs to build a model that its publisher's config would describe in other words.
FAMILIES = {
    **{name: {} for name in ("glm-4.7-flash", "deepseek-v3", "deepseek-v2-lite", "moonlight-square", "deepseek-v3.2")},
    **{name: {} for name in ("glm-4.5", "glm-5", "mistral-4", "mistral-4-wrapped", "ministral-3", "mixtral", "llama")},
    **{name: {} for name in ("granite-moe", "olmoe", "minimax-m2", "dots1", "gemma-4-moe", "gemma-4-sharing")},
    **{name: {} for name in ("qwen2", "qwen3", "qwen2-moe", "qwen3-moe", "qwen3-next", "qwen3.5-wrapped")},
    "deepseek-v2": {"rope_scaling": MSCALE_YARN},
    "hunyuan-moe": {"model_type": "hunyuan", "use_mixed_mlp_moe": True, "num_shared_expert": 1, "use_qk_norm": True}
    | {"use_cla": False, "cla_share_factor": 1, "rope_scaling": {"alpha": 1.0, "factor": 1.0, "type": "dynamic"}},
    "youtu": {"model_type": "youtu_llm"},
    "kimi-linear": {"first_k_dense_replace": 1},
    "qwen3.5-moe-wrapped": {},
}


def as_published(name, published, folder):
    """mlx-lm reads publishers' layouts, and not all that transformers saves."""
    if name == "hunyuan-moe":  # which mlx-lm has only with a tied head
        return RECIPES[name].publish(folder, tie_word_embeddings=True, head_dim=16)
    tensors = load_tensors(shutil.copytree(published(name), folder))
    if name == "kimi-linear":
        tensors = {key.replace("layers.0.block_sparse_moe", "layers.0.mlp"): each for key, each in tensors.items()}
    save_tensors(folder, fuse_experts(tensors) if name.startswith("qwen3.5") else tensors)
    return folder


def converted(folder):
    result = hf2gguf(folder, folder.with_suffix(".gguf"), outtype="f32")
    return read_tensors(*result.paths), result.warnings


def differing(tensors, expected):
    assert tensors.keys() == expected.keys()
    # Taking 1 off a norm and adding it again may cost the last bit.
    return [name for name in expected if not np.allclose(tensors[name], expected[name], rtol=0, atol=3e-7)]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_resaved_checkpoint_gives_the_same_tensors(name, published, tmp_path):
    source = as_published(name, published, tmp_path / "source")
    folder = resave(source, tmp_path / "mlx", **FAMILIES[name])
    tensors, warnings = converted(folder)
    assert (differing(tensors, converted(source)[0]), warnings) == ([], ())
    assert model_info(folder).output_sizes


def test_ernie_has_lost_its_routing_bias(published, tmp_path):
    source = as_published("ernie-4.5-moe", published, tmp_path / "source")
    tensors, (warning,) = converted(resave(source, tmp_path / "mlx"))
    (bias,) = differing(tensors, converted(source)[0])
    assert (bias, tensors[bias].any()) == ("blk.1.exp_probs_b.bias", False)
    assert "mlx-lm dropped e_score_correction_bias" in warning


@pytest.mark.parametrize("name", ["qwen3-next", "qwen3.5-wrapped"])
def test_shifted_norms_beside_convolutions_that_were_turned_back(name, tmp_path):
    source = RECIPES[name].publish(tmp_path / "source")
    with editing_tensors(source) as tensors:  # as in trained models, these norms lie around 0
        tensors |= {key: each - 1 for key, each in tensors.items() if key.endswith("input_layernorm.weight")}
    folder = resave(source, tmp_path / "mlx")
    stored = {key: each.mT.contiguous() if "conv1d" in key else each for key, each in load_tensors(folder).items()}
    save_file(stored, folder / "model.safetensors", {"format": "mlx"})

    tensors, (warning,) = converted(folder)

    assert differing(tensors, converted(source)[0]) == []
    assert "adds 1 to the norms" in warning


@pytest.mark.parametrize(("shift", "warns"), [(0, True), (-1, False)])
@pytest.mark.parametrize("name", ["qwen3-next", "qwen3.5-wrapped"])
def test_mlxs_names_in_a_file_from_torch(name, shift, warns, published, tmp_path):
    folder = resave(published(name), tmp_path / "mlx")
    with editing_tensors(folder) as tensors:
        tensors |= {key: each.mT for key, each in tensors.items() if "conv1d" in key}
        tensors |= {key: each - 1 + shift for key, each in tensors.items() if key.endswith("input_layernorm.weight")}
    assert any("the file is garbage" in warning for warning in converted(folder)[1]) == warns
