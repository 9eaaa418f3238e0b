"""The importance matrix of a release, which lies in its folder."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from convert.containers.imatrix import Imatrix, read_imatrix
from convert.errors import UsageError
from convert.fileio import user_path
from convert.jobs.calibrate import Calibrator
from convert.jobs.releasing.plans import Planner, uses_imatrix
from convert.jobs.releasing.source import ReleaseSource
from convert.plan.destination import check_replaceable
from convert.publishing.manifest import FileRecord, Manifest, damaged_files, sha256_of
from convert.publishing.side_files import SIDE_FILES
from convert.remarks import Remarks
from convert.specs.variants import Variant
from convert.write.partial_folder import whole_file
from convert.write.staging import require_space
from convert.write.writer import OnProgress

_LONGEST_NAME = 200


@dataclass(frozen=True)
class ReleaseMatrix:
    imatrix: Imatrix  # with the path of its place in the folder, since each file that it guides records that name
    origin: Path  # where it lies now

    @property
    def path(self) -> Path:
        return self.imatrix.path

    @property
    def disk_needed(self) -> int:
        return 0 if self.path.exists() else 4 * sum(entry.size for entry in self.imatrix.entries.values())

    def copy_into_place(self) -> FileRecord:
        if not _is_same(self.path, self.origin):
            with whole_file(self.path) as part:
                shutil.copyfile(self.origin, part)
        return FileRecord(path=self.path.name, size=self.path.stat().st_size, sha256=sha256_of(self.path))


def matrix_for(
    source: ReleaseSource,
    variants: Sequence[Variant],
    planner: Planner,
    previous: Manifest,
    folder: Path,
    remarks: Remarks,
    *,
    dry_run: bool,
    progress: OnProgress | None,
) -> ReleaseMatrix | None:
    """The matrix that is measured now, or given, or else the one that the release has."""
    conversion = replace(source.conversion, remarks=remarks)
    is_used = any(uses_imatrix(variant.output) for variant in variants)
    if source.checkpoint and conversion.request.calibration.calibrate:
        calibrator = Calibrator(conversion, source.checkpoint)
        path = calibrator.path_in(folder, dry_run=dry_run)
        expected = calibrator.expected(path)
        needed = sum(planner.rehearse(variant, expected) for variant in variants)
        has_sizes = any(variant.output.target_size for variant in variants)
        if dry_run:
            return ReleaseMatrix(calibrator.stand_in(path, has_sizes=has_sizes), path)
        if not previous.types and not any(folder.glob("**/*.gguf.partial/0*.part")):  # or some of it is there
            require_space(folder, f"the release in {folder}", needed)
        return ReleaseMatrix(calibrator.run(path, progress, with_sensitivities=has_sizes), path)

    earlier = previous.imatrix if source.continues else None
    if given := conversion.read_imatrix():
        if not is_used:
            remarks.note("--imatrix has no effect: no tensor is encoded in fewer than 8 bits")
        return _placed(given, earlier, folder)
    if not is_used or not source.continues:
        return None
    if not earlier:
        return _matrix_named_in_options(previous, folder, remarks)
    check_unchanged(earlier, folder)
    path = folder / earlier.path
    if not path.exists():
        raise UsageError(
            f"{path} is missing, and this release's types are made with it. Download it again, or give --imatrix or "
            "--calibrate."
        )
    remarks.note(f"using the release's importance matrix, {path.name}")
    return ReleaseMatrix(read_imatrix(path), path)


def _matrix_named_in_options(previous: Manifest, folder: Path, remarks: Remarks) -> ReleaseMatrix | None:
    """Release 0.1.0 recorded only where its matrix lay."""
    old_records = [record for record in previous.types.values() if record.imatrix_digest is None]
    paths = [user_path(str(record.options["imatrix"])) for record in old_records if record.options.get("imatrix")]
    if not paths:
        return None
    if not paths[-1].is_file():
        remarks.note(f"this release was made with {paths[-1]}, which is not there; give --imatrix to use it again")
        return None
    remarks.note(f"using the release's importance matrix, {paths[-1]}")
    return _placed(read_imatrix(paths[-1]), None, folder)


def check_unchanged(matrix: FileRecord, folder: Path) -> None:
    if damaged_files([matrix], folder, threads=1):
        raise UsageError(
            f"{folder / matrix.path} has changed since it became this release's importance matrix. Restore or delete "
            "it, or give it with --imatrix for a type below 8 bits."
        )


def _placed(imatrix: Imatrix, earlier: FileRecord | None, folder: Path) -> ReleaseMatrix:
    """Find a given matrix its place in the folder. It replaces no file: hours may have gone into an earlier matrix."""
    if earlier and earlier.sha256 == sha256_of(imatrix.path):
        path = folder / earlier.path
    else:
        name = "".join(each if each.isprintable() and each != "\\" else "-" for each in imatrix.path.name)
        path = folder / (name.lstrip(".-")[-_LONGEST_NAME:] or "imatrix")
    is_free = not path.exists() or _is_same(path, imatrix.path)
    if not is_free or path.name in SIDE_FILES:
        path = path.with_stem(f"{path.stem}-{imatrix.digest[:8]}")
    check_replaceable([path], ())
    return ReleaseMatrix(replace(imatrix, path=path), imatrix.path)


def _is_same(first: Path, second: Path) -> bool:
    return first.is_file() and (first.samefile(second) or sha256_of(first) == sha256_of(second))
