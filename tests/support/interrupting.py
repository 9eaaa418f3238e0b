"""Conversions that are stopped at a chosen chunk."""

import errno
import itertools
import os
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from convert import fileio
from convert.write.writer import Queue
from tests.support.command import run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def command(model, folder, *options):
    return model, "--outfile", folder / "out.gguf", "--model-name", "Tiny", *options


def clean_run(model, folder, *options):
    assert run(*command(model, folder, *options)).returncode == 0
    return contents(folder)


def before_writing_piece(patch, number, action):
    """Chunks are counted in file order, so it is the same one however the threads are scheduled."""
    take, write_at = Queue.take, fileio.write_at
    lock, taken, own = threading.Lock(), itertools.count(1), threading.local()

    def counting(queue):
        with lock:
            own.number = next(taken)
            return take(queue)

    def writing(*arguments):
        if getattr(own, "number", None) == number:
            action()
        write_at(*arguments)

    patch.setattr(Queue, "take", counting)
    patch.setattr(fileio, "write_at", writing)


def interrupt(arguments, error=None, command="hf2gguf"):
    """Run the command until `error` strikes one write."""

    def fail():
        raise error or OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        before_writing_piece(patch, 60, fail)
        return run(*arguments, command=command)


class Killed(BaseException):
    pass


@contextmanager
def killed_at(number, counting=("replace",)):
    """Nothing is renamed or removed from that call on, as after SIGKILL."""
    calls = []

    def guarded(name, call):
        def wrapper(path, *arguments, **options):
            if name in counting:
                calls.append(path)
            if len(calls) > number:
                raise Killed
            return call(path, *arguments, **options)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(Path, name, guarded(name, getattr(Path, name)))
        yield
