"""`edit`, and the options for keys on the converting commands."""

import json
import sys

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Kind

from convert import InputError, UsageError, edit, gguf2gguf, hf2gguf
from tests.support.command import ENVIRONMENT, IO_FAILURE, USAGE, run
from tests.support.files import read_keys, read_raw_tensors
from tests.support.gguf_bytes import write_gguf
from tests.support.interrupting import before_writing_piece, contents
from tests.support.runtime import runtime_logits, tokens
from tests.support.waiting import run_program

TEMPLATE = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"


def test_the_changes_are_made_and_shown_and_no_tensor_changes(file):
    keys, tensors, logits = read_keys(file), read_raw_tensors(file), runtime_logits(file, tokens())
    options = ["--model-name", "New", "--remove-key", "general.size_label"]
    options += ["--override-kv", "tokenizer.ggml.eos_token_id=int:5", "--override-kv", "my.note=str:a=b:c"]
    before = file.read_bytes()
    planned = run(file, *options, "--dry-run", command="edit").stdout.splitlines()
    assert file.read_bytes() == before
    *shown, last = run(file, *options, command="edit").stdout.splitlines()
    assert shown == planned[:-1]
    assert shown == [
        'changed general.name: "Tiny" -> "New"',
        f'removed general.size_label: "{keys.pop("general.size_label")}"',
        "changed tokenizer.ggml.eos_token_id: 1 -> 5",
        'added my.note: "a=b:c" (STRING)',
    ]
    assert last == f"wrote {file}"
    changed = {"general.name": "New", "tokenizer.ggml.eos_token_id": 5, "my.note": "a=b:c"}
    assert list(read_keys(file).items()) == list((keys | changed).items())
    assert read_raw_tensors(file) == tensors
    np.testing.assert_array_equal(runtime_logits(file, tokens()), logits)

    stamp = file.stat()
    again = json.loads(run(file, *options, "--json", command="edit").stdout)
    assert (again["changes"], again["written"]) == ([], False)
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == (stamp.st_ino, stamp.st_mtime_ns)


def test_of_a_split_only_the_first_file_is_written(file):
    first, *others = gguf2gguf(file, split_max_tensors=20).paths
    stamps = [each.stat().st_ctime_ns for each in others]
    assert edit(others[-1], model_name="New").path == first
    assert [each.stat().st_ctime_ns for each in others] == stamps
    np.testing.assert_array_equal(runtime_logits(first, tokens()), runtime_logits(file, tokens()))
    for each in others:
        each.unlink()
    assert edit(first, model_name="Alone").written


def test_a_template_and_metadata_give_the_keys_that_converting_gives(model, tmp_path):
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    (tmp_path / "new.jinja").write_bytes(b"\xef\xbb\xbf" + TEMPLATE.encode())
    (tmp_path / "old.json").write_text(json.dumps({"general.base_models": [{"name": "A"}, {"name": "B"}]}))
    (tmp_path / "new.json").write_text(json.dumps({"general.base_models": [{"name": "C"}], "general.author": "Me"}))
    options = {"chat_template": tmp_path / "new.jinja", "metadata": tmp_path / "new.json"}
    (path,) = hf2gguf(model, tmp_path / "old.gguf", metadata=tmp_path / "old.json").paths
    assert "tokenizer.chat_template.tool_use" in read_keys(path)
    edit(path, **options)
    assert read_keys(path) == read_keys(*hf2gguf(model, tmp_path / "new.gguf", **options).paths)


def test_an_override_takes_the_type_that_llama_cpp_needs(model, file, tmp_path):
    overrides = ["deepseek2.rope.freq_base=int:5000", "deepseek2.rope.scaling.factor=int:1", "my.offset=int:-3"]
    overrides += ["tokenizer.ggml.add_bos_token=bool:true", f"my.seed=int:{2**40}"]
    edit(file, override_kv=overrides)
    (direct,) = hf2gguf(model, tmp_path / "direct.gguf", model_name="Tiny", override_kv=overrides).paths
    assert direct.read_bytes() == file.read_bytes()
    fields = [gguf.GGUFReader(file).fields[each.partition("=")[0]] for each in overrides]
    assert [(each.types[0], each.contents()) for each in fields] == [
        (Kind.FLOAT32, 5000),
        (Kind.FLOAT32, 1),
        (Kind.INT32, -3),
        (Kind.BOOL, True),
        (Kind.UINT64, 2**40),
    ]
    assert np.isfinite(runtime_logits(file, tokens())).all()


