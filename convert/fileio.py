"""Positioned I/O, syncing, locking and scratch folders: all that differs between operating systems.

No two threads share a descriptor, so where `pread` and `pwrite` are missing a seek does as well.
"""

import errno
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path

# How file systems say that they lack a call. 524 is Linux's ENOTSUPP, which NFS lets out.
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY, 524)
_SCRATCH_PREFIX = "moe2gguf-scratch-"


def user_path(path: str | Path) -> Path:
    """With `~` expanded where it names a home. Path.expanduser raises where it does not."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def valid_utf8(text: str) -> str:
    """With `?` for each lone surrogate, which is how Python holds a byte of a file's name that is not UTF-8."""
    return text.encode(errors="replace").decode()


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    """An open descriptor. Errors inside the block that name no file get this one's name."""
    descriptor = os.open(path, flags | getattr(os, "O_BINARY", 0), 0o666)
    try:
        yield descriptor
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        os.close(descriptor)


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Fill `buffer`, and return how much was read: less only at the end of the file."""
    filled = 0
    while filled < len(buffer) and (count := _read_some(descriptor, buffer[filled:], offset + filled)):
        filled += count
    return filled


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    written = 0
    while written < len(data):
        count = _write_some(descriptor, data[written:], offset + written)
        if not count:
            raise OSError(errno.EIO, "The file accepts no more data")
        written += count


def _read_some(descriptor: int, buffer: memoryview, offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [buffer], offset)
    os.lseek(descriptor, offset, os.SEEK_SET)
    data = os.read(descriptor, len(buffer))
    buffer[: len(data)] = data
    return len(data)


def _write_some(descriptor: int, data: memoryview, offset: int) -> int:
    if hasattr(os, "pwrite"):
        return os.pwrite(descriptor, data, offset)
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.write(descriptor, data)


def reserve(descriptor: int, offset: int, length: int) -> bool:
    """Allocate space ahead of the writes, which makes them faster. Return whether that worked."""
    with suppress(AttributeError, OSError):
        os.posix_fallocate(descriptor, offset, length)
        return True
    return False


def will_need(descriptor: int, offset: int, length: int) -> None:
    """Start reading into the page cache, where the system takes such advice."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def allocated_size(path: Path) -> int:
    status = path.stat()
    return min(status.st_size, getattr(status, "st_blocks", status.st_size) * 512)


def sync(descriptor: int) -> None:
    """Bring a file's data to the disk itself. On macOS, fsync leaves it in the drive's cache."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # as on some network file systems, where fsync is all there is
                raise
    os.fsync(descriptor)


def sync_file(path: Path) -> None:
    with opened(path, os.O_WRONLY) as descriptor:
        sync(descriptor)


def sync_folder(path: Path) -> None:
    """Make renames and new names durable, where the system can."""
    with suppress(OSError), opened(path, os.O_RDONLY) as descriptor:
        sync(descriptor)


class Lock(Enum):
    TAKEN = auto()
    BUSY = auto()
    UNSUPPORTED = auto()


def try_lock(descriptor: int) -> Lock:
    """Take a lock that ends with the descriptor, and so with a killed process."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return Lock.BUSY
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return Lock.UNSUPPORTED
    return Lock.TAKEN


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A temporary folder. It is locked while in use, so that a later run can tell one that a kill has left."""
    parent = parent or Path(tempfile.gettempdir())
    for mark in parent.glob(f"{_SCRATCH_PREFIX}*/in-use"):
        with suppress(OSError), opened(mark, os.O_RDWR) as descriptor:
            if try_lock(descriptor) is Lock.TAKEN:
                shutil.rmtree(mark.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=parent, ignore_cleanup_errors=True) as name,
        opened(Path(name, "new"), os.O_RDWR | os.O_CREAT) as descriptor,
    ):
        if try_lock(descriptor) is Lock.TAKEN:  # only then may others look at it
            with suppress(OSError):  # Windows cannot rename an open file
                Path(name, "new").rename(Path(name, "in-use"))
        yield Path(name)
