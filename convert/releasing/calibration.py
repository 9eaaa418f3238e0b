"""--calibrate: the importance matrix that a release measures itself, and the pass that rounds with its text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from convert.containers.imatrix import Imatrix, read_imatrix
from convert.pipeline.calibrator import Calibrator
from convert.releasing.imatrix import PlacedImatrix
from convert.releasing.manifest import ImatrixRecord, Manifest
from convert.releasing.source import Source
from convert.specs import OutputSpec
from convert.tensor_types import PRESETS
from convert.threads import OnProgress
from convert.write.writer import Rounder


class ReleaseCalibration:
    """The calibrator loads torch, and reads every weight to recognise a matrix. So it is made only if it has work."""

    def __init__(
        self, source: Source, manifest: Manifest, folder: Path, outputs: Sequence[OutputSpec], *, dry_run: bool
    ) -> None:
        """The manifest's matrices must have been confirmed."""
        self._source, self._manifest, self._folder, self._dry_run = source, manifest, folder, dry_run
        self._has_sizes = any(each.needs_sensitivities for each in outputs)
        self._has_small_types = self._has_sizes or any(each.outtype in PRESETS for each in outputs)
        self._has_feedback = any(each.has_feedback for each in outputs)
        self._conversion = source.conversion({"rounding": "feedback" if self._has_feedback else "nearest"})
        self._text_digests = source.calibration_digests  # before the texts are read, in case they change meanwhile
        kept = self._current_matrix()
        self.is_due = kept is None
        self.expected = PlacedImatrix(kept or self._stand_in(), text_digests=self._text_digests)
        if kept and not dry_run:
            source.remarks.note(f"kept {kept.path}, which was made from the same weights and text")

    def measure(self, progress: OnProgress | None, output_size: int) -> PlacedImatrix:
        path = self.expected.imatrix.path
        imatrix = self._calibrator.run(path, progress, with_sensitivities=self._has_sizes, output_size=output_size)
        return replace(self.expected, imatrix=imatrix)

    def rounder(self) -> Rounder:
        """In a dry run, a note says what rounding would cost."""
        if self._dry_run and not self.is_due:
            self._calibrator.stand_in(self.expected.imatrix.path, has_sizes=self._has_sizes, has_small_types=True)
        return self._calibrator.round

    def record_stamp(self) -> None:
        """Once the matrix and the new types are listed."""
        if record := self._manifest.imatrix:
            record.stamp = self._stamp_of(record)

    @cached_property
    def _calibrator(self) -> Calibrator:
        assert self._source.checkpoint
        return Calibrator(self._conversion, self._source.checkpoint, self._manifest.stem)

    def _stamp_of(self, record: ImatrixRecord) -> str:
        request = self._conversion.request
        return self._source.stamp_of(request.calibration.calibrate, self._text_digests, request.text, record.sha256)

    def _current_matrix(self) -> Imatrix | None:
        """The release's own, if it was measured as this run would measure it and has all that the types need."""
        record = self._manifest.imatrix
        if self._source.is_new or not record or not (self._folder / record.path).exists():
            return None
        if record.stamp != self._stamp_of(record):
            return None
        imatrix = read_imatrix(self._folder / record.path)
        lacks_gains = self._has_feedback and (not imatrix.gains or imatrix.directions is None)
        return None if self._has_sizes and (not imatrix.sensitivities or lacks_gains) else imatrix

    def _stand_in(self) -> Imatrix:
        """To plan with, in the place where the matrix will be."""
        # A listed matrix that was uploaded and deleted still has its name.
        listed = (self._folder / each.path for each in self._manifest.imatrices)
        deleted = [path for path in listed if not path.exists()]
        path = self._calibrator.path_in(self._folder, deleted, dry_run=self._dry_run)
        if self._dry_run:
            return self._calibrator.stand_in(path, has_sizes=self._has_sizes, has_small_types=self._has_small_types)
        return self._calibrator.expected(path)
