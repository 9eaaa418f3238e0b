"""The division of tensors among files, with llama.cpp's names and keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gguf import GGUFValue, GGUFValueType

from convert.plan.header import aligned, pack_entries, pack_header, tensor_entry, unpadded_size
from convert.plan.model import PlannedFile, PlannedTensor


@dataclass(frozen=True)
class SplitLimits:
    """Zero means no limit."""

    max_size: int = 0
    max_tensors: int = 0
    empty_first: bool = False


def lay_out(
    path: Path, entries: Sequence[bytes], tensors: Sequence[PlannedTensor], limits: SplitLimits
) -> tuple[PlannedFile, ...]:
    whole = _file(path, entries, tensors)
    fits = whole.size <= (limits.max_size or whole.size) and len(tensors) <= (limits.max_tensors or len(tensors))
    if not tensors or (fits and not limits.empty_first):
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


def _group(
    entries: Sequence[bytes], tensors: Sequence[PlannedTensor], limits: SplitLimits
) -> list[list[PlannedTensor]]:
    split_entries = _split_entries(0, 0, 0)
    groups: list[list[PlannedTensor]] = [[]]
    header_size, data_size = unpadded_size([*entries, *split_entries]), 0
    for tensor in tensors:
        entry_size, size = len(tensor_entry(tensor, 0)), aligned(tensor.size)
        too_large = 0 < limits.max_size < aligned(header_size + entry_size) + data_size + size
        too_many = 0 < limits.max_tensors <= len(groups[-1])
        if too_large or too_many or (limits.empty_first and len(groups) == 1):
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
