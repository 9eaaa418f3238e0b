"""However the same weights are named, arranged or stored, the file is the same."""

import json
import os
import sys
from functools import partial

import pytest
import torch

from fixtures.edit import (
    add_mtp_layer,
    editing_json,
    editing_tensors,
    fuse_experts,
    load_tensors,
    save_tensors,
    stack_experts,
)
from fixtures.families import RECIPES
from tests.support.command import convert, refusal, run
from tests.support.files import read_raw_tensors


def renamed(rename):
    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}


def transposed_kv_b(tensors):
    return {name: tensor.T if "kv_b_proj" in name else tensor for name, tensor in tensors.items()}


def with_mtp(tensors):
    add_mtp_layer(tensors, 3)
    return tensors


LAYOUTS = {
    "stacked": stack_experts,
    "fused": fuse_experts,
    "mlx": partial(stack_experts, name="{block}.switch_mlp.{projection}_proj.weight"),
    "transposed kv_b": transposed_kv_b,
    "mtp": with_mtp,
    "inv_freq": lambda tensors: tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)},
    "compiled": renamed("_orig_mod.{}".format),
    "parallel": renamed("module.{}".format),
    "peft": renamed("base_model.model.{}".format),
    "lightning": renamed("model.{}".format),
    "fsdp": renamed(
        lambda name: name.replace(".self_attn", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn")
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_bytes(layout, model):
    expected = convert(model).read_bytes()
    save_tensors(model, LAYOUTS[layout](load_tensors(model)), shards=2)
    assert convert(model, "--strict").read_bytes() == expected


@pytest.mark.parametrize("kept", ["model.embed_tokens.weight", "lm_head.weight"])
def test_either_of_a_tied_pair_will_do(kept, tmp_path):
    folder = RECIPES["deepseek-v3"].publish(tmp_path / "model", tie_word_embeddings=True)
    with editing_tensors(folder) as tensors:
        embedding = tensors[kept] = tensors.pop("model.embed_tokens.weight")
    written = read_raw_tensors(convert(folder, "--outtype", "f32"))
    assert written["token_embd.weight"] == embedding.numpy().tobytes()
    assert "output.weight" not in written


def test_dense_layers_by_count_or_by_list(tmp_path):
    folder = RECIPES["deepseek-v3"].publish(tmp_path / "model", first_k_dense_replace=2)
    expected = convert(folder).read_bytes()
    with editing_json(folder / "config.json") as config:
        del config["first_k_dense_replace"]
        config["mlp_layer_types"] = ["dense", "dense", "sparse"]
    assert convert(folder).read_bytes() == expected


@pytest.mark.parametrize(
    "rename",
    ["language_model.{}".format, lambda name: name.replace("model.", "model.language_model.", 1)],
    ids=["published", "saved"],
)
def test_the_text_model_of_a_multimodal_checkpoint(rename, tmp_path):
    folder = RECIPES["deepseek-v3"].publish(tmp_path / "model")
    expected = convert(folder).read_bytes()
    vision = {"vision_tower.blocks.0.wo.weight": torch.ones(4, 4), "mm_projector.proj.0.bias": torch.ones(4)}
    save_tensors(folder, renamed(rename)(load_tensors(folder)) | vision)
    text = json.loads((folder / "config.json").read_text())
    wrapper = {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25", "text_config": text}
    (folder / "config.json").write_text(json.dumps(wrapper))

    assert convert(folder, "--strict").read_bytes() == expected
    assert "note: left out 2 tensors (vision" in run(folder, "--dry-run").stderr


def test_shards_of_any_name_behind_the_hub_caches_links(model, tmp_path):
    expected = convert(model).read_bytes()
    save_tensors(model, load_tensors(model), shards=2)
    names = {"model-00001-of-00002.safetensors": "part one.st", "model-00002-of-00002.safetensors": "more/two"}
    with editing_json(model / "model.safetensors.index.json") as index:
        index["weight_map"] = {name: names[shard] for name, shard in index["weight_map"].items()}
    snapshot = tmp_path / "models--org--Some-Model" / "snapshots" / "0123abcd"
    (snapshot / "more").mkdir(parents=True)
    for file in model.iterdir():
        link = snapshot / names.get(file.name, file.name)
        link.symlink_to(os.path.relpath(file, link.parent))

    assert convert(snapshot).read_bytes() == expected
    assert "Some-Model" in os.path.split(json.loads(run(snapshot, "--json", "--dry-run").stdout)["paths"][0])[1]


def pickle_weights(folder, name, change=lambda tensors: tensors, **options):
    tensors = load_tensors(folder)
    (folder / "model.safetensors").unlink()
    torch.save(change(tensors), folder / name, **options)


def as_views_of_one_buffer(tensors):
    flat = torch.cat([tensor.flatten() for tensor in tensors.values()])
    pieces = flat.split([tensor.numel() for tensor in tensors.values()])
    return {name: piece.view(tensors[name].shape) for name, piece in zip(tensors, pieces, strict=True)}


@pytest.mark.parametrize(
    ("name", "change", "options"),
    [
        ("pytorch_model.bin", dict, {}),
        ("pytorch_model.bin", dict, {"_use_new_zipfile_serialization": False}),
        ("weights.pt", lambda tensors: {"state_dict": tensors, "epoch": 3, "ema": torch.ones(5)}, {}),
        ("last.pth", as_views_of_one_buffer, {}),
        ("model.pt", lambda tensors: {name: tensor.t().contiguous().t() for name, tensor in tensors.items()}, {}),
    ],
    ids=["plain", "legacy", "nested", "views", "strided"],
)
def test_pytorch_files_give_the_same_bytes(name, change, options, model):
    expected = convert(model).read_bytes()
    pickle_weights(model, name, change, **options)
    (model / "training_args.bin").write_bytes(b"not weights")
    assert convert(model).read_bytes() == expected


def test_pytorch_shards_with_a_tied_pair(tmp_path):
    folder = RECIPES["granite-moe"].publish(tmp_path / "model")
    expected = convert(folder).read_bytes()
    tensors = load_tensors(folder)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    (folder / "model.safetensors").unlink()
    index = {name: f"pytorch_model-0000{1 + ('layers' in name)}-of-00002.bin" for name in tensors}
    for shard in set(index.values()):
        torch.save({name: tensors[name] for name in index if index[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": index}))
    assert convert(folder).read_bytes() == expected


def test_pytorch_weights_are_read_from_the_file_and_not_through_the_mapping(model, monkeypatch):
    expected = convert(model).read_bytes()
    pickle_weights(model, "pytorch_model.bin")
    monkeypatch.delattr("convert.containers.pytorch_file._LoadedTensor")
    assert convert(model).read_bytes() == expected


def test_a_pickle_that_would_run_code_is_refused(model, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    pickle_weights(model, "pytorch_model.bin", lambda tensors: tensors | {"extra": Payload()})
    assert "could run code" in refusal(model)


def test_a_pickle_whose_state_dict_leads_back_to_itself_is_refused(model):
    outer = {}
    outer["model"] = {"module": outer}
    pickle_weights(model, "pytorch_model.bin", lambda _: outer)
    assert "holds no state dict" in refusal(model)


def test_a_truncated_pickle_is_named(model):
    pickle_weights(model, "pytorch_model.bin")
    os.truncate(model / "pytorch_model.bin", 100_000)
    assert "pytorch_model.bin is truncated" in refusal(model)


def test_without_torch_the_message_says_how_to_install_it(model, monkeypatch):
    pickle_weights(model, "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install '.[torch]'" in refusal(model)
