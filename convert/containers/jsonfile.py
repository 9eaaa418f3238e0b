"""The JSON reader of `tokenizer.files`, with the limits of a config and the errors of `convert`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from convert.errors import InputError
from tokenizer import TokenizerError, files

MAX_CONFIG_BYTES = 16_000_000
MAX_CONFIG_VALUES = 1_000_000


@contextmanager
def _input_errors() -> Iterator[None]:
    try:
        yield
    except TokenizerError as error:
        raise InputError(str(error)) from None


refuse_lfs_pointer = _input_errors()(files.refuse_lfs_pointer)
require_file = _input_errors()(files.require_file)


@_input_errors()
def read_object(path: Path, max_bytes: int = MAX_CONFIG_BYTES, max_values: int = MAX_CONFIG_VALUES) -> dict[str, Any]:
    return parse_object(files.read_limited(path, max_bytes), str(path), max_values)


@_input_errors()
def parse_object(data: bytes, name: str, max_values: int) -> dict[str, Any]:
    return files.parse_object(data, name, files.Limits(max_values))
