"""What training and merging leave in a checkpoint: it converts if nothing changes, and otherwise the cause is named."""

import json
import re
import shutil

import peft
import pytest
import torch

from convert import model_info, verify
from fixtures.adapters import load_base, write_adapter
from fixtures.edit import editing_json, editing_tensors, fuse_experts, load_tensors, save_file, save_tensors
from fixtures.families import RECIPES
from tests.support.command import convert, refusal, run

INDEX = "model.safetensors.index.json"


def renamed(tensors, pattern, replacement):
    return {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}


def notes(folder):
    return " ".join(json.loads(run(folder, "--dry-run", "--json", "--strict").stdout)["notes"])


def cause(folder):
    """A message of a few lines that does not blame the config."""
    message = refusal(folder)
    assert len(message.splitlines()) <= 5
    assert "do not match config.json" not in message
    return message


@pytest.fixture
def copy(published, tmp_path):
    return lambda name: shutil.copytree(published(name), tmp_path / "model")


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"^model\.", ""),
        (r"^model\.", "model.model.model."),
        (r"^model\.layers", "layers"),
        (r"^model\.(embed_tokens|norm)", r"\1"),
        (r"^lm_head", "model.lm_head"),
        (r"^model\.", "model.language_model.model."),
        (r"^model\.", "language_model.language_model."),
        (r"^model\.", "transformer."),
        (r"^model\.", "backbone.model."),
        (r"^", "base_model.model.base_model.model."),
    ],
)
def test_prefixes_of_a_text_model(pattern, replacement, model):
    expected = convert(model).read_bytes()
    save_tensors(model, renamed(load_tensors(model), pattern, replacement))
    assert convert(model, "--strict").read_bytes() == expected


@pytest.mark.parametrize("name", ["qwen3.5-moe-wrapped", "gemma-4-moe-wrapped", "mistral-4-wrapped", "glm-5.3-flash"])
@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [(r"^(model\.)?", "model.language_model.language_model."), (r"language_model\.", ""), (r"^model\.", "")],
    ids=["repeated, and over the towers", "no language_model", "no model"],
)
def test_prefixes_of_a_multimodal_model(name, pattern, replacement, copy):
    folder = copy(name)
    expected = convert(folder).read_bytes()
    save_tensors(folder, renamed(load_tensors(folder), pattern, replacement))
    assert convert(folder, "--strict").read_bytes() == expected


@pytest.mark.parametrize("name", ["deepseek-v4", "qwen3.5-moe-wrapped", "llama"])
@pytest.mark.parametrize(("prefix", "head"), [("", "v_head.summary"), ("policy.", "value_head"), ("", "score")])
def test_a_head_from_training(name, prefix, head, copy):
    folder = copy(name)
    expected = convert(folder).read_bytes()
    save_tensors(folder, renamed(load_tensors(folder), "^", prefix) | {f"{head}.weight": torch.ones(1, 8)})
    assert convert(folder).read_bytes() == expected
    assert f"(a value head or another head from training), such as {head}.weight" in notes(folder)


def add_biases(folder, value):
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if re.search(r"(_proj|w\d|head)\.weight", name)]:
            bias = torch.full((len(tensors[name]),), -0.0, dtype=torch.float16)
            tensors.setdefault(name.removesuffix("weight") + "bias", bias)
        last = max(name for name in tensors if name.endswith("o_proj.bias"))
        tensors[last][-1] = value


@pytest.mark.parametrize(
    ("name", "setting"),
    [("mixtral", None), ("qwen2-moe", None), ("deepseek-v3", "attention_bias"), ("qwen3-moe", "attention_bias")],
)
def test_biases_that_the_runtime_lacks(name, setting, copy):
    folder = copy(name)
    expected = convert(folder).read_bytes()
    with editing_json(folder / "config.json") as config:
        config |= {setting: True} if setting else {}
    add_biases(folder, 0)
    assert convert(folder).read_bytes() == expected
    assert "biases that are all zeros" in notes(folder)
    assert (model_info(folder).supported, verify(folder.parent / "out.gguf", folder).ok) == (True, True)
    add_biases(folder, 1e-4)
    assert (f"{setting} = True" if setting else "these biases are not zero") in refusal(folder)


def save_with_lora_layers(folder, **settings):
    targets = ["q_proj", "o_proj", "embed_tokens"]
    tuned = peft.get_peft_model(load_base(folder), peft.LoraConfig(r=2, target_modules=targets, **settings))
    save_tensors(folder, tuned.state_dict())


def test_lora_layers_that_change_nothing(copy):
    folder = copy("qwen3-moe")
    expected = convert(folder).read_bytes()
    save_with_lora_layers(folder, modules_to_save=["lm_head"])
    with editing_tensors(folder) as tensors:
        tensors["base_model.model.lm_head.original_module.weight"] += 1
    assert convert(folder).read_bytes() == expected
    assert "LoRA layers whose product is zero" in notes(folder)


@pytest.mark.parametrize("settings", [{"init_lora_weights": False}, {"use_dora": True}])
def test_unmerged_lora_layers_are_refused_with_the_fix(settings, copy):
    save_with_lora_layers(folder := copy("qwen3-moe"), **settings)
    assert re.search(r"unmerged LoRA adapter.*merge_and_unload", cause(folder))


