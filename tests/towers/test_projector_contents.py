"""What a comparison of embeddings is blind to, asserted on the file."""

import numpy as np
import pytest

from convert import hf2gguf
from fixtures.edit import editing_json, load_tensors
from fixtures.towers import TOWERS
from tests.support.files import read_keys, read_tensors, read_types

pytestmark = pytest.mark.quick

QWEN = {"attention.layer_norm_epsilon": 1e-6, "image_min_pixels": 512, "image_max_pixels": 8192, "image_size": 20}
GEMMA = {"attention.layer_norm_epsilon": 1e-6, "projector.scale_factor": 2, "image_mean": [0] * 3, "image_std": [1] * 3}
MISTRAL = {"attention.layer_norm_epsilon": 1e-5, "preproc_image_size": 96, "spatial_merge_size": 2}
KEYS = {
    "qwen3.5": ("qwen3vl_merger", QWEN | {"is_deepstack_layers": [False] * 3}),
    "qwen4": ("qwen3vl_merger", QWEN),
    "qwen3-vl": ("qwen3vl_merger", QWEN | {"is_deepstack_layers": [True, False, True]}),
    "glm-4.5v": ("glm4v", {"attention.layer_norm_epsilon": 1e-5, "feed_forward_length": 128}),
    "glm-5.3-flash": (
        "glm5v",
        {"attention.layer_norm_epsilon": 1e-5, "swiglu_clamp": 1.5, "image_min_pixels": 512, "image_max_pixels": 8192},
    ),
    "gemma-4": ("gemma4v", GEMMA | {"attention.head_dim": 8, "attention.head_count_kv": 2}),
    "gemma-4-audio": ("gemma4v", GEMMA),
    "gemma-4-unified": ("gemma4uv", GEMMA | {"block_count": 0}),
    "kimi-k2.5": ("kimik25", {"attention.layer_norm_epsilon": 1e-5, "image_max_pixels": 8192}),
    "mistral-4": ("pixtral", MISTRAL),
    "mistral-3": ("pixtral", MISTRAL),
}


@pytest.mark.parametrize("name", TOWERS)
def test_the_projector_has_the_expected_keys(name, multimodal):
    keys, (kind, expected) = read_keys(multimodal(name).projector), KEYS[name]
    type_key = "clip.vision.projector_type" if "audio_config" in TOWERS[name].wrapper else "clip.projector_type"
    assert (keys["general.architecture"], keys["general.type"], keys[type_key]) == ("clip", "mmproj", kind)
    assert not any(key.startswith("tokenizer.") for key in keys)
    for key, value in expected.items():
        assert keys[f"clip.vision.{key}"] == pytest.approx(value), key


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-vl", "glm-4.5v", "glm-5.3-flash"])
def test_the_frames_keep_their_order(name, multimodal):
    case = multimodal(name)
    (both,) = (tensor for key, tensor in load_tensors(case.folder).items() if key.endswith("patch_embed.proj.weight"))
    tensors = read_tensors(case.projector)
    np.testing.assert_array_equal(tensors["v.patch_embd.weight"], both[:, :, 0])
    np.testing.assert_array_equal(tensors["v.patch_embd.weight.1"], both[:, :, 1])


def test_the_text_file_counts_the_deepstack_layers(multimodal):
    assert read_keys(multimodal("qwen3-vl").text)["qwen3vlmoe.n_deepstack_layers"] == 2


@pytest.mark.parametrize("name", TOWERS)
def test_only_matrices_are_quantised(name, multimodal, tmp_path):
    (path,) = hf2gguf(multimodal(name).folder, tmp_path, mmproj=True, outtype="q8_0").paths
    types = read_types(path)
    for key, tensor in read_tensors(path).items():
        assert (types[key] == "Q8_0") == (tensor.ndim == 2 and "position_embd" not in key and "conv_dw" not in key), key


def test_qwens_older_limits_come_first(own_copy, tmp_path):
    folder = own_copy("qwen3.5")
    with editing_json(folder / "preprocessor_config.json") as settings:
        settings |= {"min_pixels": 128, "max_pixels": 4096}
    keys = read_keys(hf2gguf(folder, tmp_path, mmproj=True).paths[0])
    assert (keys["clip.vision.image_min_pixels"], keys["clip.vision.image_max_pixels"]) == (128, 4096)
