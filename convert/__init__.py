"""Convert Hugging Face checkpoints to GGUF. The names below are the whole public API."""

from convert.api import hf2gguf
from convert.errors import ConvertError, InputError, StorageError, UsageError
from convert.result import Result, TensorInfo
from convert.version import __version__

__all__ = [
    "ConvertError",
    "InputError",
    "Result",
    "StorageError",
    "TensorInfo",
    "UsageError",
    "__version__",
    "hf2gguf",
]
