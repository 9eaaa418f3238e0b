"""Partial work outlives whatever happens to a shard's name, mode or times, and no change to the bytes that it used."""

import os
import shutil

import pytest

from convert import InputError, hf2gguf
from fixtures.edit import editing_tensors, load_tensors, save_tensors
from tests.support.command import convert, run
from tests.support.interrupting import before_writing_piece, clean_run, command, contents, interrupt

SHARD = "model.safetensors"
FIRST_USED = "model.embed_tokens.weight"
USED_LATER = "model.layers.2.mlp.experts.11.down_proj.weight"


def move_away_and_back(shard):
    shard.rename(shard.with_name("away")).rename(shard)


def replace_with_a_copy(shard):
    shutil.copyfile(shard, shard.with_name("copy")).replace(shard)


def replace_with_a_link(shard):
    shard.symlink_to(shard.rename(shard.parent.parent / "elsewhere"))


def change_one_value(name, position):
    def change(shard):
        before = shard.stat()
        with editing_tensors(shard.parent) as tensors:
            tensors[name].view(-1)[position] += 1
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))

    return change


SAME_TIME = {
    "chmod": lambda shard: shard.chmod(0o400),
    "link": lambda shard: os.link(shard, shard.parent.parent / "link"),
    "move": move_away_and_back,
}
HARMLESS = {
    **SAME_TIME,
    "touch": lambda shard: os.utime(shard, (1, 1)),
    "copy": replace_with_a_copy,
    "symlink": replace_with_a_link,
    "another split": lambda shard: save_tensors(shard.parent, load_tensors(shard.parent), shards=3),
    "a weight that was not used yet": change_one_value(USED_LATER, -1),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_work_is_kept(name, model, tmp_path):
    arguments = command(model, tmp_path / "output")
    interrupt(arguments)
    HARMLESS[name](model / SHARD)
    errors = run(*arguments).stderr
    assert "resuming" in errors
    assert ": 0 B of" not in errors
    assert contents(tmp_path / "output") == clean_run(model, tmp_path / "clean")


@pytest.mark.parametrize(
    ("name", "position"),
    [
        (FIRST_USED, 0),
        (FIRST_USED, 31_337),
        ("model.layers.0.self_attn.kv_b_proj.weight", -1),
        ("model.norm.weight", 7),
    ],
)
def test_one_changed_value_starts_afresh(name, position, model, tmp_path):
    arguments = command(model, tmp_path / "output", "--outtype", "q8_0")
    interrupt(arguments)
    change_one_value(name, position)(model / SHARD)
    assert "starting afresh: an interrupted run cannot be continued, as weights" in run(*arguments).stderr
    assert contents(tmp_path / "output") == clean_run(model, tmp_path / "clean", "--outtype", "q8_0")


def test_the_weights_are_read_again_only_after_a_touch(model, tmp_path):
    arguments = command(model, tmp_path / "output")
    interrupt(arguments)
    os.utime(model / SHARD, (1, 1))
    assert "to see that they are the same" in interrupt(arguments).stderr
    errors = run(*arguments).stderr
    assert ("resuming" in errors, "to see that they are the same" in errors) == (True, False)


def test_a_moved_folder_and_another_job(model, tmp_path):
    interrupt(("fuse", model, tmp_path / "fused"), command="experts")
    (tmp_path / "disk").mkdir()
    moved = shutil.copytree(model, tmp_path / "disk" / "model", copy_function=shutil.copyfile)
    assert "resuming" in run("fuse", moved, tmp_path / "fused", command="experts").stderr
    run("fuse", model, tmp_path / "clean", command="experts")
    assert contents(tmp_path / "fused") == contents(tmp_path / "clean")


@pytest.mark.parametrize("name", SAME_TIME)
def test_the_run_goes_on(name, model, monkeypatch):
    expected = convert(model).read_bytes()
    before_writing_piece(monkeypatch, 60, lambda: SAME_TIME[name](model / SHARD))
    assert convert(model, "--threads", 1).read_bytes() == expected


def test_a_change_during_the_run_that_keeps_size_and_time(model, tmp_path, monkeypatch):
    before_writing_piece(monkeypatch, 60, lambda: change_one_value(FIRST_USED, 5)(model / SHARD))
    with pytest.raises(InputError, match="changed during the run"):
        hf2gguf(model, tmp_path / "out.gguf", threads=1)
    assert not (tmp_path / "out.gguf").exists()


@pytest.mark.parametrize("name", ["touch", "moved away"])
def test_a_run_that_has_to_stop_keeps_its_work(name, model, tmp_path, monkeypatch):
    arguments, shard = command(model, tmp_path / "output", "--threads", 1), model / SHARD
    interrupt(arguments)
    with monkeypatch.context() as patch:
        action = HARMLESS.get(name, lambda shard: shard.rename(tmp_path / "away"))
        before_writing_piece(patch, 5, lambda: action(shard))
        assert "changed during the run" in run(*arguments).stderr
    if not shard.exists():
        (tmp_path / "away").rename(shard)
    assert "resuming" in run(*arguments).stderr
    assert contents(tmp_path / "output") == clean_run(model, tmp_path / "clean")
