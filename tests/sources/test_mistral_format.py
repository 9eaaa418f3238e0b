"""params.json and consolidated.safetensors give the model that the checkpoint for transformers gives."""

import json
import shutil

import pytest
import torch

from convert import hf2gguf, model_info, verify
from fixtures.edit import editing_json, editing_tensors, load_tensors, save_file
from fixtures.families import RECIPES
from fixtures.mistral_format import mistral_tensors, write_mistral_format
from tests.support.command import convert, refusal, run
from tests.support.files import read_keys, read_raw_tensors
from tests.support.runtime import F32_GATE, nmse, reference_logits, runtime_logits, tokens

pytestmark = pytest.mark.family("mistral")

DENSE = {
    "dim": 128,
    "n_layers": 2,
    "head_dim": 16,
    "hidden_dim": 160,
    "n_heads": 8,
    "n_kv_heads": 2,
    "rope_theta": 20000.0,
    "norm_eps": 1e-6,
    "vocab_size": 300,
    "max_position_embeddings": 256,
}
YARN = {"original_max_position_embeddings": 16, "factor": 16, "apply_scale": False, "beta": 32, "alpha": 1}
WARMING = {"yarn": YARN, "llama_4_scaling": {"original_max_position_embeddings": 16, "beta": 0.3}}
ROPE = {"rope_type": "yarn", "rope_theta": 20000.0, "factor": 16.0, "original_max_position_embeddings": 16}
WARMING_ROPE = {**ROPE, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
LATENT = {
    **DENSE,
    **WARMING,
    "dim": 192,
    "n_layers": 3,
    "head_dim": 80,
    "hidden_dim": 224,
    "n_heads": 3,
    "n_kv_heads": 3,
    "q_lora_rank": 160,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 16,
    "v_head_dim": 96,
    "moe": {
        "expert_parallel": 1,
        "route_every_n": 1,
        "first_k_dense_replace": 1,
        "num_experts": 12,
        "num_experts_per_tok": 4,
        "routed_scale": 1.5,
        "expert_hidden_dim": 32,
        "num_shared_experts": 2,
    },
}
# A recipe, the changes to its config, and the same model in Mistral's words.
MODELS = {
    "dense": ("mistral", {}, DENSE),
    "tied": ("mistral", {"tie_word_embeddings": True}, {**DENSE, "tied_embeddings": True}),
    "mixtral": (
        "mixtral",
        {},
        {**DENSE, "hidden_dim": 96, "norm_eps": 1e-5, "moe": {"num_experts": 12, "num_experts_per_tok": 3}},
    ),
    "ministral": (
        "ministral-3",
        {"rope_parameters": WARMING_ROPE},
        {**DENSE, **WARMING, "head_dim": 32, "norm_eps": 1e-5},
    ),
    "scaled": (
        "ministral-3",
        {"rope_parameters": {**ROPE, "llama_4_scaling_beta": 0.3}},
        {**DENSE, **WARMING, "yarn": {**YARN, "apply_scale": True}, "head_dim": 32, "norm_eps": 1e-5},
    ),
    "latent": ("mistral-4", {"rope_parameters": WARMING_ROPE, "routed_scaling_factor": 1.5}, LATENT),
}


@pytest.mark.parametrize("model", MODELS)
def test_the_model_is_that_of_the_transformers_checkpoint(model, tmp_path):
    recipe, changes, params = MODELS[model]
    twin = RECIPES[recipe].publish(tmp_path / "twin", **changes)
    vision = {"vision_encoder.ln_pre.weight": torch.ones(4), "patch_merger.merging_layer.weight": torch.ones(4, 4)}
    folder = write_mistral_format(twin, tmp_path / "model", {**params, "vision_encoder": {"patch_size": 14}}, vision)

    path = convert(folder, "--outtype", "f32", "--strict")

    assert (
        nmse(runtime_logits(path, tokens()), reference_logits(twin, tokens(), RECIPES[recipe].model_class)) < F32_GATE
    )
    assert verify(path, folder).ok
    assert model_info(folder).output_sizes.keys() == model_info(twin).output_sizes.keys()


@pytest.fixture
def dense(published, tmp_path):
    return write_mistral_format(published("mistral"), tmp_path / "model", DENSE)


@pytest.fixture
def expected(published, tmp_path):
    return read_raw_tensors(*hf2gguf(published("mistral"), tmp_path / "twin.gguf").paths)


def test_shards_beside_the_config_and_index_for_transformers(dense, published, expected):
    tensors = list(load_tensors(dense).items())
    for file in ("consolidated.safetensors", "params.json"):
        (dense / file).unlink()
    for number in (1, 2):
        save_file(dict(tensors[number - 1 :: 2]), dense / f"consolidated-0000{number}-of-00002.safetensors")
    shutil.copy(published("mistral") / "config.json", dense)
    (dense / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "model-1-of-2.safetensors"}}))
    assert read_raw_tensors(convert(dense)) == expected


