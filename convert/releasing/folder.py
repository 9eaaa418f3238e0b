"""A release's folder: reading its state, and writing the manifest with all that is rendered from it."""

import hashlib
import json
import shlex
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from convert.checks.plot import draw_plot
from convert.containers.jsonfile import read_object
from convert.errors import InputError, UsageError
from convert.extras import Extra
from convert.fileio import sha256_of, valid_utf8
from convert.partial import discard_partial, holds_work, write_if_changed
from convert.releasing import card
from convert.releasing.manifest import VERSION, FileRecord, Manifest
from convert.releasing.migration import migrate
from convert.remarks import Remarks, doing, first_few
from convert.version import __version__

MANIFEST, CARD, SUMS = "manifest.json", "README.md", "SHA256SUMS"
SIDE_FILES = (MANIFEST, CARD, SUMS, card.PLOT)
_PLOT_MARK = "moe2gguf plot"  # in its metadata, with its key


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.exists():
        return Manifest()
    document = read_object(path)
    if document.get("version") not in (1, VERSION) or "tool_version" not in document:
        raise UsageError(
            f"{path} is not a manifest of version 1 or {VERSION} from moe2gguf. Upgrade moe2gguf if a later one wrote "
            "it, or else move it or choose another --outdir."
        )
    try:
        document.pop("outside_imatrix", None)
        manifest = migrate(document, folder) if document["version"] == 1 else Manifest.model_validate(document)
    except (AttributeError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        field = ".".join(map(str, error.errors()[0]["loc"])) if isinstance(error, ValidationError) else str(error)
        raise UsageError(f"{path} is damaged at {field:.100}. Mend or restore it, or choose another folder.") from None
    _settle_pending(manifest, folder)
    return manifest


def _settle_pending(manifest: Manifest, folder: Path) -> None:
    """A run may have been stopped before its files took their names, among them or after."""
    for key, record in manifest.pending.items():
        earlier = manifest.records.get(key)
        renamed = [file for file in record.files if not earlier or file not in earlier.files] or record.files
        if not absent_files(renamed, folder) and not damaged_files(renamed, folder, threads=1):
            manifest.put(key, record)
        elif not earlier or absent_files(earlier.files[:1], folder):  # which must not pass for uploaded
            manifest.put(key, None)
            manifest.unfinished[key] = record
        manifest.retired += [file.path for file in record.files]
    manifest.pending = {}


def require_release(folder: Path) -> Path:
    if not (folder / MANIFEST).exists():
        raise InputError(f"{folder} is a folder without {MANIFEST}, so it is no release. Give a GGUF file instead.")
    return folder


def release_that_lists(path: Path) -> Path | None:
    """The folder of the release that a file belongs to, if there is one."""
    path = path.absolute()
    for folder in path.parents[:2]:  # a type of several files lies one level down
        with suppress(UsageError, InputError, OSError):  # a manifest.json may be anybody's
            if any(folder / file.path == path for file in read_manifest(folder).files):
                return folder
    return None


def absent_files(files: Iterable[FileRecord], folder: Path) -> list[FileRecord]:
    return [file for file in files if not (folder / file.path).exists()]


def damaged_files(files: Iterable[FileRecord], folder: Path, threads: int) -> list[FileRecord]:
    """Those that are there, and not as they were recorded."""
    present = {folder / file.path: file for file in files if (folder / file.path).exists()}
    whole = [path for path, file in present.items() if path.is_file() and path.stat().st_size == file.size]
    hashes = dict(zip(whole, hashes_of(whole, threads), strict=True))
    return [file for path, file in present.items() if hashes.get(path) != file.sha256]


@doing("computing checksums")
def hashes_of(paths: Iterable[Path], threads: int) -> list[str]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(sha256_of, paths))


def is_someone_elses(name: str, manifest: Manifest, folder: Path) -> bool:
    """Whether a side file is there, and not as we wrote it."""
    path = folder / name
    if name == card.PLOT and path.is_file() and _PLOT_MARK.encode() in path.read_bytes():
        return False
    return path.exists() and (not path.is_file() or sha256_of(path) != manifest.side_files.get(name))


# Writing the manifest, and what is rendered from it


def save(manifest: Manifest, folder: Path, remarks: Remarks) -> None:
    """Write the manifest, and what follows from it. They leave out what is pending, so a kill leaves all of it true."""
    used = {record.imatrix for record in (*manifest.types.values(), *manifest.pending.values())}
    manifest.retired += [each.path for each in manifest.earlier_imatrices if each.digest not in used]
    manifest.earlier_imatrices = [each for each in manifest.earlier_imatrices if each.digest in used]
    listed = {file.path for file in manifest.files}
    manifest.retired = sorted({path for path in manifest.retired if path not in listed and (folder / path).exists()})
    records = manifest.records.values()
    manifest.warnings = list(dict.fromkeys(each for record in records for each in record.warnings + record.findings))
    manifest.tool_version = __version__
    if not any(record.quality for record in (*records, *manifest.pending.values())):
        manifest.evaluation = None
    _write_manifest(manifest, folder)
    write_if_changed(folder / SUMS, _checksums(manifest))
    _write_card(manifest, folder, remarks, has_plot=_write_plot(manifest, folder))
    _write_manifest(manifest, folder)  # it has learnt what the card was written as


