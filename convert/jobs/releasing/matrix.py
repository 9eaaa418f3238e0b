"""The importance matrix of a release, which lies in its folder."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from convert.containers.imatrix import Imatrix, read_imatrix
from convert.errors import UsageError
from convert.jobs.calibrate import Calibrator
from convert.jobs.releasing.plans import Planner, uses_imatrix
from convert.jobs.releasing.source import ReleaseSource
from convert.plan.destination import check_replaceable
from convert.publishing.manifest import FileRecord, Manifest, sha256_of
from convert.remarks import Remarks
from convert.specs.variants import Variant
from convert.write.partial_folder import whole_file
from convert.write.staging import require_space
from convert.write.writer import OnProgress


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
) -> Imatrix | None:
    """The one that is given, or measured now, or else the one that the release has."""
    conversion = replace(source.conversion, remarks=remarks)
    is_used = any(uses_imatrix(variant.output) for variant in variants)
    if source.checkpoint and conversion.request.calibration.calibrate:
        calibrator = Calibrator(conversion, source.checkpoint)
        path = calibrator.path_beside(folder)
        expected = calibrator.expected(path)
        needed = sum(planner.rehearse(variant, expected) for variant in variants)
        has_sizes = any(variant.output.target_size for variant in variants)
        if dry_run:
            return calibrator.stand_in(path, has_sizes=has_sizes)
        if not previous.types and not any(folder.glob("**/*.gguf.partial/0*.part")):  # or some of it is there
            require_space(folder, f"the release in {folder}", needed)
        return calibrator.run(path, progress, with_sensitivities=has_sizes)
    if given := conversion.read_imatrix():
        if not is_used:
            remarks.note("--imatrix has no effect: no tensor is encoded in fewer than 8 bits")
        return given
    if not (previous.imatrix and source.continues and is_used):
        return None
    path = folder / previous.imatrix.path
    if not path.exists():
        raise UsageError(
            f"{path} is missing, and this release's types are made with it. Download it again, or give --imatrix or "
            "--calibrate."
        )
    remarks.note(f"using the release's importance matrix, {path.name}")
    return read_imatrix(path)


def place_for(imatrix: Imatrix, previous: Manifest, folder: Path, taken: Sequence[Path]) -> Path:
    """Where the matrix goes. It replaces no file but the release's earlier matrix."""
    path = folder / (re.sub(r"[^\w.+-]", "-", imatrix.path.name).lstrip(".-")[-200:] or "imatrix")
    is_ours = previous.imatrix is not None and path == folder / previous.imatrix.path
    is_free = is_ours or not path.exists() or not imatrix.digest or _is_same(path, imatrix.path)
    if not is_free or path in taken:
        path = path.with_stem(f"{path.stem}-{imatrix.digest[:8]}")
    check_replaceable([path], ())
    return path


def copy_into_place(imatrix: Imatrix, path: Path) -> FileRecord:
    if not path.exists() or not _is_same(path, imatrix.path):
        with whole_file(path) as part:
            shutil.copyfile(imatrix.path, part)
    return FileRecord(path=path.name, size=path.stat().st_size, sha256=sha256_of(path))


def _is_same(first: Path, second: Path) -> bool:
    return first.is_file() and (first.samefile(second) or sha256_of(first) == sha256_of(second))
