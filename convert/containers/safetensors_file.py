"""The header of a safetensors file. The library gives no byte offsets, so it is parsed here."""

from typing import Any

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
    _check_coverage(file, tensors, data_start)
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
        dtype, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        valid = len(shape) <= MAX_AXES and _are_counts((*shape, start, stop))
        if valid and dtype not in DTYPES:
            raise InputError(f"{file.name}: {name} has the unknown dtype {dtype!r:.40}. Save the model as BF16.")
        tensor = StoredTensor(name, dtype, shape, file, data_start + start)
        if valid and tensor.size == stop - start:
            return tensor
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(f"{file.name}: the header's entry for {name} is damaged. {_FETCH_AGAIN}")


def _are_counts(numbers: tuple[Any, ...]) -> bool:
    for number in numbers:  # noqa: SIM110  # a third of the time of `all`, for each of 200,000 tensors
        if type(number) is not int or not 0 <= number < 2**63:
            return False
    return True


def _check_coverage(file: WeightFile, tensors: list[StoredTensor], position: int) -> None:
    """The format has no gaps or overlaps. This also exposes a name given twice, which JSON would hide."""
    for offset, size, name in sorted((tensor.offset, tensor.size, tensor.name) for tensor in tensors):
        if offset != position:
            raise InputError(f"{file.name} is damaged: {name} overlaps another tensor or follows a gap. {_FETCH_AGAIN}")
        position += size
    _require_size(file, position)
    if file.size > position:
        raise InputError(
            f"{file.name} is damaged: {file.size - position:,} bytes follow its last tensor. {_FETCH_AGAIN}"
        )


def _require_size(file: WeightFile, size: int) -> None:
    if file.size < size:
        raise InputError(f"{file.name} is truncated: it has {file.size:,} bytes and needs {size:,}. {_FETCH_AGAIN}")
