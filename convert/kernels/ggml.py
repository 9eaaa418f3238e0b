"""ggml's own encoder, from the library inside llama-cpp-python. The IQ types come from here."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import F32, Array
from convert.errors import UsageError

_ABORTING_WITHOUT_IMPORTANCE = (Type.IQ1_S, Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS)
_LARGEST_IMPORTANCE = 1e9  # beyond this, ggml's sums could overflow, and it would abort


def quantise(rows: Array, type_: Type, importance: Array | None, out: Array) -> None:
    """`rows` are F32. ctypes releases the GIL."""
    if importance is None and type_ in _ABORTING_WITHOUT_IMPORTANCE:
        importance = np.ones(rows.shape[1], F32)
    elif importance is not None and importance.max() > _LARGEST_IMPORTANCE:
        importance = importance / importance.max()
    out[:] = 0  # the encoders skip parts of blocks that are all zero
    guide = None if importance is None else importance.ctypes.data
    _quantize_chunk()(type_, rows.ctypes.data, out.ctypes.data, 0, *rows.shape, guide)


@cache
def _quantize_chunk() -> Callable[..., int]:
    # Importing llama_cpp would load all of llama.cpp, and a GPU's runtime with it.
    spec = find_spec("llama_cpp")
    folder = Path(spec.origin if spec and spec.origin else "llama_cpp").with_name("lib")
    found = [path for name in ("libggml-base.so", "*ggml-base.dylib", "*ggml-base.dll") for path in folder.glob(name)]
    try:
        function = ctypes.CDLL(str(found[0])).ggml_quantize_chunk
    except (AttributeError, IndexError, OSError) as error:
        raise UsageError(
            f"IQ types need ggml's library, and none in {folder} loads. Install llama-cpp-python again."
        ) from error
    function.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    function.restype = ctypes.c_size_t
    return function
