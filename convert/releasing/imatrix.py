"""A release's importance matrices: where a given one goes in the folder, and whether the listed ones are intact."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from convert.containers.imatrix import Imatrix, read_imatrix, write_merged
from convert.errors import InputError, UsageError
from convert.fileio import sha256_of
from convert.partial import whole_file
from convert.plan.destination import free_path
from convert.releasing.folder import SIDE_FILES, damaged_files
from convert.releasing.manifest import ImatrixRecord, Manifest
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
        """Make it the release's current one."""
        imatrix, path = self.imatrix, self.imatrix.path
        if self.given and not path.exists():
            with whole_file(path) as part:
                if self.given.parts:
                    write_merged(part, self.given)
                else:
                    shutil.copyfile(self.given.path, part)
        listed = {each.path: each for each in manifest.imatrices}
        is_confirmed = path.name in listed and not self.given  # so `confirm_imatrices` has just hashed it
        record = ImatrixRecord(
            path=path.name,
            size=path.stat().st_size,
            sha256=listed[path.name].sha256 if is_confirmed else sha256_of(path),
            digest=imatrix.digest,
            texts=list(imatrix.texts),
            tokens=imatrix.tokens,
        )
        if manifest.imatrix and manifest.imatrix.digest == imatrix.digest:
            record.text_digests, record.stamp = manifest.imatrix.text_digests, manifest.imatrix.stamp
        record.text_digests = list(self.text_digests) or record.text_digests

        def is_replaced(other: ImatrixRecord) -> bool:
            was_deleted = not (path.parent / other.path).exists()
            return other.path == path.name or (was_deleted and other.digest == imatrix.digest)

        manifest.earlier_imatrices = [each for each in manifest.imatrices if not is_replaced(each)]
        manifest.imatrix = record


def place_imatrix(given: Imatrix, manifest: Manifest, folder: Path, name: str = "") -> PlacedImatrix:
    """Find a given matrix its place. It replaces no file, since hours may have gone into an earlier matrix."""
    if given.parts:
        name = f"{manifest.stem}-imatrix.gguf"
    elif not name:
        name = given.path.name if given.path.absolute().parent == folder else imatrix_name(given.path.name)
    path = folder / next((each.path for each in manifest.imatrices if each.digest == given.digest), name)
    with_digest = path.with_stem(f"{path.stem}-{given.digest[:8]}")
    for each in (path, with_digest, free_path(with_digest)):
        if each.name not in SIDE_FILES and (not each.exists() or _holds(each, given)):
            break
    return PlacedImatrix(replace(given, path=each, parts=()), given)


def _holds(path: Path, imatrix: Imatrix) -> bool:
    if not imatrix.parts and path.samefile(imatrix.path):
        return True
    found = _imatrix_at(path)
    return found is not None and (found.digest, found.sensitivities) == (imatrix.digest, imatrix.sensitivities)


def _imatrix_at(path: Path) -> Imatrix | None:
    with suppress(InputError):
        return read_imatrix(path) if path.is_file() else None
    return None


def outside_imatrix(manifest: Manifest, folder: Path, remarks: Remarks) -> PlacedImatrix | None:
    """The one that a migrated manifest names by its path. It keeps its name, which the files made with it record."""
    if (path := manifest.outside_imatrix) and path.is_file():
        return place_imatrix(read_imatrix(path), manifest, folder, path.name)
    if path:
        remarks.note(f"this release was made with {path}, which is not there; give --imatrix to use it again")
    return None


def confirm_imatrices(manifest: Manifest, folder: Path, but_for: Path | None = None) -> bool:
    """Refuse one that has changed, unless it has only gained sensitivities. Return whether any has."""
    records = [each for each in manifest.imatrices if folder / each.path != but_for]
    changed = damaged_files(records, folder, threads=1)
    for record in (each for each in records if each in changed):
        path = folder / record.path
        if not (found := _imatrix_at(path)) or found.digest != record.digest:
            raise UsageError(
                f"{path} has changed since it became this release's importance matrix. Restore or delete it, or give "
                "it with --imatrix."
            )
        record.size, record.sha256 = path.stat().st_size, sha256_of(path)
    return bool(changed)
