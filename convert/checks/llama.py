"""Real llama.cpp, in a process of its own."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from convert.arrays import F32, Array, Scratch, as_bytes
from convert.errors import InputError, StorageError, UsageError

_CAUSE = re.compile(r"error loading|: failed to|GGML_ASSERT|fatal error")
_KILLED = -9
# llama-server's flags that change what a model computes: the field of llama_context_params, and its value.
_PARAMETERS: dict[str, tuple[str, Callable[[str], object]]] = {
    "--yarn-beta-fast": ("yarn_beta_fast", float),
    "--yarn-beta-slow": ("yarn_beta_slow", float),
    "--yarn-attn-factor": ("yarn_attn_factor", float),
    "--yarn-ext-factor": ("yarn_ext_factor", float),
    "--yarn-orig-ctx": ("yarn_orig_ctx", int),
    "--rope-freq-base": ("rope_freq_base", float),
    "--rope-freq-scale": ("rope_freq_scale", float),
    "--flash-attn": ("flash_attn_type", {"auto": -1, "off": 0, "on": 1}.__getitem__),
}
_MET_ANYWAY = ("--parallel", "--ctx-size")  # one sequence runs, in a context as long as its text


class LoadError(Exception):
    """llama.cpp cannot run the file. The message is its reason."""


class Llama:
    def __init__(self, process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
        self._process, self._log = process, log
        self._requests: Any = process.stdin
        self._answers: Any = process.stdout
        self._scratch = Scratch()
        self.bos: int | None = None  # if llama.cpp puts it before each text

    def tokenize(self, text: str, parse_special: bool = False) -> list[int]:
        ids: list[int] = self.ask({"text": text, "parse_special": parse_special})
        return ids

    def logits(self, ids: list[int], first: int = 0) -> Array:
        """Of the positions from `first` on. The next call overwrites them."""
        self._scratch.release()
        logits = self._scratch.empty(self.ask({"ids": ids, "first": first}), F32)
        if self._answers.readinto(as_bytes(logits)) != logits.nbytes:
            raise self._failure()
        return logits

    def ask(self, request: dict[str, Any]) -> Any:
        with suppress(BrokenPipeError):
            self._requests.write(json.dumps(request).encode() + b"\n")
            self._requests.flush()
        if not (line := self._answers.readline()):
            raise self._failure()
        return json.loads(line)

    def _failure(self) -> Exception:
        code = self._process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        if "Traceback (most recent call last):" in lines:
            return UsageError(f"llama-cpp-python does not work ({lines[-1]:.300}). Install it again.")
        if code == _KILLED:
            return StorageError("llama.cpp was killed, as happens when memory runs out. Free some, and run again.")
        causes = [line.strip() for line in lines if _CAUSE.search(line)]
        return LoadError(f"{causes[0]:.300}" if causes else f"it ended with code {code}, and gave no reason")


def _parameters(flags: Sequence[str]) -> dict[str, object]:
    parameters = {}
    for flag, value in zip(flags[::2], flags[1::2], strict=False):
        if flag in _PARAMETERS:
            field, parse = _PARAMETERS[flag]
            parameters[field] = parse(value)
        elif flag not in _MET_ANYWAY:
            raise InputError(f"this model needs {flag}, which cannot be applied here. Use llama-perplexity with it.")
    return parameters


@contextmanager
def running(
    path: Path, context: int, threads: int = 1, flags: Sequence[str] = (), *, is_exact: bool = False
) -> Iterator[Llama]:
    """With a `context` of 0, only the tokenizer is loaded. `is_exact` asks for an F32 cache and plain attention."""
    settings = {"model": str(path), "context": context, "threads": threads, "is_exact": is_exact}
    settings["parameters"] = _parameters(flags)
    # -P keeps the current folder, which may be a checkpoint's, off the import path.
    command = [sys.executable, "-P", str(Path(__file__).with_name("llama_process.py"))]
    with tempfile.TemporaryFile() as log:
        # Threads that spin while they wait lose most of their time beside one busy process.
        environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment)
        try:
            llama = Llama(process, log)
            llama.bos = llama.ask(settings)
            yield llama
        finally:
            process.kill()
            process.communicate()
