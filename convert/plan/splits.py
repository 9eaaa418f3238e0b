"""The division of tensors among files, with llama.cpp's names and keys."""

from collections.abc import Sequence
from pathlib import Path

from gguf import GGUFValue, GGUFValueType

from convert.containers.gguf_packing import aligned, pack_entries, pack_header, tensor_entry, unpadded_size
from convert.plan.plan import PlannedFile, PlannedTensor
from convert.specs import SplitSpec


def lay_out(
    path: Path, entries: Sequence[bytes], tensors: Sequence[PlannedTensor], limits: SplitSpec
) -> tuple[PlannedFile, ...]:
    whole = _file(path, entries, tensors)
    too_large = 0 < limits.split_max_size < whole.size
    too_many = 0 < limits.split_max_tensors < len(tensors)
    if not tensors or not (too_large or too_many or limits.no_tensor_first_split):
        return (whole,)
    groups = _group(entries, tensors, limits)
    stem = path.name.removesuffix(".gguf")
    return tuple(
        _file(
            path.with_name(f"{stem}-{number + 1:05}-of-{len(groups):05}.gguf"),
            [*(entries if number == 0 else ()), *_split_entries(number, len(groups), len(tensors))],
            group,
        )
        for number, group in enumerate(groups)
    )


def _group(entries: Sequence[bytes], tensors: Sequence[PlannedTensor], limits: SplitSpec) -> list[list[PlannedTensor]]:
    split_entries = _split_entries(0, 0, 0)
    groups: list[list[PlannedTensor]] = [[]]
    header_size, data_size = unpadded_size([*entries, *split_entries]), 0
    for tensor in tensors:
        entry_size, size = len(tensor_entry(tensor, 0)), aligned(tensor.size)
        too_large = 0 < limits.split_max_size < aligned(header_size + entry_size) + data_size + size
        too_many = 0 < limits.split_max_tensors <= len(groups[-1])
        if too_large or too_many or (limits.no_tensor_first_split and len(groups) == 1):
            groups.append([])
            header_size, data_size = unpadded_size(split_entries), 0
        groups[-1].append(tensor)
        header_size, data_size = header_size + entry_size, data_size + size
    return groups


def _split_entries(number: int, count: int, tensor_count: int) -> list[bytes]:
    return pack_entries(
        {
            "split.no": GGUFValue(number, GGUFValueType.UINT16),
            "split.count": GGUFValue(count, GGUFValueType.UINT16),
            "split.tensors.count": GGUFValue(tensor_count, GGUFValueType.INT32),
        }
    )


def _file(path: Path, entries: Sequence[bytes], tensors: Sequence[PlannedTensor]) -> PlannedFile:
    header, (*offsets, size) = pack_header(entries, tensors)
    return PlannedFile(path, header, tuple(tensors), tuple(offsets), size)
