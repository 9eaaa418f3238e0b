"""The command that would publish a release, and what in its folder does not belong to it."""

import re
import shlex
import unicodedata
from pathlib import Path

from convert.publishing.manifest import Manifest

_LONGEST_NAME = 96  # of a repository on the Hub
_ENDING = "-GGUF"


def repository_name(title: str) -> str:
    """The Hub takes letters, digits, `_`, `.` and `-`, but neither of the last two twice in a row or at an end."""
    plain = unicodedata.normalize("NFKD", title).encode("ascii", errors="ignore").decode()
    name = re.sub(r"[.-]{2,}", "-", re.sub(r"[^\w.]", "-", plain))
    return (name[: _LONGEST_NAME - len(_ENDING)].strip("-.") or "Model") + _ENDING


def upload_command(title: str, folder: Path) -> str:
    exclusion = ["--exclude", "*.partial/*"] if unfinished_folders(folder) else []
    return shlex.join(["hf", "upload", f"YOUR-NAME/{repository_name(title)}", str(folder), ".", *exclusion])


def unfinished_folders(folder: Path) -> list[Path]:
    return sorted(path for pattern in ("*.partial", "*/*.partial") for path in folder.glob(pattern) if path.is_dir())


def leftovers(manifest: Manifest, folder: Path) -> list[str]:
    """A sentence about unfinished work, and one about GGUF files that are not listed, if there are any."""
    sentences = []
    if unfinished := unfinished_folders(folder):
        names = ", ".join(str(path.relative_to(folder)) for path in unfinished)
        sentences.append(
            f"unfinished work is left in {names}; the upload command leaves it out. Finish it, or delete it"
        )
    listed = {folder / file.path for file in manifest.files}
    if stray := sorted({*folder.glob("*.gguf"), *folder.glob("*/*.gguf")} - listed):
        if len(stray) == 1:
            sentences.append(f"{stray[0].name} is no part of this release; an upload would take it")
        else:
            sentences.append(
                f"{len(stray)} files, such as {stray[0].name}, are no part of this release; an upload would take them"
            )
    return sentences
