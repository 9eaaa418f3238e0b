"""What kernels are made with: the decorators that compile them, bit casts, and 16-bit float conversions.

LLVM can vectorise all of these. numba widens integer arithmetic to 64 bits, so results are cast back to keep the lanes
narrow.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import intrinsic, overload

from convert.collector import collector_paused
from convert.remarks import doing

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

COMPILING = "compiling, which only the first run needs"
MAGNITUDE = np.uint32(0x7FFFFFFF)
# Kernels allocate nothing, so they do without numba's runtime, which is slow to start.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_SOURCE_CHECKSUM = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py")))))


class _ForgivingCache(FunctionCache):  # type: ignore[misc]  # numba has no type information
    """numba's cache of compiled kernels, made harmless: what cannot be loaded or saved is compiled again."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            # The public method would first load all of numba's compiler, which takes longer than importing it.
            return self._load_overload(sig, target_context)
        except Exception:  # unpickling a file that a power cut has emptied or torn can raise anything
            with suppress(OSError):
                self.flush()  # saving reads the index, so it must be sound by then
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):  # a full disk, or an index that could not be mended
            super().save_overload(sig, data)


def kernel(function: FunctionT) -> FunctionT:
    """Compile a function that runs without the GIL."""
    # numba's cache goes by this name and by the function's own file, and would miss a change in a helper's.
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:08x}"
    dispatcher = numba.njit(function, nogil=True, **_OPTIONS)
    with suppress(RuntimeError):  # there is no writable folder for it
        dispatcher._cache = _ForgivingCache(dispatcher.py_func)
    dispatcher.compile = doing(COMPILING)(collector_paused()(dispatcher.compile))
    return cast(FunctionT, dispatcher)


def awaits_caching(compiled: Any) -> bool:
    """Whether a kernel has a cache, with nothing in it yet."""
    cache = compiled._cache
    with suppress(Exception):  # as when loading
        return isinstance(cache, _ForgivingCache) and not compiled.signatures and not cache._cache_file._load_index()
    return False


def inline(function: FunctionT) -> FunctionT:
    """Compile a helper of kernels."""
    return cast(FunctionT, numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS))


def in_callers_frame(function: FunctionT) -> FunctionT:
    """A helper whose `on_stack` memory outlives its own call."""
    return cast(FunctionT, numba.njit(function, inline="always", **_OPTIONS))


def _instruction(result: Any, argument: Any, emit: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    def typer(context: Any, value: Any) -> Any:
        return result(argument), lambda context, builder, signature, values: emit(builder, values[0])

    return cast(Callable[[Any], Any], intrinsic(typer))


def _has_half_instructions() -> bool:
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return "+f16c" in features or triple.startswith(("aarch64", "arm64"))


float_from_bits = _instruction(types.float32, types.uint32, lambda ir_, x: ir_.bitcast(x, ir.FloatType()))
bits_of = _instruction(types.uint32, types.float32, lambda ir_, x: ir_.bitcast(x, ir.IntType(32)))


@inline
def _software_half(value: Any) -> Any:
    magnitude = np.uint32(min(np.uint32(bits_of(value) & MAGNITUDE), np.uint32(0x47800000)))
    # Adding one half makes the FPU round a subnormal result into the lowest bits.
    subnormal = np.uint32(bits_of(float_from_bits(magnitude) + np.float32(0.5)) - 0x3F000000)
    normal = np.uint32((magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13)
    return np.uint16(((bits_of(value) >> 16) & 0x8000) | (subnormal if magnitude < 0x38800000 else normal))


@inline
def _software_unhalf(half: Any) -> Any:
    shifted = np.uint32((half & 0x7FFF) << 13)
    finite = bits_of(float_from_bits(shifted) * np.float32(2.0**112))
    magnitude = np.uint32(shifted | 0x7F800000) if shifted >= 0x0F800000 else finite
    return float_from_bits(np.uint32(magnitude | ((half & 0x8000) << 16)))


to_half: Callable[[Any], Any] = _software_half
from_half: Callable[[Any], Any] = _software_unhalf
if _has_half_instructions():  # without them LLVM calls a routine that numba does not link
    to_half = _instruction(
        types.uint16, types.float32, lambda ir_, x: ir_.bitcast(ir_.fptrunc(x, ir.HalfType()), ir.IntType(16))
    )
    from_half = _instruction(
        types.float32, types.uint16, lambda ir_, x: ir_.fpext(ir_.bitcast(x, ir.HalfType()), ir.FloatType())
    )


@inline
def to_bfloat(value: Any) -> Any:
    """Round a finite F32 to the nearest BF16, ties to even."""
    bits = bits_of(value)
    return np.uint16(np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


def widen(value: Any) -> Any:
    """An element of a BF16, F16 or F32 array as F32."""
    raise NotImplementedError("only kernels can call this")


def _widen(value):  # type: ignore[no-untyped-def]  # numba compares this signature with the lambdas'
    if value == types.uint16:
        return lambda value: float_from_bits(np.uint32(np.uint32(value) << 16))
    if value == types.int16:
        return lambda value: from_half(np.uint16(value))
    return lambda value: value


overload(widen, jit_options={"forceinline": True})(_widen)


@inline
def magnitude_bits(value: Any) -> Any:
    """The bits of |value|. They order as the values do, and NaN is above infinity."""
    return np.uint32(bits_of(value) & MAGNITUDE)
