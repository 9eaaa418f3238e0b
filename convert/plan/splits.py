"""The division of tensors among files, with llama.cpp's names and keys."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValue, GGUFValueType

from convert.containers.gguf_packing import aligned, pack_entries, pack_header, tensor_entry, unpadded_size
from convert.errors import UsageError
from convert.plan.plan import Plan, PlannedFile, PlannedTensor
from convert.specs import SplitSpec

_MAX_FILES = 2**16 - 1


def lay_out(
    path: Path,
    entries: Sequence[bytes],
    tensors: Sequence[PlannedTensor],
    limits: SplitSpec,
    alignment: int = GGUF_DEFAULT_ALIGNMENT,
) -> tuple[PlannedFile, ...]:
    whole = planned_file(path, entries, tensors, alignment)
    too_large = 0 < limits.split_max_size < whole.size
    too_many = 0 < limits.split_max_tensors < len(tensors)
    if not tensors or not (too_large or too_many or limits.no_tensor_first_split):
        return (whole,)
    # Each file of a split has an alignment of its own.
    later_entries = [] if alignment == GGUF_DEFAULT_ALIGNMENT else pack_entries({"general.alignment": alignment})
    groups = _group(entries, later_entries, tensors, limits, alignment)
    if len(groups) > _MAX_FILES:
        raise UsageError(
            f"a split has at most {_MAX_FILES:,} files, and this would have {len(groups):,}. Raise the limit."
        )
    return tuple(
        planned_file(
            _split_path(path, number, len(groups)),
            [*(entries if number == 0 else later_entries), *_split_entries(number, len(groups), len(tensors))],
            group,
            alignment,
        )
        for number, group in enumerate(groups)
    )


def move_plan(plan: Plan, path: Path) -> Plan:
    """No byte of a plan depends on its path."""
    count = len(plan.files)
    paths = [_split_path(path, number, count) for number in range(count)] if plan.files[0].path != plan.path else [path]
    files = tuple(replace(file, path=each) for file, each in zip(plan.files, paths, strict=True))
    return replace(plan, path=path, files=files)


def _split_path(path: Path, number: int, count: int) -> Path:
    return path.with_name(f"{path.name.removesuffix('.gguf')}-{number + 1:05}-of-{count:05}.gguf")


def _group(
    entries: Sequence[bytes],
    later_entries: Sequence[bytes],
    tensors: Sequence[PlannedTensor],
    limits: SplitSpec,
    alignment: int,
) -> list[list[PlannedTensor]]:
    split_entries = _split_entries(0, 0, 0)
    groups: list[list[PlannedTensor]] = [[]]
    header_size, data_size = unpadded_size([*entries, *split_entries]), 0
    for tensor in tensors:
        entry_size = len(tensor_entry(tensor, 0))
        size = aligned(tensor.size, alignment)
        too_large = 0 < limits.split_max_size < aligned(header_size + entry_size, alignment) + data_size + size
        too_many = 0 < limits.split_max_tensors <= len(groups[-1])
        if too_large or too_many or (limits.no_tensor_first_split and len(groups) == 1):
            groups.append([])
            header_size, data_size = unpadded_size([*later_entries, *split_entries]), 0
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


def planned_file(path: Path, entries: Sequence[bytes], tensors: Sequence[PlannedTensor], alignment: int) -> PlannedFile:
    header, (*offsets, size) = pack_header(entries, tensors, alignment)
    return PlannedFile(path, header, tuple(tensors), tuple(offsets), size)
