"""What makes torch fast and lean on a CPU."""

import ctypes
import platform
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_LEAST_ROWS, _LEAST_WEIGHTS = 16, 2**18  # below these, MKL is as fast
# oneDNN compiles and keeps 2 MB of code for each shape that it meets, so it must meet only a few.
_SIZE_STEP = 32


def fast_products(device: torch.device) -> AbstractContextManager[Any]:
    """With AVX-512, large products go through oneDNN. torch gives F32 to MKL, which is half as fast on AMD's."""
    has_onednn = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    is_faster = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _ThroughOneDnn() if has_onednn and is_faster else nullcontext()  # type: ignore[no-untyped-call]


class _ThroughOneDnn(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.mm.default and _suits_onednn(*args):
            return _product(*args)
        return func(*args, **(kwargs or {}))


def _suits_onednn(inputs: torch.Tensor, matrix: torch.Tensor) -> bool:
    is_large = len(inputs) >= _LEAST_ROWS and matrix.numel() >= _LEAST_WEIGHTS
    is_dense = matrix.is_contiguous() or matrix.T.is_contiguous()
    has_round_sizes = all(size % _SIZE_STEP == 0 for size in matrix.shape)
    return is_large and is_dense and has_round_sizes and matrix.is_cpu and matrix.dtype == torch.float32


def _product(inputs: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Each expert gets another number of tokens, so those are made up to one of four numbers in each doubling."""
    rows = len(inputs)
    step = max(_SIZE_STEP, 2 ** rows.bit_length() // 8)
    if missing := -rows % step:
        inputs = torch.nn.functional.pad(inputs, (0, 0, 0, missing))
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(inputs, matrix.T, None, "none", [], "")
    return result[:rows]


def return_freed_memory() -> None:
    """glibc keeps the memory of freed tensors under 32 MB, and reuses it so poorly that the peak can grow by half."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