def test_stray_lora_layers_are_named(model):
    with editing_tensors(model) as tensors:
        tensors |= {f"model.layers.1.self_attn.o_proj.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}
    assert "model.layers.1.self_attn.o_proj.lora_A.weight" in cause(model)


@pytest.mark.parametrize("has_config", [True, False])
def test_an_adapter_beside_a_value_head(has_config, model):
    (model / "model.safetensors").unlink()
    (model / "adapter_config.json").write_text("{}")
    torch.save({"v_head.summary.weight": torch.ones(1, 8)}, model / "pytorch_model.bin")
    if not has_config:
        (model / "config.json").unlink()
    assert re.search("is a LoRA adapter.*--lora", cause(model))


@pytest.mark.parametrize(
    "piece", [lambda matrix: torch.empty(0), lambda matrix: matrix.flatten()[:100]], ids=["empty", "flat"]
)
def test_weights_that_were_not_gathered(piece, model):
    save_tensors(model, {name: piece(each) if each.ndim > 1 else each for name, each in load_tensors(model).items()})
    assert "saved without gathering" in cause(model)


def test_a_folder_of_deepspeeds_pieces(model):
    (model / "model.safetensors").unlink()
    (model / "global_step100").mkdir()
    assert "zero_to_fp32.py" in cause(model)


def test_uneven_pruning_of_fused_experts(model):
    tensors = fuse_experts(load_tensors(model))
    pruned = {name: each[:9] for name, each in tensors.items() if re.search(r"layers\.2\.mlp\.(gate|experts)\.", name)}
    save_tensors(model, tensors | pruned)
    assert re.search("number of experts differs between layers: .* has 12, and .* has 9", cause(model))


def test_uneven_pruning_of_widths(copy):
    with editing_tensors(folder := copy("llama")) as tensors:
        for side, kept in ("gate", slice(96)), ("up", slice(96)), ("down", (..., slice(96))):
            tensors[f"model.layers.1.mlp.{side}_proj.weight"] = tensors[f"model.layers.1.mlp.{side}_proj.weight"][kept]
    assert "widths differ between layers" in cause(folder)


def test_layers_that_were_dropped_and_not_renumbered(model):
    save_tensors(model, {name: each for name, each in load_tensors(model).items() if ".layers.1." not in name})
    assert "number the layers from 0" in refusal(model)


def test_a_model_without_its_head(model):
    with editing_tensors(model) as tensors:
        del tensors["lm_head.weight"]
    assert "saved without its head" in cause(model)


@pytest.mark.parametrize(("shards", "listed"), [(3, 10), (3, 1), (3, 3)])
def test_the_index_of_another_split(shards, listed, model):
    expected, tensors = convert(model).read_bytes(), load_tensors(model)
    save_tensors(model, tensors, shards)
    files = [f"model-{number + 1:05}-of-{listed:05}.safetensors" for number in range(listed)]
    weight_map = {name: files[(position + 1) % listed] for position, name in enumerate(tensors)}
    (model / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert convert(model).read_bytes() == expected
    assert f"{INDEX} is stale" in notes(model)


def test_an_index_with_the_remains_of_its_own_split(tmp_path):
    folder = RECIPES["llama"].publish(tmp_path / "model")
    save_tensors(folder, load_tensors(folder), shards=2)
    save_file({"a": torch.ones(1)}, folder / "model-00001-of-00003.safetensors")
    weight_map = {"a": "model-00001-of-00003.safetensors", "b": "model-00002-of-00003.safetensors"}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert "remove the stale index" in cause(folder)


@pytest.mark.parametrize("other", ["value_model.model.embed_tokens.weight", "vision_tower.patch.weight"])
def test_a_model_and_its_adapter_under_a_prefix_of_their_own(other, copy, tmp_path):
    folder = copy("llama")
    write_adapter(folder, tmp_path / "adapter", target_modules=["o_proj"])
    expected = convert(folder, "--lora", tmp_path / "adapter").read_bytes()
    save_tensors(folder, renamed(load_tensors(folder), "^", "policy.") | {other: torch.ones(3, 2)})
    factors = renamed(load_tensors(tmp_path / "adapter"), r"^base_model\.model\.", r"\g<0>policy.")
    save_file(factors, tmp_path / "adapter" / "adapter_model.safetensors")
    assert convert(folder, "--lora", tmp_path / "adapter").read_bytes() == expected


def test_lora_layers_on_both_parameters_of_the_experts(copy):
    folder = copy("qwen3-moe")
    expected = convert(folder).read_bytes()
    save_with_lora_layers(folder, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    assert convert(folder).read_bytes() == expected


def test_a_value_head_that_the_index_lacks(model):
    expected = convert(model).read_bytes()
    save_tensors(model, load_tensors(model) | {"v_head.summary.bias": torch.ones(1)}, shards=2)
    with editing_json(model / INDEX) as index:
        del index["weight_map"]["v_head.summary.bias"]
    assert convert(model).read_bytes() == expected


def test_placeholders_that_safetensors_dropped(model):
    save_tensors(model, {name: each for name, each in load_tensors(model).items() if each.ndim == 1})
    assert "saved without gathering" in cause(model)


@pytest.mark.parametrize(
    ("name", "model_type"), [("qwen2", "llama"), ("deepseek-v3", "deepseek_v2"), ("qwen3-moe", "qwen2_moe")]
)
def test_the_tensors_settle_a_model_type_that_contradicts_the_class(name, model_type, copy):
    folder = copy(name)
    expected = convert(folder).read_bytes()
    with editing_json(folder / "config.json") as config:
        config["model_type"] = model_type
    assert convert(folder).read_bytes() == expected
    assert "fit only the class" in refusal(folder, "--strict")
