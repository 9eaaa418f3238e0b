"""Wherever a command is killed, the same command leaves the files of an undisturbed run, and no others."""

import itertools
import shutil

import pytest

from convert import hf2gguf
from fixtures.adapters import write_adapter
from tests.support.command import run
from tests.support.interrupting import Killed, killed_at

COMMANDS = {
    "hf2gguf": "../model --outfile out.gguf --split-max-size 2M",
    "gguf2gguf": "in.gguf --outfile out.gguf --outtype q8_0",
    "edit": "in.gguf --model-name Other",
    "experts": "fuse ../model out",
    "lora-merge": "--adapter ../adapter --adapter ../adapter=2 --output out",
    "lora2gguf": "../adapter --base ../model --outfile out.gguf",
    "hf2npz": "../model --outfile out.npz",
}


def tree(folder):
    return {path.relative_to(folder): path.is_file() and path.stat().st_size for path in folder.rglob("*")}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_kill_at_each_renaming_or_removal(command, model, tmp_path, monkeypatch):
    write_adapter(model, tmp_path / "adapter", target_modules=["o_proj"])
    hf2gguf(model, tmp_path / "start" / "in.gguf")
    arguments = COMMANDS[command].split()
    monkeypatch.chdir(shutil.copytree(tmp_path / "start", tmp_path / "undisturbed"))
    assert run(*arguments, command=command).returncode == 0

    for number in itertools.count():
        folder = shutil.copytree(tmp_path / "start", tmp_path / str(number))
        monkeypatch.chdir(folder)
        try:
            with killed_at(number, counting=("replace", "unlink", "rmdir")):
                run(*arguments, command=command)
            break
        except Killed:
            run(*arguments, command=command)
        assert tree(folder) == tree(tmp_path / "undisturbed"), number
    assert number >= 3
