"""The multi-token-prediction modules of DeepSeek V4 and Qwen4, which take several residual streams."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import Qwen4MoeConfig, Qwen4MoeForConditionalGeneration
from transformers.modeling_layers import MtpModel

from convert import InputError, hf2gguf, verify
from fixtures.edit import editing_json, editing_tensors, load_tensors
from fixtures.families import RECIPES
from fixtures.families.deepseek import V4
from tests.support.files import read_keys, read_tensors
from tests.support.runtime import F32_GATE, draft_logits, nmse, runtime_logits, tokens

QWEN = "qwen4-exp-wrapped"
TEXT = tokens(60)  # past DeepSeek's window and Qwen's indexer_budget
QWEN_MTP = {"layer_types": ["full_attention"], "rope_theta": 20000, "mtp_use_hidden_state_from_layer": None}
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def noise(seed, *shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values / shape[-1] ** 0.5 if len(shape) > 1 else values / 4


def convert(folder, tmp_path, mtp, **options):
    return hf2gguf(folder, tmp_path / f"{mtp}.gguf", **{"outtype": "f32", "mtp": mtp, "strict": True, **options})


@pytest.fixture(scope="module")
def module_as_model(tmp_path_factory):
    """transformers has no module for DeepSeek V4, so the first layer and the head of a second model stand in."""
    folder = tmp_path_factory.mktemp("module") / "model"
    RECIPES["deepseek-v4"].publish(folder, num_hidden_layers=1, compress_ratios=[0], num_hash_layers=0)
    with editing_tensors(folder) as tensors:
        tensors |= {name: -value for name, value in tensors.items() if name not in ("embed.weight", "head.weight")}
    return folder


@pytest.fixture
def deepseek(published, module_as_model, tmp_path):
    folder = shutil.copytree(published("deepseek-v4"), tmp_path / "model")
    own = {name.removeprefix("layers.0."): value for name, value in load_tensors(module_as_model).items()}
    del own["embed.weight"], own["head.weight"]
    own |= {"e_proj.weight": noise(1, 96, 96), "h_proj.weight": noise(2, 96, 96)}
    own |= {"enorm.weight": 1 + noise(3, 96), "hnorm.weight": 1 + noise(4, 96)}
    with editing_tensors(folder) as tensors:
        tensors |= {f"mtp.0.{name}": value for name, value in own.items()}
    return folder


def fuse_experts(tensors, prefix):
    """As they are published."""
    gate, up, down = (
        torch.stack([tensors.pop(f"{prefix}.{index}.{side}_proj.weight") for index in range(12)])
        for side in ("gate", "up", "down")
    )
    tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], dim=1), f"{prefix}.down_proj": down}


@pytest.fixture
def qwen(published, tmp_path):
    folder = shutil.copytree(published(QWEN), tmp_path / "model")
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if ".layers.1." in name or "hyper_connection_mixer" in name]:
            tensors[name.replace("model.language_model", "mtp").replace("layers.1", "layers.0")] = -tensors[name]
        fuse_experts(tensors, "mtp.layers.0.mlp.experts")
        tensors |= {"mtp.fc_embedding.weight": noise(1, 128, 128), "mtp.fc_hidden.weight": noise(2, 128, 128)}
        tensors |= {"mtp.pre_fc_norm_embedding.weight": noise(3, 128), "mtp.pre_fc_norm_hidden.weight": noise(4, 384)}
    with editing_json(folder / "config.json") as config:
        config["text_config"] |= {"mtp_num_hidden_layers": 1, "mtp": QWEN_MTP}
    return folder


def streams(count, width):
    """Of unlike sizes, so that a norm over all of them differs from a norm over each."""
    return noise(0, len(TEXT), count, width) * torch.arange(1, count + 1)[:, None]


@torch.no_grad()
def deepseek_draft_logits(folder, module_as_model, states):
    own = load_tensors(folder)
    model = RECIPES["deepseek-v4"].model_class.from_pretrained(module_as_model, **EAGER)

    def project(values, side):
        return torch.rms_norm(values, (96,), own[f"mtp.0.{side}norm.weight"], 1e-6) @ own[f"mtp.0.{side}_proj.weight"].T

    joined = project(own["embed.weight"][TEXT], "e")[:, None] + project(states, "h")
    model.model.layers[0].register_forward_pre_hook(lambda *_: (joined[None],))
    return model(torch.tensor([TEXT]), use_cache=False).logits[0, -1].numpy()


def test_the_draft_of_deepseek_v4_computes_what_the_module_does(deepseek, module_as_model, tmp_path):
    states = streams(4, 96)

    (draft,) = convert(deepseek, tmp_path, "only").paths

    expected = deepseek_draft_logits(deepseek, module_as_model, states)
    assert nmse(draft_logits(draft, TEXT, states.flatten(1)), expected) < F32_GATE
    assert verify(draft, deepseek).ok


def test_embedded_in_deepseek_v4_it_differs_only_by_the_head_that_the_warning_names(
    deepseek, module_as_model, tmp_path
):
    states, other_head = streams(4, 96), shutil.copytree(module_as_model, tmp_path / "module")
    with editing_tensors(other_head) as tensors:
        tensors |= {name: value for name, value in load_tensors(deepseek).items() if name.startswith("hc_head")}

    result = convert(deepseek, tmp_path, "keep", strict=False)

    (warning,), (kept,), (plain,) = result.warnings, result.paths, convert(deepseek, tmp_path, "omit").paths
    assert "mtp.0.hc_head_fn" in warning
    np.testing.assert_array_equal(runtime_logits(kept, TEXT), runtime_logits(plain, TEXT))
    logits = draft_logits(kept, TEXT, states.flatten(1))
    assert nmse(logits, deepseek_draft_logits(deepseek, other_head, states)) < F32_GATE
    assert nmse(logits, deepseek_draft_logits(deepseek, module_as_model, states)) > F32_GATE
    assert verify(kept, deepseek).ok


def test_a_dspark_draft_and_a_compressing_module_are_refused(deepseek, tmp_path):
    with editing_tensors(deepseek) as tensors:
        tensors["mtp.0.main_proj.weight"] = tensors.pop("mtp.0.e_proj.weight")
    with pytest.raises(InputError, match="DSpark"):
        convert(deepseek, tmp_path, "only")

    with editing_json(deepseek / "config.json") as config:
        config["compress_ratios"] = [*V4["compress_ratios"][:3], 4]
    with pytest.raises(InputError, match=r"compress_ratios\[3\] = 4"):
        convert(deepseek, tmp_path, "only")
    convert(deepseek, tmp_path, "omit")


@torch.no_grad()
def test_qwen4_drafts_what_the_module_of_transformers_does(qwen, tmp_path):
    states = streams(3, 128).flatten(1)
    # Only the class of the newer name has the module.
    config = Qwen4MoeConfig.from_dict(json.loads((qwen / "config.json").read_text()) | {"model_type": "qwen4_moe"})
    module = MtpModel.from_pretrained(Qwen4MoeForConditionalGeneration.from_pretrained(qwen, config=config, **EAGER))
    positions = torch.arange(len(TEXT)).expand(4, 1, -1)
    expected = module(torch.tensor([TEXT]), states[None], None, positions, None)[1][0, 0].numpy()

    (plain,), (kept,), (draft,) = (convert(qwen, tmp_path, mtp).paths for mtp in ("omit", "keep", "only"))

    np.testing.assert_array_equal(runtime_logits(kept, TEXT), runtime_logits(plain, TEXT))
    for path in (kept, draft):
        assert nmse(draft_logits(path, TEXT, states), expected) < F32_GATE
        assert verify(path, qwen).ok
    assert not [name for name in (*read_tensors(draft), *read_keys(draft)) if "per_layer" in name or "ple." in name]


@pytest.mark.parametrize(
    ("key", "changes"),
    [
        ("mtp.layer_types", {"mtp": {"layer_types": ["linear_attention"]}}),
        ("mtp_layer_types", {"mtp_layer_types": ["linear_attention"]}),
        ("mtp.rope_theta", {"mtp": {"rope_theta": 500}}),
        ("mtp_use_hidden_state_from_layer", {"mtp": {"mtp_use_hidden_state_from_layer": 0}}),
        ("mtp_use_dedicated_embeddings", {"mtp_use_dedicated_embeddings": True}),
    ],
)
def test_the_keys_of_qwen4s_module_matter_only_when_it_is_written(key, changes, qwen, tmp_path):
    with editing_json(qwen / "config.json") as config:
        config["text_config"] |= changes

    convert(qwen, tmp_path, "omit", dry_run=True)
    with pytest.raises(InputError, match=key):
        convert(qwen, tmp_path, "only")
