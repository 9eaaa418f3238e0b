"""`info` on folders, Hub ids and GGUF files."""

import json

import pytest
import torch

from fixtures.edit import load_tensors, save_tensors
from fixtures.listed import write_listed_checkpoint
from tests.support.command import BAD_INPUT, convert, run
from tests.support.hub import REPO, serving
from tests.support.real import GRANITE, SMOLLM, real_file, real_model


def info(source):
    done = run(source, "--json", command="info")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_folders_parameters_and_output_sizes(model):
    tensors = load_tensors(model)
    torch.save(tensors, model / "pytorch_model.bin")
    total = sum(tensor.numel() for tensor in tensors.values())
    expected = {
        "architecture": "Glm4MoeLiteForCausalLM",
        "supported": True,
        "is_moe": True,
        "is_mla": True,
        "experts": 12,
        "parameters": total,
        "active_parameters": total - 2 * 8 * 3 * 32 * 192,
        "model_size": (model / "model.safetensors").stat().st_size / 2**20,
        "max_context_length": 256,
        "kv_cache_per_token": 3 * (128 + 16) * 2,
    }
    found = info(model)
    assert {key: found[key] for key in expected} == expected
    for outtype in ("bf16", "q4_k_m"):
        assert found["output_sizes"][outtype] == pytest.approx(
            convert(model, "--outtype", outtype).stat().st_size, abs=500
        )
    assert f"{total:,} in total" in run(model, command="info").stdout


def test_a_split_gguf_file_agrees_with_its_source(model):
    convert(model, "--split-max-tensors", 30)
    found, source = info(model.parent / "out-00002-of-00002.gguf"), info(model)
    for key in ("parameters", "active_parameters", "is_moe", "is_mla", "max_context_length", "kv_cache_per_token"):
        assert found[key] == source[key]
    assert run(model / "config.json", command="info").returncode == BAD_INPUT


def test_an_unsupported_architecture_and_scheme(model):
    config = {
        "architectures": ["Novel"],
        "auto_map": {"AutoConfig": "boom.Config"},
        "quantization_config": {"quant_method": "hqq"},
    }
    config["text_config"] = {"sliding_window": 9, "seq_length": 77, "num_experts": 12, "num_experts_per_tok": 4}
    (model / "config.json").write_text(json.dumps(config))
    (model / "boom.py").write_text("raise SystemExit")
    found = info(model)
    assert (found["supported"], found["is_moe"], found["is_mla"], found["max_context_length"]) == (
        False,
        True,
        False,
        77,
    )
    assert found["parameters"] == sum(tensor.numel() for tensor in load_tensors(model).values())
    (model / "model.safetensors").unlink()
    assert (info(model)["parameters"], info(model)["model_size"]) == (None, 0)


def test_a_hub_that_reports_no_sizes(model, monkeypatch):
    save_tensors(model, load_tensors(model), shards=3)
    with serving(model) as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "secret")
        assert info(REPO) == info(model)
    assert max(int(headers["Range"].split("-")[1]) for is_storage, _, headers in hub.requests if is_storage) < 10_000


@pytest.mark.parametrize(("repo_id", "total", "active"), [(GRANITE, 1_334_628_352, 428), (SMOLLM, 134_515_008, 134)])
def test_the_parameter_counts_of_real_models(repo_id, total, active):
    found = info(real_model(repo_id))
    assert (found["parameters"], found["active_parameters"] // 10**6) == (total, active)


@pytest.mark.parametrize(
    ("name", "config", "total", "active"),
    [
        ("deepseek-ai--DeepSeek-V3", None, 671, 37),
        ("zai-org--GLM-4.7-Flash", None, 29, 3),
        ("Qwen--Qwen3-32B-AWQ", None, 32, 32),
        ("moonshotai--Kimi-Linear-48B-A3B-Instruct", "moonshotai--Kimi-Linear-48B-A3B-Base", 49, 3),
    ],
)
def test_published_totals_in_whole_billions(name, config, total, active, tmp_path):
    files = real_file(f"tensors/{name}.json"), real_file(f"configs/{config or name}/config.json")
    write_listed_checkpoint(*files, tmp_path / "model")
    found = info(tmp_path / "model")
    assert (found["parameters"] // 10**9, found["active_parameters"] // 10**9) == (total, active)
    assert found["output_sizes"]["bf16"] == pytest.approx(2 * found["parameters"], rel=0.01)
