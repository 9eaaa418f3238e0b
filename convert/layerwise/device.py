"""The device that runs the layers: how much it takes at once, and what makes torch fast and lean on it."""

import ctypes
import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from convert.errors import UsageError

_aten = torch.ops.aten
# Every linear layer, `@` and einsum comes down to one of these. Their last two tensors are the factors.
PRODUCTS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm)
_PLAIN_PRODUCTS = {each.default for each in PRODUCTS}  # other overloads name the type of their result

CPU_STATE_BYTES = 4 * 10**8
CPU_BATCH_TOKENS = 2048
_CPU_BATCH_VALUES = 2**24
_ASSUMED_MEMORY = 16 * 10**9  # of an accelerator that does not tell

_LEAST_ROWS, _LEAST_WEIGHTS = 16, 2**18  # below these, MKL is as fast as oneDNN
# oneDNN compiles and keeps 2 MB of code for each shape that it meets, so it must meet only a few.
_SIZE_STEP = 32
_LEAST_BF16_WIDTH = 1024


@dataclass(frozen=True)
class Device:
    place: torch.device
    state_bytes: int  # hidden states stay in its memory up to this size
    batch_tokens: int
    batch_values: int  # in the widest activation of a batch
    has_fast_bf16: bool

    @property
    def is_cpu(self) -> bool:
        return self.place.type == "cpu"


def usable_device(name: str) -> Device:
    if name == "auto":
        name = str(torch.accelerator.current_accelerator()) if torch.accelerator.is_available() else "cpu"
    try:
        place = torch.device(name)
        torch.ones(1, device=place).item()
    except Exception as error:  # each backend fails in its own way
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"--device {name} cannot be used ({reason:.200}). Give another, such as cpu.") from None
    has_bf16 = _has_fast_bf16(place)
    if place.type == "cpu":
        return Device(torch.device("cpu"), CPU_STATE_BYTES, CPU_BATCH_TOKENS, _CPU_BATCH_VALUES, has_bf16)
    is_cuda = place.type == "cuda"
    free, total = torch.cuda.mem_get_info(place) if is_cuda else (_ASSUMED_MEMORY // 2, _ASSUMED_MEMORY)
    # Batches go by the whole memory, so that results do not depend on what else runs.
    return Device(place, free // 2, total // 10**7, total // 300, has_bf16)


@contextmanager
def computing(threads: int) -> Iterator[None]:
    earlier_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with _sleeping_while_idle(), FastProducts(), torch.no_grad():  # type: ignore[no-untyped-call]
            yield
    finally:
        torch.set_num_threads(earlier_threads)
        return_freed_memory()


@contextmanager
def _sleeping_while_idle() -> Iterator[None]:
    """torch's threads spin while they wait for each other, which beside one busy process takes most of the time.

    OMP_WAIT_POLICY would end that, but is read only as torch is imported. GNU OpenMP also stops spinning while it has
    more threads than there are cores, so a second team is kept, with nothing to do.
    """
    with ThreadPoolExecutor(1, "idle") as leader:
        leader.submit(torch.ones, 2**20).result()
        yield


def return_freed_memory() -> None:
    """glibc keeps the memory of freed tensors under 32 MB, and reuses it so poorly that the peak can grow by half."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class FastProducts(TorchDispatchMode):
    """With AVX-512, large products go through oneDNN. torch gives F32 to MKL, which is half as fast on AMD's.

    It also takes a product of F32 with BF16, as where a model multiplies by a linear layer's weight itself.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PLAIN_PRODUCTS and len({each.dtype for each in args}) > 1:
            args = [each.float() for each in args]
        if func is _aten.mm.default and _suits_onednn(args[0], args[1], _LEAST_WEIGHTS):
            return _onednn_product(*args)
        return func(*args, **(kwargs or {}))


def product(inputs: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """The same for threads of our own, where no dispatch mode holds."""
    return _onednn_product(inputs, matrix) if _suits_onednn(inputs, matrix, _LEAST_WEIGHTS // 4) else inputs @ matrix


def fast_dtype(like: torch.Tensor) -> torch.dtype:
    """For products with a square matrix that need little precision. A small one would gain nothing from BF16."""
    return torch.bfloat16 if len(like) >= _LEAST_BF16_WIDTH and _has_fast_bf16(like.device) else torch.float32


def _has_fast_bf16(place: torch.device) -> bool:
    if place.type == "cpu":
        return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return place.type == "cuda" and torch.cuda.get_device_capability(place) >= (8, 0)


def padded_count(tokens: int) -> int:
    """Each expert gets another number of tokens, so those are made up to one of four numbers in each doubling."""
    return tokens + -tokens % max(_SIZE_STEP, 2 ** tokens.bit_length() // 8)


@cache
def _prefers_onednn() -> bool:
    has_onednn = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return has_onednn and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _suits_onednn(inputs: torch.Tensor, matrix: torch.Tensor, least_weights: int) -> bool:
    is_large = len(inputs) >= _LEAST_ROWS and matrix.numel() >= max(1, least_weights)
    is_dense = matrix.is_contiguous() or matrix.T.is_contiguous()
    has_round_sizes = all(size % _SIZE_STEP == 0 for size in matrix.shape)
    is_float = matrix.dtype in (torch.float32, torch.bfloat16)
    return is_large and is_dense and has_round_sizes and is_float and matrix.is_cpu and _prefers_onednn()


def _onednn_product(inputs: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    rows = len(inputs)
    if missing := padded_count(rows) - rows:
        inputs = torch.nn.functional.pad(inputs, (0, 0, 0, missing))
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(inputs, matrix.T, None, "none", [], "")
    return result[:rows]
