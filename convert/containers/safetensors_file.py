"""The header of a safetensors file. The library gives no byte offsets, so it is parsed here."""

from functools import lru_cache
from math import prod
from typing import Any

from arch.repack import Shape
from convert.containers.jsonfile import parse_object
from convert.containers.stored import DTYPES, StoredTensor, WeightFile, read_bytes, read_start
from convert.errors import InputError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_HEADER_VALUES = 5_000_000
MAX_AXES = 8
_LENGTH_BYTES = 8
_FETCH_AGAIN = "Download or save it again."


def read_safetensors(file: WeightFile) -> list[StoredTensor]:
    header, data_start = _read_header(file)
    header.pop("__metadata__", None)
    tensors = [_tensor(file, name, entry, data_start) for name, entry in header.items()]
    _check_coverage(file, header, data_start)
    return tensors


def saving_library(file: WeightFile) -> object:
    """What the header says under `format`, such as "pt" or "mlx"."""
    metadata = _read_header(file)[0].get("__metadata__")
    return metadata.get("format") if isinstance(metadata, dict) else None


def _read_header(file: WeightFile) -> tuple[dict[str, Any], int]:
    """The header, and where the data starts."""
    start = read_start(file)
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    data_start = _LENGTH_BYTES + length
    if len(start) > _LENGTH_BYTES and start[_LENGTH_BYTES:][:1] != b"{":
        raise InputError(f"{file.name} is not a safetensors file: it has no header. {_FETCH_AGAIN}")
    if length > MAX_HEADER_BYTES:
        raise InputError(f"{file.name} claims a header past the limit of {MAX_HEADER_BYTES:,} bytes. {_FETCH_AGAIN}")
    _require_size(file, data_start)
    data = read_bytes(file, _LENGTH_BYTES, length)
    return parse_object(data, f"the header of {file.name}", MAX_HEADER_VALUES), data_start


def _tensor(file: WeightFile, name: str, entry: Any, data_start: int) -> StoredTensor:
    try:
        dtype, (start, stop) = entry["dtype"], entry["data_offsets"]
        shape, count = _checked_shape(*entry["shape"])
        if dtype not in DTYPES:
            raise InputError(f"{file.name}: {name} has the unknown dtype {dtype!r:.40}. Save the model as BF16.")
        if type(start) is type(stop) is int and start >= 0 and stop - start == count * DTYPES[dtype].itemsize:
            return StoredTensor(name, dtype, shape, file, data_start + start)
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(f"{file.name}: the header's entry for {name} is damaged. {_FETCH_AGAIN}")


@lru_cache(maxsize=1024, typed=True)  # hundreds of thousands of experts share a few shapes
def _checked_shape(*sizes: Any) -> tuple[Shape, int]:
    """The shape, and the number of its elements."""
    if len(sizes) > MAX_AXES or not all(type(size) is int and 0 <= size < 2**63 for size in sizes):
        raise ValueError(sizes)
    return sizes, prod(sizes)


def _check_coverage(file: WeightFile, header: dict[str, Any], data_start: int) -> None:
    """The format has no gaps or overlaps. This also exposes a name given twice, which JSON would hide."""
    end = 0
    spans: list[Any] = [(*entry["data_offsets"], name) for name, entry in header.items()]
    for start, stop, name in sorted(spans):
        if start != end:
            raise InputError(f"{file.name} is damaged: {name} overlaps another tensor or follows a gap. {_FETCH_AGAIN}")
        end = stop
    position = data_start + end
    _require_size(file, position)
    if file.size > position:
        raise InputError(
            f"{file.name} is damaged: {file.size - position:,} bytes follow its last tensor. {_FETCH_AGAIN}"
        )


def _require_size(file: WeightFile, size: int) -> None:
    if file.size < size:
        raise InputError(f"{file.name} is truncated: it has {file.size:,} bytes and needs {size:,}. {_FETCH_AGAIN}")
