"""Files of earlier llama.cpp and of forks, and what users take for GGUF files. Each message's advice is followed."""

import gzip
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

from convert import InputError, UsageError, edit, evaluate, gguf2gguf, model_info
from fixtures.families import RECIPES
from tests.commands.test_verify import failures, rewritten
from tests.support.files import read_keys, read_raw_tensors, read_tensors
from tests.support.gguf_bytes import noise, write_gguf
from tests.support.runtime import F32_GATE, nmse, runtime_logits, tokens
from tests.support.waiting import run_program


def evaluating(path):
    (text := path.with_name("text.txt")).write_text("Some words. " * 100)
    evaluate([path], path, text=text)


def refusals(path):
    """What each command that reads a GGUF file says of it."""
    found = [failures(path)["structure"]]
    for command in (lambda path: gguf2gguf(path, outtype="q8_0"), lambda path: edit(path, model_name="x"), model_info):
        with pytest.raises(InputError) as caught:
            command(path)
        found.append(str(caught.value))
    return found


def unstack(tensors):
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{n}"): each for n, each in reversed([*enumerate(tensors.pop(name))])}


def test_experts_are_stacked(converted, tmp_path):
    twin = converted("mixtral", tmp_path)
    old = rewritten(twin, change=unstack)
    assert "gguf2gguf" in failures(old)["structure"]
    assert "gguf2gguf" in edit(old, model_name="New", dry_run=True).notes[0]
    with pytest.raises(InputError, match="gguf2gguf"):
        evaluating(old)
    (stacked,) = gguf2gguf(old, tmp_path / "stacked.gguf").paths
    np.testing.assert_array_equal(runtime_logits(stacked, tokens()), runtime_logits(twin, tokens()))
    for options in ({"outtype": "q4_0"}, {"outtype": "bf16", "split_max_tensors": 9}):
        ours, twins = (gguf2gguf(each, tmp_path / f"{each.stem}-2.gguf", **options).paths for each in (old, twin))
        assert read_raw_tensors(*ours) == read_raw_tensors(*twins)


@pytest.mark.parametrize("types", [(Type.Q4_0,) * 3, (Type.F16, Type.Q8_0, Type.BF16)], ids=["alike", "mixed"])
def test_quantised_experts_keep_their_values(types, tmp_path):
    tensors = {f"blk.0.ffn_up.{n}.weight": noise(4, 32, type_=each, seed=n) for n, each in enumerate(types)}
    old = write_gguf(tmp_path / "in.gguf", tensors=tensors)
    (new,) = gguf2gguf(old, tmp_path / "out.gguf").paths
    assert gguf.GGUFReader(new).tensors[0].tensor_type == (types[0] if len(set(types)) == 1 else Type.F32)
    np.testing.assert_array_equal(read_tensors(new)["blk.0.ffn_up_exps.weight"], [*read_tensors(old).values()])
    with pytest.raises(UsageError, match="--allow-requantize"):
        gguf2gguf(old, outtype="q5_0")


@pytest.mark.parametrize("numbers", [(0, 1), (0, 1, 3)])
def test_a_missing_expert_is_named(numbers, tmp_path):
    tensors = {f"blk.0.ffn_up.{n}.weight": noise(4, 32) for n in numbers}
    old = write_gguf(tmp_path / "in.gguf", {"foreign.expert_count": (Kind.UINT32, 3)}, tensors)
    with pytest.raises(InputError, match=r"expert 2 of blk\.0\.ffn_up_exps\.weight is missing"):
        gguf2gguf(old, tmp_path / "out.gguf")


def join_kv_b(tensors, *, flat_halves=False):
    for name in [name for name in tensors if "attn_k_b" in name]:
        k, v = tensors.pop(name), tensors.pop(name.replace("k_b", "v_b"))
        tensors[name.replace("k_b", "kv_b")] = np.concatenate([k.transpose(0, 2, 1), v], 1).reshape(-1, k.shape[1])
        if flat_halves:
            tensors |= {name: k.reshape(-1, k.shape[2]), name.replace("k_b", "v_b"): v.reshape(-1, v.shape[2])}


def older_mla_keys():
    config = RECIPES["deepseek-v3"].config
    sizes = {
        "key_length": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "value_length": config["v_head_dim"],
        "head_count_kv": config["num_attention_heads"],
    }
    keys = {key: (size, Kind.UINT32) for key, size in sizes.items()} | {
        "key_length_mla": None,
        "value_length_mla": None,
    }
    return {f"deepseek2.attention.{key}": pair for key, pair in keys.items()}


def test_older_mla_is_compared_with_its_source(converted, published, tmp_path):
    def damaged(tensors):
        join_kv_b(tensors)
        tensors["blk.1.attn_kv_b.weight"][7] *= -1

    new, source = converted("deepseek-v3", tmp_path), published("deepseek-v3")
    old = rewritten(new, older_mla_keys(), join_kv_b)
    assert nmse(runtime_logits(old, tokens()), runtime_logits(new, tokens())) < F32_GATE
    assert failures(old, source) == {}
    assert failures(rewritten(new, older_mla_keys(), damaged), source) == {
        "tensors": "blk.1.attn_kv_b.weight differs from the source, first in row 7"
    }
    assert "key_length_mla makes llama.cpp look" in failures(rewritten(new, change=join_kv_b))["structure"]