def _write_manifest(manifest: Manifest, folder: Path) -> None:
    write_if_changed(folder / MANIFEST, f"{json.dumps(manifest.model_dump(mode='json'), indent=2)}\n".encode())


def _checksums(manifest: Manifest) -> bytes:
    changing = {file.path for record in manifest.pending.values() for file in record.files}
    return "".join(f"{file.sha256}  {file.path}\n" for file in manifest.files if file.path not in changing).encode()


def _write_plot(manifest: Manifest, folder: Path) -> bool:
    """Return whether there is one, of the figures that hold now."""
    path, points = folder / card.PLOT, card.points_of(manifest)
    if is_someone_elses(card.PLOT, manifest, folder):
        return False
    shown = [(point.label, f"{point.size:.3g}", point.kl_mean) for point in points.values()]
    mark = f"{_PLOT_MARK} {hashlib.sha256(repr((manifest.title, shown)).encode()).hexdigest()}"
    if path.exists() and mark.encode() in path.read_bytes():
        return True
    if points and Extra.PLOT.is_installed:
        write_if_changed(path, draw_plot(manifest.title, list(points.values()), path.suffix, mark))
        return True
    path.unlink(missing_ok=True)
    return False


def _write_card(manifest: Manifest, folder: Path, remarks: Remarks, *, has_plot: bool) -> None:
    path, front_matter = folder / CARD, card.front_matter_of(manifest)
    text = valid_utf8(card.card_text(manifest, has_plot=has_plot))
    if not is_someone_elses(CARD, manifest, folder):
        new = card.new_readme(front_matter, text).encode()
        write_if_changed(path, new)
        manifest.side_files[CARD] = hashlib.sha256(new).hexdigest()
    elif updated := card.update_readme(
        path.read_bytes().decode(errors="surrogateescape"), manifest.front_matter, front_matter, text
    ):
        write_if_changed(path, updated.encode(errors="surrogateescape"))
    else:
        remarks.note(
            f"{path} has been edited, so it is left as it is; to have the table of files kept up to date in it, "
            f"add the lines {card.BEGIN} and {card.END}"
        )
        return
    manifest.front_matter = front_matter


def copy_licences(files: Mapping[str, Path], manifest: Manifest, folder: Path) -> None:
    """One that the publisher has put there or changed stays."""
    for name, source in files.items():
        path, contents = folder / name, source.read_bytes()
        if not is_someone_elses(name, manifest, folder):
            write_if_changed(path, contents)
        if path.is_file() and path.read_bytes() == contents:
            manifest.side_files[name] = hashlib.sha256(contents).hexdigest()


# What else the folder holds


def checksum_problems(manifest: Manifest, folder: Path, threads: int) -> Iterator[str]:
    for file in damaged_files(manifest.files, folder, threads):
        yield f"{file.path} has changed since it was made"
    sums = (folder / SUMS).read_bytes() if (folder / SUMS).is_file() else b""
    if sorted(sums.splitlines()) != sorted(_checksums(manifest).splitlines()):
        yield f"{SUMS} is missing, or does not list what the manifest does; `release` writes it again"
    if not (folder / CARD).is_file():
        yield f"{CARD} is missing; `release` writes it again"


def upload_command(manifest: Manifest, folder: Path) -> str:
    excluded = ["*.partial/*", *manifest.retired] if _partial_folders(folder) else manifest.retired
    exclusions = [word for pattern in excluded for word in ("--exclude", pattern)]
    return shlex.join(["hf", "upload", card.repository_of(manifest), str(folder), ".", *exclusions])


def remove_empty_partials(folder: Path) -> None:
    """Those of a killed run that hold nothing to resume. The caller has the folder to itself."""
    for path in _partial_folders(folder):
        if not holds_work(path):
            discard_partial(path.with_suffix(""))


def leftovers(manifest: Manifest, folder: Path) -> Iterator[str]:
    """A sentence on each kind of file that does not belong to the release."""
    ours = {folder / path for path in (*(file.path for file in manifest.files), *manifest.retired)}
    if paths := _partial_folders(folder):
        names = _names_in(folder, paths)
        yield f"unfinished work is left in {names}; the upload command leaves it out. Finish it, or delete it"
    if paths := [folder / path for path in manifest.retired]:
        names = _names_in(folder, paths)
        yield f"the release no longer has {names}; the upload command leaves that out, and it can be deleted"
    if paths := sorted({*folder.glob("*.gguf"), *folder.glob("*/*.gguf")} - ours):
        yield f"an upload would take {_names_in(folder, paths)}, which the release does not list"


def _names_in(folder: Path, paths: list[Path]) -> str:
    return first_few(str(path.relative_to(folder)) for path in paths)


def _partial_folders(folder: Path) -> list[Path]:
    return sorted(path for pattern in ("*.partial", "*/*.partial") for path in folder.glob(pattern) if path.is_dir())