def test_the_flag_chooses_where_both_formats_are_there(dense, published, expected):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(published("mistral") / name, dense)
    with editing_json(dense / "config.json") as config:
        config["rope_theta"] = 500.0
    doubled = {name: 2 * tensor for name, tensor in load_tensors(published("mistral")).items()}
    save_file(doubled, dense / "model.safetensors")

    path = convert(dense)
    assert (read_keys(path)["llama.rope.freq_base"], read_raw_tensors(path) == expected) == (500, False)
    path = convert(dense, "--mistral-format", "--disable-mistral-community-chat-template")
    assert (read_keys(path)["llama.rope.freq_base"], read_raw_tensors(path) == expected) == (20000, True)
    assert (verify(path, dense, mistral_format=True).ok, verify(path, dense).ok) == (True, False)


def test_the_flag_needs_mistrals_files(model):
    assert "has no params.json" in refusal(model, "--mistral-format")


def test_fp8_gives_the_tensors_of_its_twin(published, tmp_path):
    twin = shutil.copytree(published("mistral"), tmp_path / "twin")
    with editing_tensors(twin) as tensors:
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn).float() / 64
    stored = mistral_tensors(twin, 16)
    for module in [name.removesuffix(".weight") for name in stored if name.split(".")[-2].startswith("w")]:
        stored[f"{module}.weight"] = (stored[f"{module}.weight"] * 64).to(torch.float8_e4m3fn)
        stored[f"{module}.qscale_weight"] = torch.tensor(1 / 64, dtype=torch.bfloat16)
        stored[f"{module}.qscale_act"] = torch.tensor(3.0)
    params = {**DENSE, "quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}
    folder = write_mistral_format(twin, tmp_path / "model", params, stored)
    assert read_raw_tensors(convert(folder, "--outtype", "f32")) == read_raw_tensors(convert(twin, "--outtype", "f32"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"n_kv_heads": 3}, "params.json: num_key_value_heads"),
        ({"n_layers": 3}, "do not match params.json"),
        ({"dim": None}, "params.json: dim is missing"),
        ({"model_type": "mamba"}, "params.json: a model with model_type 'mamba'"),
        ({"dsa": {"index_topk": 8}}, "sparse attention"),
        ({"quantization": {"qformat_weight": "int3"}}, "weights in int3"),
        ({"moe": {"num_experts": 4, "num_experts_per_tok": 2, "num_shared_experts": 1}}, "no latent attention"),
    ],
)
def test_params_that_cannot_be_converted(changes, words, dense):
    (dense / "params.json").write_text(json.dumps(DENSE | changes))
    assert words in refusal(dense)


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"qk_norm": True}, "qk_norm is not known"), ({"sliding_window": [None, 32]}, "exact only up to 32 tokens")],
)
def test_params_that_the_file_does_not_follow(changes, words, dense):
    (dense / "params.json").write_text(json.dumps(DENSE | changes))
    (warning,) = json.loads(run(dense, "--dry-run", "--json").stdout)["warnings"]
    assert words in warning


def test_other_files_of_weights_do_not_hide_it(dense, expected):
    torch.save({"step": torch.ones(1)}, dense / "training_state.pt")
    assert read_raw_tensors(convert(dense)) == expected


def test_an_unmerged_adapter_is_refused(dense):
    save_file({"layers.0.attention.wq.lora_A.weight": torch.ones(2, 2)}, dense / "lora.safetensors")
    assert "lora.safetensors, which cannot be applied" in refusal(dense)
