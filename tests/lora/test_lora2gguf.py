"""`lora2gguf`: what it exports, on which bases, and the flags that it shares with llama.cpp's converter."""

import json
import shutil

import pytest
import torch

from convert import InputError, hf2gguf, lora2gguf
from fixtures.adapters import logits_of, rewrite, write_adapter
from fixtures.edit import editing_json, editing_tensors
from fixtures.families import RECIPES
from tests.support.command import USAGE, run
from tests.support.hub import REPO, serving
from tests.support.runtime import F16_GELU_GATE, f32_gate, median_nmse, nmse, runtime_logits, tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TILED = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
STREAMS = ["input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"]
TARGETS = {
    "qwen3.5-moe": {"target_modules": [*TILED, "shared_expert_gate"]},
    "qwen3.5": {"target_modules": "all-linear"},
    "qwen3-next": {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj"]},
    "qwen4-moe": {"target_modules": [*TILED, *STREAMS, "index_qk_proj", "key_proj", "value_proj"]},
    "deepseek-v4": {"target_modules": ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj", "gate_proj", "weights_proj"]},
    "gemma-4-moe": {"target_modules": ["q_proj"], "target_parameters": EXPERTS[:1]},
    "kimi-linear": {"target_modules": r".*\.1\.self_attn\.o_proj"},
    "ling-3": {"target_modules": ["gate_proj", "down_proj"], "target_parameters": [*EXPERTS, "gate.weight"]},
    "gpt-oss": {"target_modules": ["v_proj"], "target_parameters": EXPERTS},
}


def config_alone(base, folder):
    folder.mkdir()
    shutil.copy(base / "config.json", folder)
    return folder


@pytest.mark.parametrize("family", TARGETS)
def test_llama_cpp_gives_pefts_logits(family, published, tmp_path):
    base, ids = published(family), tokens(RECIPES[family].length)
    expected = logits_of(write_adapter(base, tmp_path / "adapter", **TARGETS[family]), ids)

    (exported,) = lora2gguf(tmp_path / "adapter", config_alone(base, tmp_path / "config")).paths

    (plain,) = hf2gguf(base, tmp_path, outtype="f32").paths
    # Gemma's GELU is computed in F16, which flips a few choices of experts.
    error = median_nmse if RECIPES[family].has_f16_gelu else nmse
    assert error(runtime_logits(plain, ids), expected) > 1e-3
    assert error(runtime_logits(plain, ids, adapter=exported), expected) < f32_gate(RECIPES[family])


@pytest.mark.parametrize(
    ("family", "module"), [("kimi-linear", "b_proj"), ("kimi-linear", "o_proj"), ("deepseek-v4", "lm_head")]
)
def test_what_llama_cpp_ignores_is_refused_by_name(family, module, published, tmp_path):
    write_adapter(published(family), tmp_path / "adapter", target_modules=[module])
    with pytest.raises(InputError, match=rf"{module.removeprefix('lm_')} .* not apply it"):
        lora2gguf(tmp_path / "adapter")


def test_gemmas_scales_of_experts_are_read_from_the_base(published, tmp_path):
    base, adapter = published("gemma-4-moe"), tmp_path / "adapter"
    expected = logits_of(write_adapter(base, adapter, target_modules=[], target_parameters=EXPERTS), tokens())
    (exported,), (plain,) = lora2gguf(adapter).paths, hf2gguf(base, tmp_path, outtype="f32").paths
    assert median_nmse(runtime_logits(plain, tokens(), adapter=exported), expected) < F16_GELU_GATE
    with pytest.raises(InputError, match=r"per_expert_scale.* with its weights"):
        lora2gguf(adapter, config_alone(base, tmp_path / "config"))


def test_halves_of_one_matrix_cannot_have_factors_of_their_own(published, tmp_path):
    base, adapter = published("gemma-4-moe"), tmp_path / "adapter"
    write_adapter(base, adapter, target_modules=["q_proj"])
    config = json.loads((base / "config.json").read_text())
    config = config.get("text_config", config)
    shapes = {"A": (4, config["hidden_size"]), "B": (config["moe_intermediate_size"], 4)}
    key = "base_model.model.model.layers.0.experts.1.{}_proj.lora_{}.weight"
    rewrite(
        adapter,
        lambda _: {key.format(half, side): torch.ones(shapes[side]) for half in ("gate", "up") for side in "AB"},
    )
    with pytest.raises(InputError, match=r"joins .*gate_proj.* and .*up_proj"):
        lora2gguf(adapter, base)


@pytest.fixture
def base(published, tmp_path):
    return shutil.copytree(published("llama"), tmp_path / "model")


@pytest.fixture
def adapter(base, tmp_path):
    write_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    return tmp_path / "adapter"


def quantise_in_an_unknown_way(base):
    with editing_json(base / "config.json") as config:
        config["quantization_config"] = {"quant_method": "hqq", "bits": 3}
    with editing_tensors(base) as tensors:
        for name in [name for name in tensors if "_proj" in name]:
            tensors[name.replace("weight", "W_q")] = torch.zeros(tensors.pop(name).numel() // 2, 1, dtype=torch.uint8)


ODD_BASES = {
    "quantised": quantise_in_an_unknown_way,
    "no weights": lambda base: (base / "model.safetensors").unlink(),
    "not downloaded": lambda base: (base / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1"
    ),
}


@pytest.mark.parametrize("kind", ODD_BASES)
def test_only_the_config_of_the_base_counts(kind, base, adapter):
    expected = lora2gguf(adapter).paths[0].read_bytes()
    ODD_BASES[kind](base)
    result = lora2gguf(adapter)
    assert (result.paths[0].read_bytes(), result.warnings) == (expected, ())


def test_the_config_may_lie_beside_the_adapter(base, adapter):
    expected = lora2gguf(adapter).paths[0].read_bytes()
    shutil.copy(base / "config.json", adapter)
    assert lora2gguf(adapter, adapter).paths[0].read_bytes() == expected


def test_a_base_on_the_hub_is_not_asked_for_weights(base, adapter, monkeypatch):
    expected = lora2gguf(adapter).paths[0].read_bytes()
    with serving(base) as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        done = run(
            adapter,
            "--base",
            "ignored",
            "--base-model-id",
            REPO,
            "--outfile",
            adapter / "hub.gguf",
            command="lora2gguf",
        )
    assert done.returncode == 0, done.stderr
    assert (adapter / "hub.gguf").read_bytes() == expected
    assert not [path for _, path, _ in hub.requests if path.endswith(".safetensors")]


@pytest.mark.parametrize(("kind", "warnings"), [("quantised", 0), ("no weights", 1)])
def test_a_copy_of_the_embedding_is_compared_where_it_can_be(kind, warnings, base, tmp_path):
    write_adapter(base, tmp_path / "copied", target_modules=["embed_tokens"])
    write_adapter(base, tmp_path / "trained", target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    ODD_BASES[kind](base)
    found = lora2gguf(tmp_path / "copied").warnings
    assert any("no unquantised weights to compare" in each for each in found) == bool(warnings)
    with pytest.raises(InputError, match="modules_to_save"):
        lora2gguf(tmp_path / "trained")


def test_an_adapter_of_another_size_of_model_is_refused(base, adapter):
    with editing_json(base / "config.json") as config:
        config["intermediate_size"] += 32
    with pytest.raises(InputError, match=r"down_proj.*trained on this base"):
        lora2gguf(adapter)


@pytest.mark.parametrize(("rank", "types"), [(4, {"Q8_0", "F16"}), (32, {"Q8_0"})])
def test_a_q8_0_adapter_runs_close_to_peft(rank, types, base, tmp_path):
    model = write_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "embed_tokens", "up_proj"], r=rank)
    result = lora2gguf(tmp_path / "adapter", outtype="q8_0")
    (plain,), expected = hf2gguf(base, tmp_path, outtype="f32").paths, logits_of(model, tokens())
    assert {tensor.type for tensor in result.tensors} == types
    error = median_nmse(runtime_logits(plain, tokens(), adapter=result.paths[0]), expected)
    assert error < median_nmse(runtime_logits(plain, tokens()), expected) / 1000


@pytest.mark.parametrize(("dtype", "outtype"), [(torch.float32, "f16"), (torch.bfloat16, "bf16")])
def test_auto_follows_the_adapter(dtype, outtype, adapter, tmp_path):
    rewrite(adapter, lambda tensors: {key: each.to(dtype) for key, each in tensors.items()})
    result = lora2gguf(adapter, outfile=tmp_path / "{ftype}.gguf", outtype="auto")
    assert (result.paths[0].name, {each.type for each in result.tensors}) == (f"{outtype}.gguf", {outtype.upper()})


def test_the_other_flags_of_llama_cpps_converter(base, adapter, tmp_path):
    (base / "modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with editing_json(base / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "modeling.Config"}
    before = set(tmp_path.rglob("*"))

    planned = run(adapter, "--dry-run", "--no-lazy", "--trust-remote-code", command="lora2gguf")
    refused = run(adapter, "--bigendian", command="lora2gguf")

    assert set(tmp_path.rglob("*")) == before
    assert "blk.0.attn_q.weight.lora_a" in planned.stdout
    assert f"would write {adapter / 'adapter-F32-LoRA.gguf'}" in planned.stdout
    assert (refused.returncode, "--bigendian is not supported" in refused.stderr) == (USAGE, True)
    assert "blk.0.attn_q.weight.lora_a F32" in run(adapter, "--verbose", command="lora2gguf").stderr
