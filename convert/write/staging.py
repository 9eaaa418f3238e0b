"""The folder `<output>.partial`, where files grow until all are complete.

It holds the journal, whose lock keeps other runs out, and one part per file. A part gets its header last,
so an unfinished one is never a GGUF file.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from convert import fileio
from convert.errors import InputError, StorageError
from convert.plan.model import Plan, PlannedFile
from convert.remarks import Remarks
from convert.units import format_size
from convert.write.journal import Journal, Progress

_GROWING_FOLDER = "folder"
_WORKSHOP = "workshop"


class Staging:
    def __init__(self, plan: Plan, folder: Path, journal: Journal, remarks: Remarks) -> None:
        self.plan = plan
        self.folder = folder
        self.workshop = folder / _WORKSHOP  # where other machines write
        self.parts = [folder / f"{number + 1:05}.part" for number in range(len(plan.files))]
        # An output that is a folder grows under its own names, and appears in one rename.
        self._is_folder = plan.path in plan.files[0].path.parents
        if self._is_folder:
            self.parts = [folder / _GROWING_FOLDER / file.path.relative_to(plan.path) for file in plan.files]
        self.progress = Progress()
        self._journal = journal
        self._remarks = remarks
        self._warning = ""
        self._data_sizes = [sum(tensor.size for tensor in file.tensors) for file in plan.files]
        self.total = sum(self._data_sizes)

    def resume_or_begin(self) -> None:
        recorded = self._journal.read()
        if recorded is not None and self._parts_hold(recorded):
            self.progress = recorded
            self._remarks.note(
                f"resuming an interrupted run: {format_size(recorded.done)} of {format_size(self.total)} done"
            )
            if recorded.warning:
                self.warn(recorded.warning)
            return
        if self._journal.size:
            cause = "its files are damaged" if recorded else "the source, the options or the version changed"
            self._remarks.note(f"starting afresh: an interrupted run cannot be continued, as {cause}")
        self._journal.clear()  # first, so that it never vouches for parts that are gone
        _remove_parts(self.folder)
        for part in self.parts:
            part.parent.mkdir(parents=True, exist_ok=True)
            part.touch()
        fileio.sync_folder(self.parts[0].parent)
        self._journal.begin()

    def warn(self, text: str) -> None:
        """Report the first warning that the weights raise. The journal keeps it for a resumed run."""
        if self.plan.is_strict:
            raise InputError(f"--strict refuses this warning: {text}.")
        if not self._warning:
            self._warning = text
            self._remarks.warn(text)

    def missing_space(self) -> int:
        return 0 if self.progress.complete else self.plan.size - sum(map(fileio.allocated_size, self.parts))

    def adopt(self, number: int, finished: Path) -> None:
        """Take a file from the workshop as a part. The journal then keeps any warning, and nothing else."""
        self._advance(Progress(warning=self._warning))
        finished.replace(self.parts[number])

    def record(self, done: int) -> None:
        """Make the first `done` bytes of tensor data durable, and only then say so in the journal."""
        if done <= self.progress.done:
            return
        start = 0
        for part, size in zip(self.parts, self._data_sizes, strict=True):
            if start < done and start + size > self.progress.done:
                fileio.sync_file(part)
            start += size
        self._advance(Progress(done, warning=self._warning))

    def publish(self) -> None:
        """Finish the parts and give them their names."""
        files = self.plan.files
        if not self.progress.complete:
            for part, file in zip(self.parts, files, strict=True):
                with fileio.opened(part, os.O_WRONLY) as descriptor:
                    os.ftruncate(descriptor, file.size)
                    fileio.write_at(descriptor, memoryview(file.header), 0)
                fileio.sync_file(part)
            self._advance(Progress(self.total, complete=True, warning=self._warning))
        if self._is_folder:
            (self.folder / _GROWING_FOLDER).replace(self.plan.path)
        else:
            self._rename_parts()
        fileio.sync_folder(self.folder.parent)

    def _rename_parts(self) -> None:
        """A split is loaded through its first file. With that one gone first and back last, a kill in between
        cannot leave old and new files that load together."""
        files = self.plan.files
        if len(files) > 1 and self.parts[0].exists():
            files[0].path.unlink(missing_ok=True)
        for part, file in reversed(list(zip(self.parts, files, strict=True))):
            if part.exists():
                part.replace(file.path)

    def _advance(self, progress: Progress) -> None:
        self._journal.record(progress)
        self.progress = progress

    def _parts_hold(self, progress: Progress) -> bool:
        """Whether the files are as long as the journal implies."""
        remaining = progress.done
        for part, file, data_size in zip(self.parts, self.plan.files, self._data_sizes, strict=True):
            if progress.complete:
                if not _is_finished(part if part.exists() else file.path, file):
                    return False
            elif not part.is_file() or part.stat().st_size < _end_of_data(file, remaining):
                return False
            remaining -= data_size
        return True


def _is_finished(path: Path, file: PlannedFile) -> bool:
    if not path.is_file() or path.stat().st_size != file.size:
        return False
    with path.open("rb") as stream:
        return stream.read(len(file.header)) == file.header


def _end_of_data(file: PlannedFile, count: int) -> int:
    """The offset at which the first `count` bytes of the file's tensor data end."""
    end = 0
    for tensor, offset in zip(file.tensors, file.offsets, strict=True):
        if count > 0:
            end = offset + min(count, tensor.size)
        count -= tensor.size
    return end


