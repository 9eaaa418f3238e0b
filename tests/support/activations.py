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
    """By tensor: the mean squares of its inputs as [matrices, columns], and the tokens that each matrix saw."""
    return {
        name: (
            np.stack([np.square(each).sum(axis=0) / max(1, len(each)) for each in inputs]),
            np.array([*map(len, inputs)]),
        )
        for name, inputs in inputs_in_llama_cpp(path, chunks, states, **settings).items()
    }


def inputs_in_llama_cpp(path, chunks, states=None, **settings):
    """By tensor, for each of its matrices: [tokens, columns].

    Given the model's hidden `states` for each chunk, only the MTP layer runs.
    """
    ggml = ctypes.CDLL(str(next((Path(llama_cpp.__file__).parent / "lib").glob("*ggml-base.*"))))
    ggml.ggml_op_name.restype = ctypes.c_char_p
    products = defaultdict(list)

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
        inputs = values_of(node.src[1].contents, np.float32).astype(np.float64)
        if operation == b"MUL_MAT_ID":
            chosen = values_of(node.src[2].contents, np.int32)[0, 0]
            inputs = np.broadcast_to(inputs[0], (*chosen.shape, columns))
            products[name].append([inputs[chosen == matrix] for matrix in range(matrices)])
        else:
            by_matrix = inputs.reshape(-1, matrices, *inputs.shape[2:]).swapaxes(0, 1)
            products[name].append(by_matrix.reshape(matrices, -1, columns))
        return True

    for number, ids in enumerate(chunks):
        if states is None:
            runtime_logits(path, list(ids), cb_eval=collect, **settings)
        else:
            draft_logits(path, list(ids), states[number], cb_eval=collect, **settings)
    return {name: [np.concatenate(parts) for parts in zip(*each, strict=True)] for name, each in products.items()}


def read_mean_squares(path):
    """The same from an importance matrix, read with `gguf`."""
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}
    entries = {}
    for name in (name.removesuffix(".in_sum2") for name in tensors if name.endswith(".in_sum2")):
        counts = tensors[f"{name}.counts"].reshape(-1)
        entries[name] = tensors[f"{name}.in_sum2"].reshape(len(counts), -1) / np.maximum(counts, 1)[:, None], counts
    return entries
