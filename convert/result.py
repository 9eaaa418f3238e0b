"""What a conversion reports. `--json` prints the same fields."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: str  # ggml's name for it, such as BF16
    shape: tuple[int, ...]  # in numpy order
    size: int  # in bytes


@dataclass(frozen=True)
class Result:
    paths: tuple[Path, ...]  # the files written or, in a dry run, those that would be
    size: int  # of all files together, in bytes
    architecture: str
    outtype: str
    dry_run: bool
    tensors: tuple[TensorInfo, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
