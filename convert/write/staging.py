"""The folder `<output>.partial`, where files grow until all are complete.

It holds the journal, whose lock keeps other runs out, and one part per file. A part gets its header last,
so an unfinished one is never a GGUF file.
"""

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path

from convert import fileio
from convert.arrays import Array, as_bytes
from convert.errors import InputError, SourceChangedError, StrictError
from convert.partial import (
    GROWING_FOLDER,
    STATES_FOLDER,
    WORKERS_FOLDER,
    locked_folder,
    partial_folder,
    remove_parts,
    require_space,
)
from convert.plan.plan import Plan, PlannedFile
from convert.plan.rounding import LayerError
from convert.remarks import Remarks
from convert.units import format_size
from convert.write.journal import Journal, Progress, Record
from convert.write.pieces import Piece, Tally, add_checksums, checksum_of_source, pieces_of


class Staging:
    def __init__(self, plan: Plan, folder: Path, journal: Journal, remarks: Remarks, *, by_files: bool) -> None:
        self.plan = plan
        self.folder = folder
        self.workers_folder = folder / WORKERS_FOLDER  # where other machines write
        self.states_folder = folder / STATES_FOLDER
        self.parts = [folder / f"{number + 1:05}.part" for number in range(len(plan.files))]
        # An output that is a folder grows under its own names, and appears in one rename.
        self._is_folder = plan.path in plan.files[0].path.parents
        if self._is_folder:
            self.parts = [folder / GROWING_FOLDER / file.path.relative_to(plan.path) for file in plan.files]
        self.progress = Progress()
        self.layer_errors: Sequence[LayerError] = ()  # if this run has rounded it with error feedback
        self._by_files = by_files  # each part is then whole or empty
        self._journal = journal
        self._remarks = remarks
        self._warning = ""
        self.data_sizes = [sum(tensor.size for tensor in file.tensors) for file in plan.files]
        self.total = sum(self.data_sizes)

    @property
    def done(self) -> Tally:
        return Tally(self.progress.done, self.progress.checksum or 0)

    @property
    def holds_work(self) -> bool:
        return bool(self.progress.done or self.progress.checksum)

    @property
    def awaits_rounding(self) -> bool:
        return self.progress.done < self.plan.feedback_size

    def resume_or_begin(self, threads: int) -> None:
        record = self._journal.read()
        if record is None:
            cause = "the source, the options or the version changed"
        elif not self._parts_hold(record.progress):
            cause = "its files are damaged"
        elif self._resume(record, threads):
            return
        else:
            cause = "weights that it used have changed"
        if self._journal.size:
            self._remarks.note(f"starting afresh: an interrupted run cannot be continued, as {cause}")
        self._journal.clear()  # first, so that it never vouches for parts that are gone
        remove_parts(self.folder)
        for part in self.parts:
            part.parent.mkdir(parents=True, exist_ok=True)
            part.touch()
        fileio.sync_folder(self.parts[0].parent)
        self._advance(Progress())

    def _resume(self, record: Record, threads: int) -> bool:
        """Take up the recorded progress, unless the weights behind it have changed."""
        progress = self.progress = record.progress
        if not record.has_same_stamps or progress.checksum is None:
            if self.holds_work:
                self._remarks.note("reading the weights that an interrupted run used, to see that they are the same")
            checksum = self.checksum_of_source(progress.done, threads)
            if progress.checksum not in (None, checksum):
                self.progress = Progress()
                return False
            self._advance(replace(progress, checksum=checksum))
        self._remarks.note(
            f"resuming an interrupted run: {format_size(progress.done)} of {format_size(self.total)} done"
        )
        if progress.warning:
            self.warn(progress.warning)
        return True

    def checksum_of_source(self, done: int, threads: int) -> int:
        """What the source gives now, for the first `done` bytes of tensor data or the parts that were adopted."""
        adopted = {number for number in range(len(self.parts)) if self._by_files and self.is_whole(number)}
        pieces = (piece for piece in pieces_of(self.plan) if piece.position < done or piece.file in adopted)
        return checksum_of_source(self.plan, pieces, threads)

    def is_whole(self, number: int) -> bool:
        return self.progress.complete or self.parts[number].stat().st_size == self.plan.files[number].size

    def confirm_source(self, done: Tally, threads: int) -> None:
        """Refuse a source that changed under the run. For one that was only linked, say, the checksum decides."""
        try:
            for file in self.plan.source_files:
                file.check_unchanged()
        except SourceChangedError:
            if self.checksum_of_source(done.size, threads) != done.checksum:
                raise

    def warn(self, text: str) -> None:
        """Report the first warning that the weights raise. The journal keeps it for a resumed run."""
        if self._remarks.strict:
            raise StrictError(f"--strict refuses this warning: {text}.")
        if not self._warning:
            self._warning = text
            self._remarks.warn(text)

    def missing_space(self) -> int:
        return 0 if self.progress.complete else self.plan.size - sum(map(fileio.allocated_size, self.parts))

    def adopt(self, number: int, finished: Path, checksum: int) -> None:
        """Take a file that a worker has finished as a part. Its size then shows that it is done."""
        self._advance(Progress(warning=self._warning, checksum=add_checksums(self.done.checksum, checksum)))
        finished.replace(self.parts[number])

    def put(self, piece: Piece, blocks: Array) -> None:
        """Any thread may call it. The bytes count once they are recorded."""
        with fileio.opened(self.parts[piece.file], os.O_WRONLY) as descriptor:
            fileio.write_at(descriptor, as_bytes(blocks), piece.offset)

    def record(self, done: Tally) -> None:
        """Make the finished tensor data durable, and only then say so in the journal."""
        if done.size <= self.progress.done:
            return
        first = bisect_right(self.plan.work, self.progress.done, key=lambda each: each.position) - 1
        new = takewhile(lambda each: each.position < done.size, islice(self.plan.work, first, None))
        for number in {each.file for each in new}:
            fileio.sync_file(self.parts[number])
        self._advance(Progress(done.size, warning=self._warning, checksum=done.checksum))

    def finish(self) -> list[Path]:
        """Write the headers, and return where the complete files lie until they are published."""
        files = self.plan.files
        if not self.progress.complete:
            for part, file in zip(self.parts, files, strict=True):
                with fileio.opened(part, os.O_WRONLY) as descriptor:
                    os.ftruncate(descriptor, file.size)
                    fileio.write_at(descriptor, memoryview(file.header), 0)
                fileio.sync_file(part)
            self._advance(replace(self.progress, done=self.total, complete=True, warning=self._warning))
        return [part if part.exists() else file.path for part, file in zip(self.parts, files, strict=True)]

    def publish(self) -> None:
        """Give the parts their names."""
        self.finish()
        if self._is_folder:
            (self.folder / GROWING_FOLDER).replace(self.plan.path)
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
        pairs = zip(self.parts, self.plan.files, strict=True)
        if progress.complete:
            return all(_is_finished(part if part.exists() else file.path, file) for part, file in pairs)
        if not all(part.is_file() for part in self.parts):
            return False
        sizes = [part.stat().st_size for part in self.parts]
        return all(
            offset + min(tensor.size, progress.done - position) <= sizes[file]
            for tensor, file, offset, position in self.plan.work
            if position < progress.done
        )