def test_a_forks_mla_is_named_and_kept(converted, tmp_path):
    path = rewritten(converted("deepseek-v3", tmp_path), older_mla_keys(), lambda t: join_kv_b(t, flat_halves=True))
    with pytest.raises(AssertionError, match="cannot load"):
        runtime_logits(path, tokens())
    assert "ik_llama.cpp" in failures(path)["structure"]
    result = gguf2gguf(path, tmp_path / "out.gguf")
    assert "ik_llama.cpp" in result.notes[0]
    assert read_raw_tensors(*result.paths) == read_raw_tensors(path)


def fuse_qkv_of_one_layer(tensors):
    for end in ("weight", "bias"):
        tensors[f"blk.1.attn_qkv.{end}"] = np.concatenate([tensors.pop(f"blk.1.attn_{each}.{end}") for each in "qkv"])


def split_gate_and_up(tensors):
    for name in [name for name in tensors if "gate_up_exps" in name]:
        halves = map(np.ascontiguousarray, np.split(tensors.pop(name), 2, axis=1))
        tensors |= dict(zip((name.replace("gate_up", "gate"), name.replace("gate_up", "up")), halves, strict=True))


@pytest.mark.parametrize(
    ("family", "change"),
    [("qwen2", fuse_qkv_of_one_layer), ("gemma-4-moe", split_gate_and_up)],
)
def test_other_layouts_that_run_pass(family, change, converted, published, tmp_path):
    ours = converted(family, tmp_path)
    theirs = rewritten(ours, change=change)
    assert read_raw_tensors(theirs).keys() != read_raw_tensors(ours).keys()
    assert nmse(runtime_logits(theirs, tokens()), runtime_logits(ours, tokens())) < 1e-6
    assert failures(theirs, published(family)) == {}


@pytest.mark.parametrize(("name", "number"), [("merged.gguf", 0), ("merged-00001-of-00003.gguf", 0), ("last.gguf", 2)])
def test_stale_split_keys_are_dropped(name, number, file):
    count = len(read_raw_tensors(file))
    stale = {"split.no": (number, Kind.UINT16), "split.count": (3, Kind.UINT16)}
    (whole,) = gguf2gguf(file, outtype="f32").paths
    keys = read_keys(whole)
    path = rewritten(whole, stale | {"split.tensors.count": (count, Kind.INT32)}).rename(file.with_name(name))
    assert model_info(path).parameters == model_info(file).parameters
    assert read_keys(*gguf2gguf(path, file.with_name("out.gguf")).paths) == keys
    assert len(edit(path, model_name="New", dry_run=True).changes) == 4
    assert "--remove-key split.count" in failures(path)["structure"]
    with pytest.raises(InputError, match=r"--remove-key split\.count"):
        evaluating(path)
    edit(path, remove_key="split.count")
    assert (read_keys(path), failures(path)) == (keys, {})


def test_a_split_that_was_joined_with_cat(file, tmp_path):
    joined = tmp_path / "joined.gguf"
    joined.write_bytes(b"".join(each.read_bytes() for each in gguf2gguf(file, split_max_tensors=20).paths))
    with pytest.raises(InputError, match="one after another"):
        gguf2gguf(joined, tmp_path / "out.gguf")


@pytest.mark.parametrize(
    "names",
    [
        ["m.gguf.part1of2", "m.gguf.part2of2"],
        [f"m.gguf.part{n}of11" for n in range(1, 12)],
        ["m.gguf-split-a", "m.gguf-split-b"],
        ["m.gguf.001", "m.gguf.002", "m.gguf.003"],
        ["m.gguf.aa", "m.gguf.ab"],
        ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"],
    ],
    ids=lambda names: names[0],
)
def test_byte_parts_are_joined_as_the_refusal_says(names, file, tmp_path):
    data, folder = file.read_bytes(), tmp_path / "a folder"
    folder.mkdir()
    size = -(-len(data) // len(names))
    for number, name in enumerate(names):
        (folder / name).write_bytes(data[number * size :][:size])
    messages = refusals(folder / names[0]) + refusals(folder / names[-1])
    (command,) = {message.splitlines()[0].partition("give the result: ")[2] for message in messages}
    run_program(command, shell=True, check=True)
    assert (folder / "m.gguf").read_bytes() == data


def test_a_missing_part_and_a_truncated_file_are_told_apart(file):
    start = file.read_bytes()[:50_000]
    for name, cause in [("m.gguf.part1of2", "other parts are missing"), ("Tiny-BF17.gguf", "truncated")]:
        file.with_name(name).write_bytes(start)
        with pytest.raises(InputError, match=cause):
            gguf2gguf(file.with_name(name))
    with pytest.raises(InputError, match="cut into bytes"):
        gguf2gguf(file.with_name("m.gguf"))


@pytest.mark.parametrize(
    ("number", "cause"),
    [(156, "ik_llama.cpp"), (340, "ik_llama.cpp"), (31, "Get the model in Q4_0,"), (36, "I2_S"), (70, "a fork")],
)
def test_a_type_that_llama_cpp_lacks(number, cause, tmp_path):
    path = write_gguf(tmp_path / "in.gguf", tensors={"a.weight": (number, (2, 256), bytes(512))})
    assert all(cause in message for message in refusals(path))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (struct.pack("<II", 0x67676A74, 3), "convert_llama_ggml_to_gguf.py"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (gzip.compress(b"GGUF"), "Unpack it"),
        (b"<!DOCTYPE html>", "a web page"),
        (struct.pack("<Q", 8) + b'{"a": 1}', "checkpoint's folder"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_file_of_another_format(data, cause, tmp_path):
    (tmp_path / "in.gguf").write_bytes(data)
    assert all(cause in message for message in refusals(tmp_path / "in.gguf"))
