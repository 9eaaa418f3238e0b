"""GGUF files of full-size models, with a header and a hole where the weights would be."""

import os
from math import prod

import gguf
import numpy as np

from arch.base.output import Role
from arch.matching.binding import describe
from convert.containers.gguf_packing import typed_keys
from tests.support.full_size import bound_at_full_size

TYPES = {**dict.fromkeys((Role.NORM, Role.ROUTER, Role.BIAS, Role.CONSTANT), np.float32), Role.INDEX: np.int32}


def write_header(config, path):
    family, binding = bound_at_full_size(config)
    writer = gguf.GGUFWriter(path, family.gguf_architecture)
    tokens = next(each.repacker.shape[0] for each in binding.outputs if each.name == "token_embd.weight")
    keys = {key: tokens if "vocab_size" in key else value for key, value in describe(family).metadata.items()}
    keys |= {"tokenizer.ggml.model": "none", f"{family.gguf_architecture}.vocab_size": tokens}
    for key, typed in typed_keys(keys).items():
        writer.add_key_value(key, typed.value, typed.type, typed.sub_type)
    size = 0
    for output in binding.outputs:
        dtype, shape = np.dtype(TYPES.get(output.role, np.float16)), output.repacker.shape
        writer.add_tensor_info(output.name, shape, dtype, prod(shape) * dtype.itemsize)
        size += prod(shape) * dtype.itemsize + 64
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + size)
    return path
