"""The command line, as a user runs it."""

import io
import os
import re
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from convert.cli import main
from tests.support.real import ROOT
from tests.support.waiting import run_program

COMMAND = [sys.executable, "-m", "convert", "hf2gguf"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}
USAGE, BAD_INPUT, IO_FAILURE = 2, 3, 4


def without_waits(messages):
    """Those lines depend on the clock."""
    return re.sub(r"^working: .*\n", "", messages, flags=re.MULTILINE)


def run(*arguments, command="hf2gguf"):
    """A command in this process, which is quick. A traceback fails the test by itself."""
    out, err = io.StringIO(), io.StringIO()
    argv = ["moe2gguf", command, *map(str, arguments)]
    with (
        mock.patch("sys.argv", argv),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as exit_,
    ):
        main()
    return subprocess.CompletedProcess(argv, exit_.value.code, out.getvalue(), without_waits(err.getvalue()))


def run_process(*arguments, env=None, **options):
    command = [*COMMAND, *map(str, arguments)]
    done = run_program(command, env=ENVIRONMENT | (env or {}), capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr, done.stderr
    done.stderr = without_waits(done.stderr)
    return done


def convert(folder, *options, name="out.gguf"):
    """Convert to a file beside `folder`, under a fixed model name, and return its path."""
    path = folder.parent / name
    done = run(folder, "--outfile", path, "--model-name", "Tiny", *options)
    assert done.returncode == 0, done.stderr
    return path


def refusal(folder, *options, code=BAD_INPUT):
    """The message of a run that must fail and leave nothing behind."""
    before = set(folder.parent.rglob("*"))
    done = run(folder, "--outfile", folder.parent / "refused.gguf", *options)
    assert done.returncode == code, done.stderr
    assert set(folder.parent.rglob("*")) == before
    return done.stderr[done.stderr.index("error: ") :]
