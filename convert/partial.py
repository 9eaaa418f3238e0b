"""The locked folder `OUTPUT.partial`, in which an output grows until it is whole, and the space for it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from convert import fileio
from convert.errors import StorageError, UsageError
from convert.remarks import Remarks
from convert.units import format_size

GROWING_FOLDER = "folder"  # an output that is itself a folder
WORKERS_FOLDER = "workshop"  # where other machines write
STATES_FOLDER = "states"  # of the layer pass that rounds with error feedback


@contextmanager
def whole_file(path: Path, remarks: Remarks | None = None) -> Iterator[Path]:
    """A path to write to, which becomes `path` if the block ends well. It cannot be resumed."""
    with locked_folder(path, remarks) as held:
        held.is_kept = False
        os.ftruncate(held.descriptor, 0)
        part = held.folder / "whole.part"
        yield part
        fileio.sync_file(part)
        part.replace(path)
        fileio.sync_folder(path.parent)


def write_if_changed(path: Path, contents: bytes) -> None:
    if not path.is_file() or path.read_bytes() != contents:
        with whole_file(path) as part:
            part.write_bytes(contents)
    discard_partial(path)


def discard_partial(output: Path) -> None:
    """Remove what a killed run has left beside an output that is finished. A run that is under way keeps its own."""
    if partial_folder(output).is_dir():
        with suppress(StorageError, OSError), locked_folder(output, None) as held:
            held.is_kept = False


def require_new_folder(folder: Path) -> Path:
    folder = fileio.user_path(folder).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        discard_partial(folder)
        raise UsageError(f"{folder} exists and is not an empty folder. Choose a new one, or remove it.")
    if folder == Path.cwd() or folder.is_mount():  # the result takes its place in one rename
        raise UsageError(f"{folder} is the current folder or a mount point. Name a new folder inside it.")
    return folder


def require_space(folder: Path, output: Path | str, needed: int, advice: str = "write the output elsewhere") -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise StorageError(
            f"too little disk space for {output}: {format_size(needed)} ({needed:,} bytes) needed, "
            f"{format_size(free)} ({free:,} bytes) free. Free some, or {advice}."
        )


def holds_work(folder: Path) -> bool:
    """Whether a partial folder has anything that a later run could resume."""
    return any(path.name not in ("journal", "whole.part") for path in folder.glob("*"))


def partial_folder(output: Path) -> Path:
    return output.with_name(f"{output.name}.partial")


@contextmanager
def exclusive(folder: Path, remarks: Remarks) -> Iterator[None]:
    """Keep other runs out of a folder of outputs."""
    with locked_folder(folder / ".lock", remarks) as held:
        held.is_kept = False
        yield


@dataclass
class HeldFolder:
    folder: Path
    descriptor: int  # of its journal
    is_kept: bool = True  # when the lock ends


@contextmanager
def locked_folder(output: Path, remarks: Remarks | None) -> Iterator[HeldFolder]:
    """The staging folder of an output."""
    folder = partial_folder(output)
    folder.mkdir(parents=True, exist_ok=True)
    # Elsewhere the journal goes while it is still locked, but Windows cannot remove an open file.
    with ExitStack() as after_closing, fileio.opened(folder / "journal", os.O_RDWR | os.O_CREAT) as descriptor:
        lock = fileio.try_lock(descriptor)
        # With no links, it is the journal of a run that was just ending.
        if lock is fileio.Lock.BUSY or not os.fstat(descriptor).st_nlink:
            raise StorageError(f"another run is writing {output}. Wait for it, or write the output elsewhere.")
        if lock is fileio.Lock.UNSUPPORTED and remarks:
            remarks.note("the output's file system has no locks, so take care that no second run writes the same file")
        held = HeldFolder(folder, descriptor)
        try:
            yield held
        finally:
            if not held.is_kept:
                remove_parts(folder)
                after_closing.callback(_remove_if_empty, folder)  # last: NFS keeps a stand-in for an open file
                if not _remove_journal(folder):
                    after_closing.callback(_remove_journal, folder)


def remove_parts(folder: Path) -> None:
    for part in folder.glob("*.part"):
        part.unlink()
    for name in (GROWING_FOLDER, WORKERS_FOLDER, STATES_FOLDER):
        shutil.rmtree(folder / name, ignore_errors=True)


def _remove_journal(folder: Path) -> bool:
    with suppress(OSError):
        (folder / "journal").unlink()
        return True
    return False


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
