"""What the jobs report. `--json` prints the same fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Self

from convert.model.model import plain_keys
from convert.plan.placement import Placement, Tensor
from convert.plan.plan import Plan
from convert.plan.rounding import LayerError
from convert.plan.running import server_command
from convert.remarks import Remarks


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
    bits_per_weight: float  # over all tensors; 0 if there are none
    dry_run: bool
    tensors: tuple[TensorInfo, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    modelfile: Path | None = None  # with the target `ollama`
    imatrix: Path | None = None  # with the option `calibrate`
    tensor_type_file: Path | None = None  # with a size or a machine; the option of this name replays it
    layer_errors: tuple[LayerError, ...] = ()  # if this run has rounded with error feedback
    placement: Placement | None = None  # with the options `vram` and `ram`
    run_command: str | None = None  # for a POSIX shell

    @classmethod
    def of(cls, plan: Plan, remarks: Remarks, placement: Placement | None = None, *, dry_run: bool) -> Self:
        tensors = tuple(TensorInfo(each.name, each.type.name, each.shape, each.size) for each in plan.tensors)
        names, keys = [each.name for each in tensors], plain_keys(plan.keys)
        return cls(
            **vars(Written.of(plan, remarks)),
            architecture=plan.architecture,
            outtype=plan.outtype,
            bits_per_weight=bits_per_weight(tensors),
            dry_run=dry_run,
            tensors=tensors,
            placement=placement,
            run_command=server_command(plan.files[0].path, keys, names, remarks.run_flags, placement),
        )


@dataclass(frozen=True)
class Written:
    """The result of a job whose output is not GGUF."""

    paths: tuple[Path, ...]
    size: int
    warnings: tuple[str, ...]
    notes: tuple[str, ...]

    @classmethod
    def of(cls, plan: Plan, remarks: Remarks) -> Self:
        paths = tuple(file.path.absolute() for file in plan.files)
        return cls(paths, plan.size, tuple(remarks.warnings), tuple(remarks.notes))


def bits_per_weight(tensors: Sequence[Tensor]) -> float:
    return 8 * sum(tensor.size for tensor in tensors) / max(1, sum(prod(tensor.shape) for tensor in tensors))
