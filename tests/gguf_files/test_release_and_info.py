"""`release` and `info` with a GGUF file as the source."""

import json
import shutil

import gguf
import pytest
from gguf import GGUFValueType as Kind

from convert import UsageError, edit, gguf2gguf, model_info, release
from tests.support.command import USAGE, run
from tests.support.files import read_keys
from tests.support.gguf_bytes import write_gguf


def test_a_release_has_the_files_that_the_checkpoint_gives(file, model, tmp_path):
    direct = release(model, tmp_path / "direct", model_name="Tiny")
    result = release(file, tmp_path / "indirect")
    assert [each.read_bytes() for each in result.paths] == [each.read_bytes() for each in direct.paths]
    assert release(file, tmp_path / "indirect").written == ()
    with pytest.raises(UsageError, match="--lora is for a checkpoint"):
        release(file, tmp_path / "indirect", lora=[tmp_path])


def test_a_type_is_added_from_the_releases_own_file(model, tmp_path):
    (model / "README.md").write_text("---\nlicense: mit\npipeline_tag: text-generation\n---\n")
    whole = release(model, tmp_path / "whole", types="bf16,q8_0,q5_0")
    bf16, _ = release(model, tmp_path / "out", types="bf16,q8_0").paths
    shutil.rmtree(model)
    result = release(bf16, tmp_path / "out", types="bf16,q5_0")
    assert [each.name for each in result.paths] == [bf16.name, whole.paths[2].name]
    assert result.written == result.paths[1:]
    for name in ("SHA256SUMS", "README.md"):
        assert (tmp_path / "out" / name).read_text() == (whole.folder / name).read_text()
    edit(bf16, model_name="Other")
    with pytest.raises(UsageError, match="would not match"):
        release(bf16, tmp_path / "out", types="q4_0")


def test_a_release_warns_of_the_files_own_problems(file, tmp_path):
    edit(file, override_kv=["tokenizer.chat_template=str:{% for %}", "general.license=str:mit"])
    result = release(file, tmp_path / "out", types="q8_0")
    assert any("does not render" in warning for warning in result.warnings)
    assert "license: mit" in (result.folder / "README.md").read_text()


def test_info_shows_kinds_stop_tokens_and_keys(file):
    *_, last = gguf2gguf(file, outtype="q8_0", tensor_type="blk.0.attn_output=f16", split_max_tensors=20).paths
    tensors = [each for path in last.parent.glob("*-of-*") for each in gguf.GGUFReader(path).tensors]
    sizes = [int(each.n_bytes) for each in sorted(tensors, key=lambda each: each.name) if "attn_output" in each.name]
    keys, found = read_keys(file), json.loads(run(last, "--json", "--key", "general.n*", command="info").stdout)
    types = {"F16": sizes[0], "Q8_0": sum(sizes[1:])}
    assert {"name": "attn_output.weight", "count": len(sizes), "size": sum(sizes), "types": types} in found[
        "tensor_kinds"
    ]
    assert sum(kind["size"] for kind in found["tensor_kinds"]) == sum(each.n_bytes for each in tensors)
    assert {"id": 1, "text": keys["tokenizer.ggml.tokens"][1]} in found["stop_tokens"]
    assert found["keys"] == {"general.name": "Tiny"}
    assert "attn_output.weight" in run(last, command="info").stdout
    edit(last, override_kv="tokenizer.chat_template=str:a\n\tb")
    assert run(last, "--key", "tokenizer.chat_template", command="info").stdout == "a\n\tb"
    missing = run(last, "--key", "general.nmae", command="info")
    assert (missing.returncode, "general.name?" in missing.stderr) == (USAGE, True)


def test_info_gives_odd_values_as_json_and_only_real_stop_tokens(tmp_path):
    keys = {
        "odd": (Kind.ARRAY, (Kind.ARRAY, [(Kind.FLOAT32, [float("nan"), 1]), (Kind.BOOL, [])])),
        "tokenizer.ggml.tokens": (Kind.ARRAY, (Kind.STRING, ["<|end|>", "<|return|>", "<|call|>"])),
        "tokenizer.ggml.eos_token_id": (Kind.UINT32, 7),
    }
    found = model_info(write_gguf(tmp_path / "in.gguf", keys), key="odd")
    assert found.keys == {"odd": [["nan", 1], []]}
    assert [stop.id for stop in found.stop_tokens] == [1, 2]
