"""GGUF files as llama.cpp's own reader sees them."""

import gguf


def read_keys(path):
    fields = gguf.GGUFReader(path).fields
    return {name: field.contents() for name, field in fields.items() if not name.startswith("GGUF.")}


def _values(tensor):
    is_integer = tensor.tensor_type == gguf.GGMLQuantizationType.I32
    return tensor.data if is_integer else gguf.quants.dequantize(tensor.data, tensor.tensor_type)


def read_tensors(*paths):
    """Decoded to F32 unless they are integers, in numpy order."""
    return {
        tensor.name: _values(tensor).reshape(tensor.shape[::-1].tolist()).copy()
        for path in paths
        for tensor in gguf.GGUFReader(path).tensors
    }


def read_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def read_raw_tensors(*paths):
    return {tensor.name: tensor.data.tobytes() for path in paths for tensor in gguf.GGUFReader(path).tensors}
