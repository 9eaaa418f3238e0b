"""The files that describe a release: the checksums, the plot, the card and the manifest."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from convert.extras import Extra
from convert.publishing import readme
from convert.publishing.card import PLOT, card_text, measured_types
from convert.publishing.manifest import NAME, Manifest, damaged_files, save_manifest
from convert.publishing.plot import draw_plot
from convert.remarks import Remarks
from convert.targets.modelfile import modelfile_for
from convert.write.partial_folder import write_if_changed

CARD, SUMS = "README.md", "SHA256SUMS"
SIDE_FILES = (CARD, SUMS, PLOT, NAME)


def checksums(manifest: Manifest) -> bytes:
    return "".join(f"{file.sha256}  {file.path}\n" for file in manifest.files if file.sha256).encode()


def checksum_problems(manifest: Manifest, folder: Path, threads: int) -> Iterator[str]:
    for file in manifest.files:
        if damaged_files([file], folder, threads):
            yield f"{file.path} has changed since it was made"
    sums = (folder / SUMS).read_bytes() if (folder / SUMS).is_file() else b""
    if sorted(sums.splitlines()) != sorted(checksums(manifest).splitlines()):
        yield f"{SUMS} is missing, or does not list what the manifest does; `release` writes it again"
    if not (folder / CARD).is_file():
        yield f"{CARD} is missing; `release` writes it again"


def write_side_files(
    manifest: Manifest, front_matter: Mapping[str, Any] | None, folder: Path, remarks: Remarks
) -> None:
    """Without `front_matter`, the card's stays as it is."""
    write_if_changed(folder / SUMS, checksums(manifest))
    save_manifest(manifest, folder)
    _write_card(manifest, front_matter, folder / CARD, remarks)
    save_manifest(manifest, folder)


def _write_card(manifest: Manifest, front_matter: Mapping[str, Any] | None, path: Path, remarks: Remarks) -> None:
    """The manifest learns what is written, so that a later run can tell it from the publisher's own changes."""
    contents = path.read_bytes() if path.exists() else b""
    is_all_ours = not path.exists() or hashlib.sha256(contents).hexdigest() == manifest.card_sha256
    text = contents.decode(errors="surrogateescape")
    earlier = manifest.front_matter or {}
    if is_all_ours and not earlier:  # release 0.1.0 did not record it
        earlier = readme.front_matter_in(text) or {}
    if front_matter is None:
        front_matter = earlier
    card = card_text(manifest, _modelfiles(manifest, path.parent))
    card = card.encode(errors="replace").decode()  # a folder's name need not be UTF-8
    if is_all_ours:
        new = readme.new_readme(front_matter, card).encode()
        write_if_changed(path, new)
        manifest.card_sha256 = hashlib.sha256(new).hexdigest()
    elif updated := readme.updated_readme(text, earlier, front_matter, card):
        write_if_changed(path, updated.encode(errors="surrogateescape"))
    else:
        remarks.note(
            f"{path} has been edited, so it is left as it is; to have the table of files kept up to date in it, "
            f"add the lines {readme.BEGIN} and {readme.END}"
        )
        return
    manifest.front_matter = dict(front_matter)


def update_plot(manifest: Manifest, folder: Path) -> None:
    """Draw the figures that hold now. If none does, the plot is of files that have been replaced, and goes."""
    points = [
        (key.upper(), manifest.types[key].size, quality.kl_mean, quality.kl_mean_error, quality.kl_p99)
        for key, quality in measured_types(manifest).items()
    ]
    if not points:
        (folder / PLOT).unlink(missing_ok=True)
    elif Extra.PLOT.is_installed:
        write_if_changed(folder / PLOT, draw_plot(points, Path(PLOT).suffix))


def _modelfiles(manifest: Manifest, folder: Path) -> dict[str, str]:
    for_ollama = {key: record for key, record in manifest.types.items() if record.options.get("target") == "ollama"}
    return {key: modelfile_for(folder / record.files[0].path, "")[0].name for key, record in for_ollama.items()}
