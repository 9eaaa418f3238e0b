"""The built package works outside the checkout, with only its declared dependencies."""

import os
import shutil
import subprocess
import sys

from tests.support.command import convert
from tests.support.real import ROOT


def test_a_wheel_converts_without_torch(model, tmp_path):
    source, environment = tmp_path / "source", tmp_path / "environment"
    for package in ("arch", "convert", "tokenizer"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

    def call(*command):
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "wheels", source)
    call(sys.executable, "-m", "venv", "--without-pip", environment)
    pip = (sys.executable, "-m", "pip", "--python", environment / "bin" / "python")
    call(*pip, "install", "--no-compile", *(tmp_path / "wheels").iterdir())
    shutil.rmtree(source)
    call(environment / "bin" / "moe2gguf", "hf2gguf", model, "--outfile", "installed.gguf", "--model-name", "Tiny")

    assert "torch" not in call(*pip, "list")
    assert (tmp_path / "installed.gguf").read_bytes() == convert(model).read_bytes()
