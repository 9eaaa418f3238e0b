"""A first run has another process compile the I-quants."""

import subprocess

import pytest
from gguf import GGMLQuantizationType as Type

from convert.kernels import compiling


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


def test_a_process_that_cannot_start_is_done_without(attempts):
    compiling.compile_side_by_side({Type.Q4_K, Type.IQ2_S}, threads=2)
    assert len(attempts) == 1


@pytest.mark.parametrize(("types", "threads"), [({Type.Q4_K, Type.IQ4_XS}, 2), ({Type.Q4_K, Type.IQ2_S}, 1)])
def test_one_kernel_or_one_thread_starts_none(attempts, types, threads):
    compiling.compile_side_by_side(types, threads)
    assert not attempts
