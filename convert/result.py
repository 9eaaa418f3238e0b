"""What a conversion reports. `--json` prints the same fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: str  # ggml's name for it, such as BF16
    shape: tuple[int, ...]  # in numpy order
    size: int  # in bytes


def bits_per_weight(tensors: Sequence[TensorInfo]) -> float:
    return 8 * sum(tensor.size for tensor in tensors) / max(1, sum(prod(tensor.shape) for tensor in tensors))


@dataclass(frozen=True)
class Result:
    paths: tuple[Path, ...]  # the files written or, in a dry run, those that would be
    size: int  # of all files together, in bytes
    architecture: str
    outtype: str
    bits_per_weight: float  # over all tensors; 0 if there are none
    dry_run: bool
    tensors: tuple[TensorInfo, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
