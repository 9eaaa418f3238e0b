"""The files of a source that no output may overwrite."""

from collections.abc import Iterable
from pathlib import Path

from convert.containers.stored import LocalFile, WeightFile
from tokenizer import TOKENIZER_FILES

_PATTERNS = ("*.json", "*.md", "*.safetensors", "*.bin", "*.pt", "*.pth", *TOKENIZER_FILES)


def input_paths(folders: Iterable[Path], files: Iterable[WeightFile]) -> list[Path]:
    found = [path for folder in folders for pattern in _PATTERNS for path in folder.glob(pattern)]
    return found + [file.path for file in files if isinstance(file, LocalFile)]
