"""Ordinary mishaps end in a message that names the cause, and in no output."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from convert import fileio
from fixtures.edit import editing_json, editing_tensors, load_tensors, save_file, save_tensors
from fixtures.tokenizers import write_tiny_tokenizer
from tests.support.command import IO_FAILURE, USAGE, convert, refusal, run

pytestmark = pytest.mark.quick

INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00003.safetensors"
EXPERT = "model.layers.2.mlp.experts.10.up_proj.weight"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4000000\n"


@pytest.fixture
def sharded(model):
    save_tensors(model, load_tensors(model), shards=3)
    return model


@pytest.mark.parametrize("kept", [0, 5, 200, 100_000, -1])
def test_a_truncated_shard_is_named(kept, sharded):
    (sharded / SHARD).write_bytes((sharded / SHARD).read_bytes()[:kept])
    assert f"{SHARD} is truncated" in refusal(sharded)


@pytest.mark.parametrize(
    "damage", [lambda data: data + b"\0", lambda data: b"<html>Not found</html>", lambda data: bytes(len(data))]
)
def test_a_shard_that_is_something_else(damage, sharded):
    (sharded / SHARD).write_bytes(damage((sharded / SHARD).read_bytes()))
    assert SHARD in refusal(sharded)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard_is_named(indexed, sharded):
    (sharded / SHARD).unlink()
    if not indexed:
        (sharded / INDEX).unlink()
    assert f"missing: {SHARD}" in refusal(sharded)


@pytest.mark.parametrize(("lost", "ending"), [(5, ". Download"), (7, " and 2 more. Download")])
def test_of_many_missing_shards_the_first_few_are_named(lost, ending, model):
    save_tensors(model, load_tensors(model), shards=8)
    names = [f"model-{number:05}-of-00008.safetensors" for number in range(1, lost + 1)]
    for name in names:
        (model / name).unlink()
    assert f"missing: {', '.join(names[:5])}{ending}" in refusal(model)


def test_a_link_to_a_missing_shard(sharded):
    (sharded / SHARD).unlink()
    (sharded / SHARD).symlink_to("gone")
    assert f"{SHARD} is a link to a missing file" in refusal(sharded)


@pytest.mark.parametrize(
    "name",
    [
        SHARD,
        INDEX,
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    ],
)
def test_a_git_lfs_pointer(name, sharded):
    (sharded / name).write_text(LFS_POINTER)
    assert f"{name} is a Git LFS pointer" in refusal(sharded)


@pytest.mark.parametrize("fault", ["unlisted", "absent"])
def test_an_index_that_disagrees(fault, sharded):
    with editing_json(sharded / INDEX) as index:
        shard = index["weight_map"].pop(EXPERT)
        if fault == "absent":
            index["weight_map"] |= {EXPERT: shard, f"{EXPERT}2": shard}
    message = refusal(sharded)
    assert "disagrees" in message
    assert EXPERT in message


def test_one_name_in_two_shards(sharded):
    save_file(load_tensors(sharded), sharded / SHARD)
    assert "is in two shards" in refusal(sharded)


def test_two_series_of_shards_and_no_index(sharded):
    (sharded / INDEX).unlink()
    shutil.copy(sharded / SHARD, sharded / "model-00001-of-00001.safetensors")
    assert "several series" in refusal(sharded)


def test_all_mismatched_tensors_are_listed_together(model):
    with editing_tensors(model) as tensors:
        del tensors[EXPERT], tensors["lm_head.weight"]
        tensors["model.layers.0.mlp.extra.weight"] = torch.ones(2)
        tensors["model.norm.weight"] = torch.ones(191)
    lines = refusal(model).splitlines()
    assert lines[1:5] == [
        "  missing: lm_head.weight",
        f"  missing: {EXPERT}",
        "  misshapen: model.norm.weight is [191], but the config implies [192]",
        "  unexpected: model.layers.0.mlp.extra.weight",
    ]


@pytest.mark.parametrize("layers", [2, 4])
def test_a_wrong_layer_count(layers, model):
    with editing_json(model / "config.json") as config:
        config |= {"num_hidden_layers": layers, "num_nextn_predict_layers": 1}
    assert f"num_hidden_layers is {layers}, but the weights have 3 layers" in refusal(model)


def test_pruned_experts_under_a_stale_config(model):
    tensors = {name: tensor for name, tensor in load_tensors(model).items() if ".experts.11." not in name}
    save_tensors(model, {name: tensor[:11] if ".mlp.gate." in name else tensor for name, tensor in tensors.items()})
    assert "the config counts 12 routed experts, but the weights have 11" in refusal(model)


def test_a_tokenizer_larger_than_the_embedding(model):
    write_tiny_tokenizer(model, 310)
    message = refusal(model)
    assert "tokenizer" in message
    assert "300" in message


def test_an_adapters_folder_is_not_taken_for_a_model(tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter" / "adapter_config.json").write_text("{}")
    save_file({"lora_A": torch.ones(2)}, tmp_path / "adapter" / "adapter_model.safetensors")
    assert "is a LoRA adapter" in refusal(tmp_path / "adapter")


def test_what_is_no_checkpoint(model):
    assert "no such folder" in refusal(model / "nothing")
    assert "is a file" in refusal(model / "config.json")
    (model / "model.safetensors").unlink()
    assert "holds no weights" in refusal(model)
    (model / "config.json").write_text('{"architectures": ["DeepseekV9ForCausalLM"]}')
    assert "DeepseekV9ForCausalLM is not supported" in refusal(model)
    (model / "config.json").unlink()
    assert "has no config.json" in refusal(model)


@pytest.mark.parametrize("name", [SHARD, INDEX, "config.json", "tokenizer.json"])
@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_an_output_that_is_an_input(name, link, sharded, tmp_path):
    before, output = (sharded / name).read_bytes(), sharded / name
    if link:
        link(output, output := tmp_path / "link.gguf")
    assert "would overwrite the input" in refusal(sharded, "--outfile", output, code=USAGE)
    assert (sharded / name).read_bytes() == before


def test_an_output_that_is_no_file(model, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(model, "--outfile", tmp_path / "pipe", code=USAGE)
    assert "config.json" in refusal(model, "--outfile", model / "config.json" / "out.gguf", code=IO_FAILURE)


def test_too_little_disk_is_refused_with_both_sizes(model, monkeypatch):
    size = json.loads(run(model, "--dry-run", "--json").stdout)["size"]
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1_000_000))
    assert f"({size:,} bytes) needed, 1.00 MB (1,000,000 bytes) free" in refusal(model, code=IO_FAILURE)


@pytest.mark.parametrize("change", ["rewritten", "truncated", "deleted"])
@pytest.mark.parametrize("moment", ["first", "last"])
def test_a_source_that_changes_during_the_run(change, moment, model, monkeypatch):
    shard, write_at, writes = model / "model.safetensors", fileio.write_at, []
    monkeypatch.setattr(fileio, "write_at", lambda *arguments: writes.append(write_at(*arguments)))
    convert(model)
    countdown = [len(writes) - 3 if moment == "last" else 2]  # the header and two records follow the last tensor

    def write_then_change(*arguments):
        write_at(*arguments)
        countdown[0] -= 1
        if countdown[0] == 0 and change == "deleted":
            shard.unlink()
        elif countdown[0] == 0:
            shard.write_bytes(shard.read_bytes()[:-2] + (b"\0\0" if change == "rewritten" else b""))

    monkeypatch.setattr(fileio, "write_at", write_then_change)
    monkeypatch.setattr("convert.write.writer._SECONDS_BETWEEN_RECORDS", 60)
    done = run(model, "--outfile", model.parent / "changed.gguf", "--threads", 1)
    assert "model.safetensors changed during the run" in done.stderr
    assert not list(model.parent.glob("changed*"))


@pytest.mark.parametrize("outtype", ["f32", "f16", "bf16", "q8_0"])
@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_values_that_are_not_finite(value, outtype, model):
    earlier = convert(model, name="refused.gguf").read_bytes()
    with editing_tensors(model) as tensors:
        tensors[EXPERT][-1, -1] = value
    assert f"{EXPERT} (for blk.2.ffn_up_exps.weight) holds" in refusal(model, "--outtype", outtype)
    assert (model.parent / "refused.gguf").read_bytes() == earlier


def test_f16_overflow_names_the_tensor_and_the_fix(model):
    with editing_tensors(model) as tensors:
        tensors[EXPERT][0, 0] = 70_000
    message = refusal(model, "--outtype", "f16")
    assert EXPERT in message
    assert "overflows F16. Use --outtype bf16" in message


@pytest.mark.parametrize(
    "shard", ["../outside.safetensors", "/etc/outside", "a/../../outside", "..\\outside", "C:outside"]
)
def test_index_entries_cannot_lead_outside(shard, sharded):
    with editing_json(sharded / INDEX) as index:
        index["weight_map"][EXPERT] = shard
    assert "outside the checkpoint" in refusal(sharded)


@pytest.mark.parametrize(
    "key", ["num_hidden_layers", "n_routed_experts", "vocab_size", "hidden_size", "num_attention_heads"]
)
@pytest.mark.parametrize("value", [10**12, -1, 2.5, "many", True, float("inf")])
def test_counts_past_the_limits(key, value, model):
    with editing_json(model / "config.json") as config:
        config[key] = value
    assert f"config.json: {key} is" in refusal(model)


@pytest.mark.parametrize("depth", [100, 200_000])
@pytest.mark.parametrize("name", ["config.json", INDEX])
def test_json_past_the_depth_limit(name, depth, sharded):
    (sharded / name).write_text('{"a":' + "[" * depth + "]" * depth + "}")
    assert f"{name} is nested past the depth limit" in refusal(sharded)


def test_a_header_past_the_limits(model):
    (model / "model.safetensors").write_bytes((2**60).to_bytes(8, "little") + b"{}")
    assert "past the limit of 100,000,000 bytes" in refusal(model)
    header = b'{"a":[' + b"[]," * 3_000_000 + b"[]]}"
    (model / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert "past the limit of 5,000,000 JSON values" in refusal(model)


def test_a_tensor_count_past_the_limit(model, monkeypatch):
    monkeypatch.setattr("convert.sources.shards.MAX_TENSORS", 100)
    assert "past the limit of 100 tensors" in refusal(model)
