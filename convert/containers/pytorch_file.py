"""PyTorch's pickled files, loaded without running their code.

torch only tells where each tensor lies. The bytes are then read like any others, since pages touched through
torch's mapping would make memory grow with the model.
"""

import struct
import warnings
import zipfile
from collections.abc import Mapping
from functools import lru_cache
from pickle import UnpicklingError
from typing import Any

from convert.containers.stored import LocalFile, StoredTensor, WeightFile, read_bytes, read_start
from convert.errors import InputError
from convert.remarks import Remarks

_DTYPES = {
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "bool": "BOOL",
    "uint8": "U8",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
}
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "module")
_ZIP_ENTRY = struct.Struct("<26xHH")  # up to the lengths of the name and the extra field


def read_pytorch(file: WeightFile, remarks: Remarks) -> list[StoredTensor]:
    if not isinstance(file, LocalFile):
        raise InputError(f"{file.name} is a PyTorch file, which cannot be read by ranges. Download it first.")
    start = read_start(file)
    is_zip = start.startswith(b"PK")
    if len(start) < 2 or (is_zip and not zipfile.is_zipfile(file.path)):
        raise InputError(f"{file.name} is truncated: its table of contents is missing. Download or save it again.")
    state, addresses = _load(file, mapped=is_zip)
    if not is_zip:
        remarks.note(f"{file.name} is in the format from before PyTorch 1.6, so it is held in memory whole")
    offsets = _storage_offsets(file, addresses) if is_zip else {}
    return [_stored(name, tensor, file, offsets) for name, tensor in state.items()]


def _load(file: LocalFile, *, mapped: bool) -> tuple[dict[str, Any], set[int]]:
    """The tensors by name, and the addresses of all storages."""
    try:
        import torch
    except ImportError:
        raise InputError(
            f"{file.name} is a PyTorch file, and reading it needs the torch extra. "
            "In moe2gguf's folder run `pip install '.[torch]'` (moe2gguf[torch]), or just `pip install torch`."
        ) from None
    addresses = set()

    def note_address(storage: Any, location: str) -> Any:
        if storage.nbytes():
            addresses.add(storage.data_ptr())
        return storage

    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(file.path, map_location=note_address, weights_only=True, mmap=mapped)
    except UnpicklingError:
        raise InputError(
            f"{file.name} is damaged, or holds more than tensors, so that loading it could run code. "
            "Save the state dict alone, best as safetensors."
        ) from None
    except Exception as error:  # torch has no error type for a damaged file
        reason = str(error).partition("\n")[0]
        raise InputError(f"{file.name} is truncated or damaged ({reason:.200}). Download or save it again.") from None
    items = _state_dict(state).items()
    for name, layout in items:  # early bitsandbytes saved this as text
        if str(name).endswith(".weight_format") and isinstance(layout, str) and layout != "row":
            raise InputError(f"{file.name}: {name} is {layout:.40}, a GPU's own tiling. Load and save the model again.")
    tensors = {str(name): tensor for name, tensor in items if isinstance(tensor, torch.Tensor)}
    if not tensors:
        raise InputError(f"{file.name} holds no state dict. Remove it, or save the model's tensors in it by name.")
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_meta or _dtype(tensor) not in _DTYPES:
            raise InputError(f"{file.name}: {name} is not a dense tensor of a known dtype. Save the model as BF16.")
    return tensors, addresses


def _state_dict(state: object) -> Mapping[Any, Any]:
    """The state dict in a loaded file. Trainers nest it under one key or several."""
    if not isinstance(state, Mapping):
        return {}
    seen = set()  # a pickle can hold a cycle
    while id(state) not in seen:
        seen.add(id(state))
        state = next((state[key] for key in _STATE_DICT_KEYS if isinstance(state.get(key), Mapping)), state)
    return state


def _data_offset(file: LocalFile, entry: zipfile.ZipInfo) -> int:
    name_size, extra_size = _ZIP_ENTRY.unpack(read_bytes(file, entry.header_offset, _ZIP_ENTRY.size))
    return int(entry.header_offset + _ZIP_ENTRY.size + name_size + extra_size)


def _dtype(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _storage_offsets(file: LocalFile, addresses: set[int]) -> dict[int, int]:
    """File offsets by address. Empty unless the mapped storages lie exactly as the archive's entries do."""
    try:
        with zipfile.ZipFile(file.path) as archive:
            entries = [entry for entry in archive.infolist() if "/data/" in entry.filename and entry.file_size]
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise InputError(f"{file.name} is damaged: it is not a whole archive. Download or save it again.") from None
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
        raise InputError(f"{file.name} was compressed after saving, so it cannot be mapped. Save it again with torch.")
    offsets = sorted(_data_offset(file, entry) for entry in entries)
    by_address = dict(zip(sorted(addresses), offsets, strict=False))
    is_one_mapping = len(offsets) == len(addresses) and len({key - value for key, value in by_address.items()}) == 1
    return by_address if is_one_mapping else {}


def _stored(name: str, tensor: Any, file: LocalFile, offsets: Mapping[int, int]) -> StoredTensor:
    dtype, shape = _DTYPES[_dtype(tensor)], tuple(tensor.shape)
    offset = offsets.get(tensor.untyped_storage().data_ptr())
    if offset is None or not tensor.is_contiguous() or tensor.is_neg():
        return StoredTensor(name, dtype, shape, _LoadedTensor(tensor, file), 0)
    return StoredTensor(name, dtype, shape, file, offset + tensor.storage_offset() * tensor.element_size())


class _LoadedTensor:
    """A tensor that is not one range of its file, such as a transposed view, as a file of its own."""

    def __init__(self, tensor: Any, file: LocalFile) -> None:
        self.tensor = tensor
        self.name, self.size, self.stamp = file.name, file.size, file.stamp
        self.check_unchanged = file.check_unchanged

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.check_unchanged()
        buffer[:] = _contiguous_bytes(self)[offset : offset + len(buffer)]


@lru_cache(maxsize=2)
def _contiguous_bytes(loaded: _LoadedTensor) -> Any:
    import torch

    return loaded.tensor.detach().resolve_neg().contiguous().reshape(-1).view(torch.uint8).numpy().data
