"""The importance matrix of a release, which lies in its folder."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from convert.containers.imatrix import Imatrix, read_imatrix, write_merged
from convert.errors import InputError, UsageError
from convert.fileio import sha256_of
from convert.partial import whole_file
from convert.plan.destination import free_path
from convert.releasing.folder import SIDE_FILES, damaged_files
from convert.releasing.manifest import Manifest, MatrixRecord
from convert.releasing.names import imatrix_name
from convert.remarks import Remarks


@dataclass(frozen=True)
class PlacedImatrix:
    imatrix: Imatrix  # with the path of its place in the folder, since each file that uses it records that name
    given: Imatrix | None = None  # if it is yet to be copied there
    text_digests: tuple[str, ...] = ()

    @property
    def disk_needed(self) -> int:
        return 0 if self.imatrix.path.exists() else 4 * sum(entry.size for entry in self.imatrix.entries.values())

    def add_to(self, manifest: Manifest) -> None:
        imatrix, earlier = self.imatrix, manifest.imatrix
        if self.given and not imatrix.path.exists():
            with whole_file(imatrix.path) as part:
                if self.given.parts:
                    write_merged(part, self.given)
                else:
                    shutil.copyfile(self.given.path, part)
        is_the_same = earlier is not None and earlier.digest == imatrix.digest
        manifest.imatrix = MatrixRecord(
            path=imatrix.path.name,
            size=imatrix.path.stat().st_size,
            sha256=sha256_of(imatrix.path),
            digest=imatrix.digest,
            texts=list(imatrix.texts),
            tokens=imatrix.tokens,
            text_digests=list(self.text_digests or (earlier.text_digests if earlier and is_the_same else ())),
        )
        others = [*manifest.earlier_imatrices, *filter(None, [earlier])]
        manifest.earlier_imatrices = [each for each in others if each.path != imatrix.path.name]


def placed(given: Imatrix, manifest: Manifest, folder: Path, name: str = "") -> PlacedImatrix:
    """Find a given matrix its place. It replaces no file, since hours may have gone into an earlier matrix."""
    if given.parts:
        name = f"{manifest.stem}-imatrix.gguf"
    elif not name:
        name = given.path.name if given.path.absolute().parent == folder else imatrix_name(given.path.name)
    path = folder / next((each.path for each in manifest.matrices if each.digest == given.digest), name)
    with_digest = path.with_stem(f"{path.stem}-{given.digest[:8]}")
    for each in (path, with_digest, free_path(with_digest)):
        if each.name not in SIDE_FILES and (not each.exists() or _holds(each, given)):
            break
    return PlacedImatrix(replace(given, path=each, parts=()), given)


def _holds(path: Path, imatrix: Imatrix) -> bool:
    try:
        found = read_imatrix(path) if path.is_file() else None
    except InputError:
        return False
    return found is not None and (found.digest, found.sensitivities) == (imatrix.digest, imatrix.sensitivities)


def own_imatrix(manifest: Manifest, folder: Path) -> PlacedImatrix | None:
    """The one that the release has, unless it has been deleted."""
    if manifest.imatrix and (folder / manifest.imatrix.path).exists():
        return PlacedImatrix(read_imatrix(folder / manifest.imatrix.path))
    return None


def outside_imatrix(manifest: Manifest, folder: Path, remarks: Remarks) -> PlacedImatrix | None:
    """It keeps its name, which the files that it has served record."""
    if (path := manifest.outside_imatrix) and path.is_file():
        return placed(read_imatrix(path), manifest, folder, path.name)
    if path:
        remarks.note(f"this release was made with {path}, which is not there; give --imatrix to use it again")
    return None


def require_unchanged(manifest: Manifest, folder: Path, but_for: PlacedImatrix | None) -> None:
    for record in manifest.matrices:
        path = folder / record.path
        if not (but_for and but_for.given and but_for.imatrix.path == path) and damaged_files([record], folder, 1):
            try:  # `calibrate --sensitivity` adds to a matrix
                is_extended = read_imatrix(path).digest == record.digest
            except InputError:
                is_extended = False
            if not is_extended:
                raise UsageError(
                    f"{path} has changed since it became this release's importance matrix. Restore or delete it, or "
                    "give it with --imatrix."
                )
            record.size, record.sha256 = path.stat().st_size, sha256_of(path)
