"""Where the output goes, and that it harms no input there."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import gguf

from convert.errors import UsageError
from convert.fileio import user_path
from convert.remarks import Remarks
from convert.sources.stored import LocalFile, WeightFile
from tokenizer import TOKENIZER_FILES

_INPUT_PATTERNS = ("*.json", "*.md", "*.safetensors", "*.bin", "*.pt", "*.pth", *TOKENIZER_FILES)
_PLACEHOLDER = re.compile(r"\{(ftype|outtype|FTYPE|OUTTYPE|)\}")


def default_name(model: gguf.Metadata, outtype: str, *, vocab_only: bool, draft: bool) -> str:
    parts = (None, None, "vocab") if vocab_only else (model.size_label, outtype, None)
    name = gguf.naming_convention(model.name, model.basename, model.finetune, model.version, *parts)
    # A model card must not steer the path.
    return "mtp-" * draft + re.sub(r"[^\w.+-]", "-", name).lstrip(".-")[-200:] + ".gguf"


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


def input_paths(folders: Iterable[Path], files: Iterable[WeightFile]) -> list[Path]:
    found = [path for folder in folders for pattern in _INPUT_PATTERNS for path in folder.glob(pattern)]
    return found + [file.path for file in files if isinstance(file, LocalFile)]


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