def test_a_key_keeps_its_width_until_it_is_removed(tmp_path):
    path = write_gguf(tmp_path / "in.gguf", {"a": (Kind.UINT8, 1)})
    assert edit(path, override_kv="a=int:255").changes[0].new_type == "UINT8"
    assert "from UINT8 to STRING" in edit(path, remove_key="a", override_kv="a=str:x").warnings[0]


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--override-kv", "general.name=New", "KEY=TYPE:VALUE"),
        ("--override-kv", "a=int:1.5", "whole number"),
        ("--override-kv", "a=bool:yes", "true or false"),
        ("--override-kv", "a=float:nan", "finite"),
        ("--override-kv", "a=float:1e60", "does not fit"),
        ("--override-kv", "deepseek2.context_length=int:-1", "does not fit UINT32"),
        ("--override-kv", "deepseek2.rope.freq_base=float:1e60", "does not fit FLOAT32"),
        ("--override-kv", "deepseek2.context_length=str:8", "is UINT32"),
        ("--override-kv", "tokenizer.ggml.eom_token_id=str:</s>", "as UINT32"),
        ("--override-kv", "tokenizer.ggml.tokens=str:a", "ARRAY[STRING]"),
        ("--override-kv", "tokenizer.ggml.eot_token_id=int:99999", "counted from 0"),
        ("--override-kv", "general.alignment=int:64", "laid out"),
        ("--override-kv", "split.count=int:2", "laid out"),
        ("--remove-key", "general.architecture", "laid out"),
        ("--remove-key", "tokenizer.ggml.tokens", "cannot be removed"),
        ("--threads", "1", "no change is asked for"),
    ],
)
def test_a_bad_value_changes_nothing(option, value, cause, file):
    before = contents(file.parent)
    done = run(file, option, value, command="edit")
    assert done.returncode == USAGE
    assert cause in done.stderr
    assert contents(file.parent) == before


def test_a_risky_change_is_warned_of(file, tmp_path):
    (tmp_path / "bad.jinja").write_text("{% for %}")
    before = file.read_bytes()
    for options, cause in [
        ({"chat_template": tmp_path / "bad.jinja"}, "does not render"),
        ({"override_kv": "deepseek2.block_count=int:1"}, "describes the tensors"),
        ({"remove_key": "deepseek2.expert_gating_func"}, "default of its own"),
        ({"remove_key": "tokenizer.ggml.eos_token_id"}, "arbitrary token"),
    ]:
        assert cause in " ".join(edit(file, dry_run=True, **options).warnings)
        with pytest.raises(InputError, match=cause):
            edit(file, strict=True, **options)
    assert file.read_bytes() == before


def test_the_old_file_survives_a_full_disk_and_a_kill(file, monkeypatch):
    def fail():
        raise OSError(28, "No space left on device")

    before, tensors = file.read_bytes(), read_raw_tensors(file)
    with monkeypatch.context() as patch:
        before_writing_piece(patch, 30, fail)
        assert run(file, "--model-name", "New", command="edit").returncode == IO_FAILURE
    assert file.read_bytes() == before
    script = "import convert, os, pathlib, sys; pathlib.Path.replace = lambda *_: os._exit(9); "
    script += "convert.edit(sys.argv[1], model_name='New')"
    assert run_program([sys.executable, "-c", script, file], env=ENVIRONMENT).returncode == 9
    assert file.read_bytes() == before
    assert "resuming" in edit(file, model_name="New").notes[0]
    assert (read_keys(file)["general.name"], read_raw_tensors(file)) == ("New", tensors)
    assert list(file.parent.iterdir()) == [file]


def test_the_mode_and_a_link_are_kept(file, tmp_path):
    file.chmod(0o440)
    (link := tmp_path / "link.gguf").symlink_to(file)
    edit(link, model_name="New")
    assert link.is_symlink()
    assert (read_keys(file)["general.name"], file.stat().st_mode & 0o777) == ("New", 0o440)


def test_a_blob_of_the_hubs_cache_is_left_alone(file, tmp_path):
    before = file.read_bytes()
    (tmp_path / "blobs").mkdir()
    blob = file.rename(tmp_path / "blobs" / ("ab" * 32))
    file.symlink_to(blob)
    edit(file, model_name="New")
    assert (read_keys(file)["general.name"], blob.read_bytes()) == ("New", before)
    with pytest.raises(UsageError, match="cache"):
        edit(blob, model_name="New")


def test_bytes_after_the_tensors_are_not_lost(file):
    file.write_bytes(file.read_bytes() + b"a signature")
    with pytest.raises(InputError, match="11 bytes after"):
        edit(file, model_name="New")
