"""A tower gives the same projector under any names, and from any source format."""

import json
import re
import shutil
from math import prod

import numpy as np
import pytest
import torch

from convert import InputError, hf2gguf
from fixtures.edit import editing_json, editing_tensors, load_tensors, save_file, save_tensors
from fixtures.headers import write_checkpoint
from fixtures.listed import expand, write_listed_checkpoint
from fixtures.mistral_format import mistral_tensors
from fixtures.quantised import SCHEMES, quantise_checkpoint
from fixtures.towers import PIXTRAL, TOWERS
from tests.sources.test_mistral_format import DENSE
from tests.support.capped import run_capped
from tests.support.files import read_keys, read_raw_tensors, read_tensors
from tests.support.real import real_file


def projector(folder, **options):
    return hf2gguf(folder, f"{folder}.gguf", mmproj=True, outtype="f32", strict=True, **options).paths[0]


def assert_same(found, expected):
    assert read_raw_tensors(found) == read_raw_tensors(expected)
    keys, wanted = (
        {key: value for key, value in read_keys(path).items() if "clip" in key} for path in (found, expected)
    )
    assert keys == wanted


@pytest.mark.parametrize("prefix", ["", "model.language_model.", "base_model.model.model.", "_orig_mod.module."])
def test_any_prefix_gives_the_same_projector(prefix, own_copy, multimodal):
    folder = own_copy("qwen3.5")
    tensors = load_tensors(folder)
    save_tensors(folder, {re.sub(r".*visual\.", f"{prefix}visual.", name): tensors[name] for name in tensors}, shards=3)
    assert_same(projector(folder), multimodal("qwen3.5").projector)


@pytest.mark.parametrize("name", ["qwen3-vl", "glm-4.5v", "mistral-3"])
def test_mlx_keeps_the_channels_last(name, own_copy, multimodal):
    folder, tensors = own_copy(name), {}
    for key, tensor in load_tensors(folder).items():
        tensors[re.sub(r".*visual\.", "vision_tower.", key)] = tensor.movedim(1, -1) if tensor.ndim > 3 else tensor
    save_tensors(folder, tensors)
    assert_same(projector(folder), multimodal(name).projector)


def test_moonshots_own_keys_give_the_same_projector(own_copy, multimodal):
    folder = own_copy("kimi-k2.5")
    assert "vision_tower.encoder.blocks.1.wqkv.bias" in load_tensors(folder)
    with editing_json(folder / "config.json") as config:
        config["architectures"] = ["KimiK25ForConditionalGeneration"]
        config["vision_config"] = {
            "vt_hidden_size": 64,
            "vt_intermediate_size": 96,
            "vt_num_hidden_layers": 2,
            "vt_num_attention_heads": 4,
            "init_pos_emb_height": 5,
            "init_pos_emb_width": 5,
            "patch_size": 4,
            "merge_kernel_size": [2, 2],
        }
    settings = {"in_patch_limit": 512, "patch_limit_on_one_side": 512, "patch_size": 4, "merge_kernel_size": 2}
    settings |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": settings}))
    assert_same(projector(folder), multimodal("kimi-k2.5").projector)


def test_the_projector_from_mistrals_own_format(multimodal, tmp_path):
    case, folder = multimodal("mistral-3"), tmp_path / "model"
    tensors = load_tensors(case.folder)
    text = {
        re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", key): tensors[key]
        for key in tensors
        if "language_model" in key
    }
    save_tensors(shutil.copytree(case.folder, folder), text)
    own = mistral_tensors(folder, 32)
    renames = {
        r".*vision_tower": "vision_encoder",
        r"([qkvo])_proj": r"w\1",
        **{f"{side}_proj": name for side, name in {"gate": "w1", "down": "w2", "up": "w3"}.items()},
        r".*projector\.norm": "pre_mm_projector_norm",
        r".*projector\.patch_merger": "patch_merger",
        r".*projector\.linear_1": "vision_language_adapter.w_in",
        r".*projector\.linear_2": "vision_language_adapter.w_out",
    }
    for key, tensor in tensors.items():
        if key.endswith(("attention.q_proj.weight", "attention.k_proj.weight")):
            tensor = torch.stack(tensor.unflatten(0, (-1, 16)).chunk(2, dim=1), dim=2).reshape(tensor.shape)
        if "language_model" not in key:
            for pattern, replacement in renames.items():
                key = re.sub(pattern, replacement, key)
            own[key] = tensor
    for name in ("model.safetensors", "config.json", "preprocessor_config.json"):
        (folder / name).unlink()
    save_file(own, folder / "consolidated.safetensors")
    encoder = {key: value for key, value in PIXTRAL.items() if key not in ("model_type", "hidden_act")}
    encoder |= {"max_image_size": 96, "adapter_bias": False, "spatial_merge_size": 2, "rope_theta": 10000.0}
    encoder |= {"mm_projector_id": "patch_merge", "add_pre_mm_projector_layer_norm": True}
    (folder / "params.json").write_text(
        json.dumps({**DENSE, "head_dim": 32, "tied_embeddings": True, "vision_encoder": encoder})
    )

    path = projector(folder)

    assert read_raw_tensors(path) == read_raw_tensors(case.projector)
    keys = read_keys(path)
    assert (keys["clip.use_silu"], keys["clip.vision.preproc_image_size"]) == (True, 96)
    assert keys["clip.vision.image_mean"] == pytest.approx([0.48145466, 0.4578275, 0.40821073])


