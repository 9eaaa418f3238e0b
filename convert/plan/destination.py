"""Where the output goes, and that it harms no input there."""

import os
import re
from collections.abc import Collection, Iterable
from itertools import chain, count
from pathlib import Path

from convert.errors import UsageError
from convert.fileio import user_path
from convert.model.model import Kind
from convert.remarks import Remarks

_PREFIXES = {Kind.DRAFT: "mtp-", Kind.PROJECTOR: "mmproj-"}
_PLACEHOLDER = re.compile(r"\{(ftype|outtype|FTYPE|OUTTYPE|)\}")


def default_name(stem: str, outtype: str, kind: Kind) -> str:
    name = f"{stem}-vocab" if kind is Kind.VOCABULARY else f"{stem}-{outtype.upper()}"
    return _PREFIXES.get(kind, "") + harmless_name(name)


def harmless_name(stem: str) -> str:
    """A model card must not steer the path."""
    return re.sub(r"[^\w.+-]", "-", stem).lstrip(".-")[-200:] + ".gguf"


def output_path(outfile: str | Path | None, folder: Path, name: str, outtype: str, remarks: Remarks) -> Path:
    """`outfile` with its placeholders filled; for a folder or None, `name` in it or in `folder`."""
    if outfile is None:
        if not os.access(folder, os.W_OK) or not folder.stat().st_mode & 0o222:
            remarks.note(f"{folder} is read-only, so the output goes to the current folder")
            return Path(name)
        return folder / name
    filled = _PLACEHOLDER.sub(lambda match: outtype.upper() if match[1].isupper() else outtype, str(outfile))
    path = user_path(filled)
    return path / name if path.is_dir() or filled.endswith(("/", os.sep)) else path


def free_path(path: Path, taken: Collection[Path] = ()) -> Path:
    """`path`, with a number added if a file has that name."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(each for each in chain([path], numbered) if not os.path.lexists(each) and each not in taken)


def check_replaceable(paths: Iterable[Path], inputs: Iterable[Path]) -> None:
    by_identity = {_identity(path): path for path in inputs if path.exists()}
    for path in filter(Path.exists, paths):
        if not path.is_file():
            raise UsageError(f"{path} is not a regular file, so it cannot be the output. Choose another --outfile.")
        if same := by_identity.get(_identity(path)):
            raise UsageError(f"the output {path} would overwrite the input {same}. Choose another --outfile.")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
