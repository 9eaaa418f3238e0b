"""Publishers' configs are understood, and fit the tensors that they and transformers give."""

import json

import pytest

from arch.matching.binding import Mtp, bind, describe
from arch.registry.choice import load_family
from fixtures.listed import expand
from tests.arch.test_defaults import FAMILIES, NEEDED
from tests.support.full_size import bound_at_full_size
from tests.support.real import REAL_FILES, real_file

pytestmark = pytest.mark.quick

BETAS, TRUNCATE = "beta_fast and beta_slow are 1 and 1", "truncate is false"
# Folder -> the GGUF architecture, then what its warnings say.
CONFIGS = {
    "MiniMaxAI--MiniMax-M2": ["minimax-m2"],
    "Qwen--Qwen1.5-MoE-A2.7B": ["qwen2moe"],
    "Qwen--Qwen3-30B-A3B": ["qwen3moe"],
    "Qwen--Qwen3-30B-A3B-FP8": ["qwen3moe"],
    "Qwen--Qwen3-32B-AWQ": ["qwen3"],
    "Qwen--Qwen3-Next-80B-A3B-Instruct": ["qwen3next"],
    "Qwen--Qwen3.5-35B-A3B": ["qwen35moe"],
    "Qwen--Qwen3.8-Flash-Next": ["qwen4exp"],
    "allenai--OLMoE-1B-7B-0924": ["olmoe"],
    "deepseek-ai--DeepSeek-R1": ["deepseek2"],
    "deepseek-ai--DeepSeek-V2": ["deepseek2", "group_limited_greedy"],
    "deepseek-ai--DeepSeek-V2-Lite": ["deepseek2"],
    "deepseek-ai--DeepSeek-V3": ["deepseek2"],
    "deepseek-ai--DeepSeek-V3.1": ["deepseek2"],
    "deepseek-ai--DeepSeek-V3.2": ["deepseek32"],
    "deepseek-ai--DeepSeek-V4-Flash": ["deepseek4"],
    "deepseek-ai--DeepSeek-V4-Flash-0731": ["deepseek4"],
    "google--gemma-4-12B-it": ["gemma4"],
    "google--gemma-4-26B-A4B": ["gemma4"],
    "google--gemma-4-31B-it": ["gemma4"],
    "google--gemma-4-E2B-it": ["gemma4"],
    "mistralai--Mistral-Small-4-119B-2603": ["mistral4"],
    "mistralai--Mixtral-8x7B-v0.1": ["llama"],
    "moonshotai--Kimi-K2-Instruct": ["deepseek2", BETAS],
    "moonshotai--Kimi-K2-Thinking": ["deepseek2", BETAS],
    "moonshotai--Kimi-K2.5": ["deepseek2"],
    "moonshotai--Kimi-Linear-48B-A3B-Base": ["kimi-linear"],
    "nvidia--DeepSeek-V3.1-NVFP4": ["deepseek2"],
    "nvidia--DeepSeek-V4-Flash-NVFP4": ["deepseek4"],
    "nvidia--Kimi-K2.5-NVFP4": ["deepseek2"],
    "openai--gpt-oss-20b": ["gpt-oss", TRUNCATE],
    "openbmb--MiniCPM3-4B": ["minicpm3"],
    "zai-org--GLM-4.5": ["glm4moe"],
    "zai-org--GLM-4.5-Air": ["glm4moe"],
    "zai-org--GLM-4.7-Flash": ["deepseek2"],
    "zai-org--GLM-5": ["glm-dsa"],
    "zai-org--GLM-5-FP8": ["glm-dsa"],
    "zai-org--GLM-5.3-Flash": ["glm5-next"],
}
# Any other config that lies there is tested too. Only these draw a warning.
OTHER_WARNINGS = {"XiaomiMiMo--MiMo-V2-Flash": ["sliding_window_size is 128"]}
OTHERS = sorted({path.name for path in REAL_FILES.glob("configs/*")} - CONFIGS.keys())


def default_config(architecture):
    unset = {"attn_config": {"rope_theta": 1e4}} if architecture == "DbrxForCausalLM" else {}
    return {"architectures": [architecture], **NEEDED.get(architecture, {}), **unset}


def read_config(name):
    return json.loads(real_file(f"configs/{name}/config.json").read_text())


@pytest.mark.parametrize("name", [*CONFIGS, *OTHERS])
def test_architecture_and_warnings(name):
    family = load_family(read_config(name))
    architecture, *expected = CONFIGS.get(name) or [family.gguf_architecture, *OTHER_WARNINGS.get(name, ())]

    warnings = [remark.text for remark in describe(family).remarks if remark.is_warning]

    assert family.gguf_architecture == architecture
    assert not family.config_remarks
    assert len(warnings) == len(expected), warnings
    assert all(words in warning for words, warning in zip(expected, warnings, strict=True))


def assert_binds_at_full_size(config):
    _, binding = bound_at_full_size(config)

    assert binding.ignored.keys() <= {"decays that llama.cpp computes itself"}
    assert max(len(output.name) for output in binding.outputs) < 64  # llama.cpp's limit


@pytest.mark.parametrize("name", [*CONFIGS, *OTHERS])
def test_the_full_size_model_that_transformers_builds_binds(name):
    assert_binds_at_full_size(read_config(name))


@pytest.mark.parametrize("architecture", FAMILIES)
def test_so_does_that_of_its_default_config(architecture):
    assert_binds_at_full_size(default_config(architecture))


@pytest.mark.parametrize(
    ("listing", "name", "mtp"),
    [
        ("moonshotai--Kimi-Linear-48B-A3B-Instruct", "moonshotai--Kimi-Linear-48B-A3B-Base", Mtp.OMIT),
        ("zai-org--GLM-4.7-Flash", "zai-org--GLM-4.7-Flash", Mtp.KEEP),
        ("deepseek-ai--DeepSeek-V3", "deepseek-ai--DeepSeek-V3", Mtp.KEEP),
    ],
)
def test_every_published_tensor_is_used(listing, name, mtp):
    entries = json.loads(real_file(f"tensors/{listing}.json").read_text())["tensors"]
    weights = [entry for entry in entries if not entry["name"].endswith("_scale_inv")]
    inventory = {key: tuple(entry["shape"]) for entry in weights for key in expand(entry["name"])}

    assert not bind(load_family(read_config(name)), inventory, mtp).ignored