def require_space(folder: Path, output: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise StorageError(
            f"too little disk space for {output}: {format_size(needed)} ({needed:,} bytes) needed, "
            f"{format_size(free)} ({free:,} bytes) free. Free some, or write the output elsewhere."
        )


@contextmanager
def staged(plan: Plan, remarks: Remarks) -> Iterator[Staging]:
    """Hold the staging folder. It stays behind only if running again can make use of it."""
    with _locked_folder(plan.path) as (folder, descriptor):
        staging = Staging(plan, folder, Journal(descriptor, plan.fingerprint), remarks)
        worth_keeping = True
        try:
            staging.resume_or_begin()
            worth_keeping = staging.missing_space() < plan.size
            require_space(folder, plan.path, staging.missing_space())
            worth_keeping = True
            yield staging
            worth_keeping = False
        except InputError:
            worth_keeping = False
            raise
        finally:
            if not worth_keeping:
                _remove(folder)


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` if the block ends well. It cannot be resumed."""
    with _locked_folder(path) as (folder, descriptor):
        try:
            os.ftruncate(descriptor, 0)
            part = folder / "whole.part"
            yield part
            fileio.sync_file(part)
            part.replace(path)
            fileio.sync_folder(path.parent)
        finally:
            _remove(folder)


def write_if_changed(path: Path, contents: bytes) -> None:
    if not path.is_file() or path.read_bytes() != contents:
        with whole_file(path) as part:
            part.write_bytes(contents)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keep other runs out of a folder of outputs."""
    with _locked_folder(folder / ".lock") as (lock, _):
        try:
            yield
        finally:
            _remove(lock)


@contextmanager
def _locked_folder(output: Path) -> Iterator[tuple[Path, int]]:
    """The staging folder of an output, and the descriptor of its journal."""
    folder = output.with_name(f"{output.name}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    with fileio.opened(folder / "journal", os.O_RDWR | os.O_CREAT) as descriptor:
        # With no links, it is the journal of a run that was just ending.
        if not fileio.try_lock(descriptor) or not os.fstat(descriptor).st_nlink:
            raise StorageError(f"another run is writing {output}. Wait for it, or write the output elsewhere.")
        yield folder, descriptor


def _remove_parts(folder: Path) -> None:
    for part in folder.glob("*.part"):
        part.unlink()
    for name in (_GROWING_FOLDER, _WORKSHOP):
        shutil.rmtree(folder / name, ignore_errors=True)


def _remove(folder: Path) -> None:
    _remove_parts(folder)
    with suppress(OSError):  # Windows keeps an open file; a later run starts afresh over it
        (folder / "journal").unlink()
        folder.rmdir()
