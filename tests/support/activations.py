"""What llama.cpp multiplies each matrix by, read from its graph as it runs. llama-imatrix takes the same sums."""

import ctypes
from collections import defaultdict
from ctypes import POINTER, c_char, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from tests.support.runtime import draft_logits, runtime_logits


class Tensor(ctypes.Structure):
    """The start of ggml_tensor."""


Tensor._fields_ = [
    ("type", c_int32),
    ("buffer", c_void_p),
    ("ne", c_int64 * 4),
    ("nb", c_size_t * 4),
    ("op", c_int32),
    ("op_params", c_int32 * 16),
    ("flags", c_int32),
    ("src", POINTER(Tensor) * 10),
    ("view_src", c_void_p),
    ("view_offs", c_size_t),
    ("data", c_void_p),
    ("name", c_char * 64),
]


def values_of(tensor, dtype):
    shape, strides = tuple(tensor.ne)[::-1], tuple(tensor.nb)[::-1]
    size = 4 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return np.ndarray(shape, dtype, (c_char * size).from_address(tensor.data), strides=strides)


def mean_squares_in_llama_cpp(path, chunks, states=None, **settings):
    """By tensor: the mean squares of its inputs as [matrices, columns], and the tokens that each matrix saw.

    Given the model's hidden `states` for each chunk, only the MTP layer runs.
    """
    ggml = ctypes.CDLL(str(next((Path(llama_cpp.__file__).parent / "lib").glob("*ggml-base.*"))))
    ggml.ggml_op_name.restype = ctypes.c_char_p
    sums, counts = defaultdict(float), defaultdict(int)

    @llama_cpp.ggml_backend_sched_eval_callback
    def collect(address, is_asking, _):
        node = Tensor.from_address(address)
        operation = ggml.ggml_op_name(node.op)
        if operation not in (b"MUL_MAT", b"MUL_MAT_ID") or not node.src[0].contents.name.startswith(b"blk."):
            return not is_asking
        if is_asking:
            return True
        weight = node.src[0].contents
        name, matrices, columns = weight.name.decode().split(" ")[0], weight.ne[2], weight.ne[0]
        squares = np.square(values_of(node.src[1].contents, np.float32), dtype=np.float64)
        if operation == b"MUL_MAT_ID":
            chosen = values_of(node.src[2].contents, np.int32)[0, 0]
            is_chosen = chosen.reshape(-1) == np.arange(matrices)[:, None]
            sums[name] += is_chosen @ np.broadcast_to(squares[0], (*chosen.shape, columns)).reshape(-1, columns)
            counts[name] += is_chosen.sum(axis=1)
        else:
            by_matrix = squares.reshape(-1, matrices, *squares.shape[2:])
            sums[name] += by_matrix.sum(axis=(0, 2))
            counts[name] += np.full(matrices, by_matrix.shape[0] * by_matrix.shape[2])
        return True

    for number, ids in enumerate(chunks):
        if states is None:
            runtime_logits(path, list(ids), cb_eval=collect, **settings)
        else:
            draft_logits(path, list(ids), states[number], cb_eval=collect, **settings)
    return {name: (sums[name] / np.maximum(counts[name], 1)[:, None], counts[name]) for name in sums}


def read_mean_squares(path):
    """The same from an importance matrix, read with `gguf`."""
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}
    entries = {}
    for name in (name.removesuffix(".in_sum2") for name in tensors if name.endswith(".in_sum2")):
        counts = tensors[f"{name}.counts"].reshape(-1)
        entries[name] = tensors[f"{name}.in_sum2"].reshape(len(counts), -1) / np.maximum(counts, 1)[:, None], counts
    return entries