def _is_finished(path: Path, file: PlannedFile) -> bool:
    if not path.is_file() or path.stat().st_size != file.size:
        return False
    with path.open("rb") as found:
        return found.read(len(file.header)) == file.header


def space_to_finish(plan: Plan) -> int:
    """The bytes that it needs beyond those of an interrupted run."""
    parts = partial_folder(plan.path).glob("*.part")
    return max(0, plan.size - sum(map(fileio.allocated_size, parts)))


@contextmanager
def open_staging(plan: Plan, threads: int, remarks: Remarks, *, by_files: bool = False) -> Iterator[Staging]:
    """Hold the staging folder. It stays behind only if running again can make use of it."""
    with locked_folder(plan.path, remarks) as held:
        # A cluster's parts are whole or empty, so a local run's journal does not describe them.
        fingerprint = plan.fingerprint.marked("cluster") if by_files else plan.fingerprint
        staging = Staging(plan, held.folder, Journal(held.descriptor, fingerprint), remarks, by_files=by_files)
        was_resumed = True
        try:
            staging.resume_or_begin(threads)
            was_resumed = staging.holds_work
            held.is_kept = staging.missing_space() < plan.size
            require_space(held.folder, plan.path, staging.missing_space())
            held.is_kept = True
            yield staging
            held.is_kept = False
        except SourceChangedError:
            held.is_kept = staging.holds_work
            raise
        except StrictError:
            held.is_kept = was_resumed  # a refusal leaves what an earlier run left
            raise
        except InputError:
            held.is_kept = False
            raise