@pytest.mark.parametrize("scheme", ["fp8-channel", "int4", "nvfp4", "nf4", "gptq", "mlx-4"])
@pytest.mark.parametrize("name", ["qwen3.5", "kimi-k2.5", "gemma-4"])
def test_a_quantised_tower_is_its_twin(name, scheme, multimodal, tmp_path):
    source, quantiser = multimodal(name).folder, SCHEMES[scheme]
    chosen = {
        key
        for key, tensor in load_tensors(source).items()
        if re.search(r"vis.*\.\d+\..*weight", key) and tensor.ndim == 2 and len(tensor) >= 32
    }
    quantise_checkpoint(
        source, tmp_path / "model", tmp_path / "twin", lambda key: key in chosen and quantiser, quantiser.config
    )

    found, expected = (read_tensors(projector(tmp_path / each)) for each in ("model", "twin"))

    assert chosen
    for key, tensor in expected.items():
        np.testing.assert_allclose(found[key], tensor, rtol=1e-6, err_msg=key)
    assert {tensor.type for tensor in hf2gguf(tmp_path / "model", mmproj=True, dry_run=True).tensors} <= {
        "F32",
        "F16",
        "BF16",
    }


def test_a_float_tower_beside_a_quantised_text_model(multimodal, tmp_path):
    case, scheme = multimodal("qwen3.5"), SCHEMES["fp8-channel"]
    quantise_checkpoint(
        case.folder, tmp_path / "model", tmp_path / "twin", lambda key: "o_proj" in key and scheme, scheme.config
    )
    assert hf2gguf(tmp_path / "model", mmproj=True, dry_run=True).notes == ()
    assert_same(projector(tmp_path / "model"), case.projector)


def test_a_pickle_gives_the_same_projector(own_copy, multimodal):
    folder = own_copy("gemma-4")
    torch.save(load_tensors(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_same(projector(folder), multimodal("gemma-4").projector)


def test_a_mismatch_is_named(own_copy):
    folder = own_copy("glm-4.5v")
    with editing_tensors(folder) as tensors:
        del tensors[next(key for key in tensors if key.endswith("post_conv_layernorm.weight"))]
    with pytest.raises(InputError, match=r"missing: vision\.post_conv_layernorm\.weight"):
        projector(folder)


def tower_tensors(listing):
    entries = json.loads(real_file(f"tensors/{listing}.json").read_text())["tensors"]
    own = [entry for entry in entries if "language_model" not in entry["name"]]
    return {name: (entry["dtype"], entry["shape"]) for entry in own for name in expand(entry["name"])}


def test_kimis_real_list_plans(tmp_path):
    name, folder = "moonshotai--Kimi-K2.5", tmp_path / "model"
    write_listed_checkpoint(real_file(f"tensors/{name}.json"), real_file(f"configs/{name}/config.json"), folder)
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"media_proc_cfg": {"image_mean": 0.5, "image_std": 0.5}})
    )

    result = hf2gguf(folder, mmproj=True, dry_run=True, strict=True)

    stored = tower_tensors(name).values()
    assert (len(result.tensors), sum(prod(each.shape) for each in result.tensors)) == (
        len(stored),
        sum(prod(shape) for _, shape in stored),
    )


def test_gemmas_real_list_plans(tmp_path):
    stored = tower_tensors("google--gemma-4-31B-it")
    write_checkpoint(tmp_path, stored)
    config = json.loads(real_file("configs/google--gemma-4-31B-it/config.json").read_text())
    config["vision_config"] = json.loads(real_file("configs/google--gemma-4-26B-A4B/config.json").read_text())[
        "vision_config"
    ]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text("{}")
    assert len(hf2gguf(tmp_path, mmproj=True, dry_run=True, strict=True).tensors) == len(stored)


REAL_CONFIGS = {
    "Qwen--Qwen3.5-35B-A3B": "qwen3.5",
    "Qwen--Qwen3.8-Flash-Next": "qwen4",
    "zai-org--GLM-5.3-Flash": "glm-5.3-flash",
}


def write_full_size_tower(recipe, config, folder):
    """As sparse files, with the tensors that transformers builds for it."""
    model_class = recipe.text.model_class
    with torch.device("meta"):
        tower = model_class._from_config(model_class.config_class.from_dict(config)).model.visual
    write_checkpoint(
        folder, {f"model.visual.{key}": ("BF16", list(value.shape)) for key, value in tower.state_dict().items()}
    )
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": 0.5, "image_std": 0.5}))


@pytest.mark.parametrize("name", REAL_CONFIGS)
def test_a_published_config_plans(name, tmp_path):
    config = json.loads(real_file(f"configs/{name}/config.json").read_text())
    write_full_size_tower(TOWERS[REAL_CONFIGS[name]], config, tmp_path)
    assert hf2gguf(tmp_path, mmproj=True, dry_run=True, strict=True).size > 800e6


def test_a_full_size_tower_within_the_memory_limit(tmp_path):
    """GLM-4.5V's, which is the largest, and has the most kernels."""
    recipe = TOWERS["glm-4.5v"]
    config = {**recipe.text.config_json(hidden_size=4096), "vision_config": {}}
    write_full_size_tower(recipe, config, tmp_path)
    done = run_capped("hf2gguf", tmp_path, "--mmproj", "--outtype", "q8_0", "--outfile", tmp_path / "out.gguf")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out.gguf").stat().st_size > 900e6


def test_heads_that_do_not_divide_the_width_are_named(own_copy):
    folder = own_copy("mistral-4")
    with editing_json(folder / "config.json") as config:
        config["vision_config"]["num_attention_heads"] = 5  # of 12 values each, in a width of 64
    with pytest.raises(InputError, match=r"num_heads = 5 .* must divide"):
        projector(folder)
