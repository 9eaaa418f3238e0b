"""A first run has another process compile the I-quants."""

import subprocess
import sys

import pytest
from gguf import GGMLQuantizationType as Type

from convert.kernels import compiling
from tests.support.command import ENVIRONMENT

FIRST_RUN = """
import numpy as np
from gguf import GGMLQuantizationType as Type
from convert.arrays import Scratch
from convert.kernels.blocks import i_quants, k_quants
from convert.kernels.compiling import compile_side_by_side
from convert.kernels.encode import encode

compile_side_by_side({Type.Q4_K, Type.IQ2_S}, threads=2)
encode(np.ones((4, 512), np.float32), Type.IQ2_S, Scratch(), np.ones(512, np.float32))
print(*(len(each.quantise.stats.cache_misses) for each in (k_quants, i_quants)))
"""


@pytest.fixture
def attempts(monkeypatch):
    """The commands that it tries to start in a first run, none of which can be started."""
    commands = []

    def refuse(command, **_):
        commands.append(command)
        raise BlockingIOError

    monkeypatch.setattr(compiling, "awaits_caching", lambda _: True)
    monkeypatch.setattr(subprocess, "Popen", refuse)
    return commands


def test_the_first_run_finds_the_i_quants_compiled(tmp_path):
    (tmp_path / "numba.py").write_text("raise SystemExit")  # as a checkpoint's folder may hold
    environment = ENVIRONMENT | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-P", "-c", FIRST_RUN]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["1", "0"]


def test_a_process_that_cannot_start_is_done_without(attempts):
    compiling.compile_side_by_side({Type.Q4_K, Type.IQ2_S}, threads=2)
    assert len(attempts) == 1


@pytest.mark.parametrize(("types", "threads"), [({Type.Q4_K, Type.IQ4_XS}, 2), ({Type.Q4_K, Type.IQ2_S}, 1)])
def test_one_kernel_or_one_thread_starts_none(attempts, types, threads):
    compiling.compile_side_by_side(types, threads)
    assert not attempts
