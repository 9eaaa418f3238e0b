"""Real llama.cpp, in a process of its own."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from convert.arrays import F32, Array, as_bytes
from convert.errors import StorageError, UsageError

_CAUSE = re.compile(r"error loading|: failed to|GGML_ASSERT|fatal error")
_KILLED = -9


class LoadError(Exception):
    """llama.cpp cannot run the file. The message is its reason."""


class Llama:
    def __init__(self, process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
        self._process, self._log = process, log
        self._requests: Any = process.stdin
        self._answers: Any = process.stdout
        self.bos: int | None = None  # if llama.cpp puts it before each text

    def tokenize(self, text: str, parse_special: bool = False) -> list[int]:
        ids: list[int] = self.ask({"text": text, "parse_special": parse_special})
        return ids

    def logits(self, ids: list[int], first: int = 0) -> Array:
        """Of the positions from `first` on."""
        logits = np.empty(self.ask({"ids": ids, "first": first}), F32)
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


@contextmanager
def running(path: Path, context: int, threads: int = 1, *, is_exact: bool = False) -> Iterator[Llama]:
    """With a `context` of 0, only the tokenizer is loaded. `is_exact` asks for an F32 cache and plain attention."""
    # -P keeps the current folder, which may be a checkpoint's, off the import path.
    command = [sys.executable, "-P", str(Path(__file__).with_name("llama_process.py"))]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        try:
            llama = Llama(process, log)
            llama.bos = llama.ask({"model": str(path), "context": context, "threads": threads, "is_exact": is_exact})
            yield llama
        finally:
            process.kill()
            process.communicate()
