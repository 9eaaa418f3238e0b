"""The branches for macOS, Windows and network file systems, against stand-ins that behave as their manuals say."""

import errno
import fcntl
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from convert import fileio, hf2gguf, release
from tests.support.command import IO_FAILURE, run
from tests.support.interrupting import clean_run, command, contents, interrupt

F_FULLFSYNC = 51


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


def name_of(descriptor):
    return Path(f"/proc/self/fd/{descriptor}").readlink().name


@pytest.fixture
def expected(model, tmp_path):
    return clean_run(model, tmp_path / "clean")


@pytest.fixture
def macos(expected, monkeypatch):
    """fsync(2): data reaches the drive and may stay in its cache; only F_FULLFSYNC flushes that."""
    calls = SimpleNamespace(weak=[], full=[])
    monkeypatch.setattr(fileio, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, request: calls.full.append((name_of(descriptor), request)))
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.weak.append(name_of(descriptor)))
    for missing in ("posix_fallocate", "sched_getaffinity"):
        monkeypatch.delattr(os, missing)
    return calls


def test_macos_flushes_the_drive(macos, expected, model, tmp_path):
    assert clean_run(model, tmp_path / "output") == expected
    assert macos.weak == []
    assert macos.full[-3:] == [("00001.part", F_FULLFSYNC), ("journal", F_FULLFSYNC), ("output", F_FULLFSYNC)]


def test_macos_on_a_share_without_full_sync(macos, expected, model, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "fcntl", failing(errno.ENOTSUP))
    assert clean_run(model, tmp_path / "output") == expected
    assert macos.weak[-3:] == ["00001.part", "journal", "output"]


def test_macos_reports_a_failed_flush(macos, model, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "fcntl", failing(errno.EIO))
    assert run(*command(model, tmp_path / "output")).returncode == IO_FAILURE


@pytest.fixture
def windows(expected, monkeypatch):
    """stat gives the time of creation as st_ctime, and fstat that of the last change. An open file can be neither
    removed nor renamed, a folder cannot be opened, and there is no positioned I/O."""
    real = SimpleNamespace(fstat=os.fstat, open=os.open, unlink=os.unlink, replace=os.replace)

    def fstat(descriptor):
        status = real.fstat(descriptor)
        fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return SimpleNamespace(**fields | {"st_ctime_ns": status.st_ctime_ns + 10**9})

    def open_(path, flags, *arguments, **options):
        if Path(path).is_dir() and flags == os.O_RDONLY and arguments:  # as fileio opens; shutil passes no mode
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real.open(path, flags, *arguments, **options)

    def unless_open(call):
        def guarded(*paths, **options):
            opened = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
            if opened.intersection(map(os.path.realpath, paths)):
                raise PermissionError(errno.EACCES, "The file is being used by another process", str(paths[0]))
            return call(*paths, **options)

        return guarded

    def locking(descriptor, mode, count):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PermissionError(errno.EACCES, "Permission denied") from None

    monkeypatch.setattr(fileio, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(locking=locking, LK_NBLCK=2))
    stand_ins = {
        "fstat": fstat,
        "open": open_,
        "unlink": unless_open(real.unlink),
        "replace": unless_open(real.replace),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(os, name, stand_in)
    for missing in ("preadv", "pwrite", "posix_fallocate", "sched_getaffinity"):
        monkeypatch.delattr(os, missing)
    yield
    monkeypatch.undo()  # before pytest removes its folders


def test_windows_converts_resumes_and_tidies_up(windows, expected, model, tmp_path):
    arguments = command(model, tmp_path / "output")
    interrupt(arguments)
    assert "resuming" in run(*arguments).stderr
    assert contents(tmp_path / "output") == expected
    release(model, tmp_path / "release", types="bf16")
    assert not list(tmp_path.rglob("*.partial"))


def test_windows_turns_a_second_run_away(windows, model, tmp_path):
    rivals = []
    hf2gguf(model, tmp_path / "out.gguf", progress=lambda *_: rivals.append(run(*command(model, tmp_path)).stderr))
    assert "another run is writing" in rivals[0]


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(number, expected, model, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(number))
    assert run(*command(model, tmp_path / "output")).stderr.count("note: the output's file system has no locks") == 1
    assert contents(tmp_path / "output") == expected
    assert any("no locks" in note for note in release(model, tmp_path / "release", types="bf16").notes)
