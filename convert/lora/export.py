"""An adapter's factors as llama.cpp's `llama_adapter_lora` takes them: repacked as the tensors that they change are."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from arch.base.output import Output, Role
from arch.repack import Concat, Map, Repacker, Reshape, Source, Take, stack, zeros
from arch.runtimes.architectures import runtime_of
from convert.arrays import F32, Array, Scratch
from convert.errors import InputError
from convert.lora.placement import Update
from convert.remarks import Remarks
from convert.rows import RowReader

MERGE_INSTEAD = "Merge the adapter into the model instead, with `hf2gguf --lora`."


def exported_factors(
    outputs: Sequence[Output],
    updates: Sequence[Update],
    architecture: str,
    read_scales: Callable[[Source], list[float]],
    remarks: Remarks,
) -> list[Output]:
    """The `lora_a` and `lora_b` of each output that changes. All that llama.cpp would not apply is refused."""
    by_source: dict[str, list[Update]] = {}
    for update in updates:
        by_source.setdefault(update.rows.weight, []).append(update)
    adapters = runtime_of(architecture).adapters
    by_name = {output.name: output for output in outputs}
    exported: list[Output] = []
    refused: dict[str, None] = {}
    for output in outputs:
        changed = [source.name for source in output.repacker.sources() if source.name in by_source]
        if not changed:
            continue
        rows, column_order = _rows_and_column_order(output.repacker)
        is_ignored_head = output.role is Role.OUTPUT and adapters == "without_head"
        if is_ignored_head or not output.takes_adapter or not all(map(_keeps_columns, rows.walk())):
            source_module = changed[0].removesuffix(".weight").rpartition(".")[2]
            refused[f"{source_module} ({output.module})"] = None
        elif factors := _factors(rows, by_source):
            b, a = factors
            a = a.take(-1, column_order) if column_order else a
            if output.role is Role.EXPERT_DOWN and (scale := by_name.get(output.name.replace(".weight", ".scale"))):
                a = _scaled_by_expert(a, read_scales(scale.repacker.sources()[0]))
            pair = {"a": b, "b": a.transpose()} if output.role is Role.EMBEDDING else {"a": a, "b": b}
            exported += (Output(f"{output.name}.lora_{side}", output.role, pair[side]) for side in "ab")
    if refused:
        raise InputError(f"llama.cpp would load an adapter on {', '.join(refused)} and not apply it. {MERGE_INSTEAD}")
    if adapters is None:
        _report_unchecked(architecture, exported, remarks)
    return exported


def _report_unchecked(architecture: str, exported: Sequence[Output], remarks: Remarks) -> None:
    """A part's modules fare alike in most architectures, but several ignore an adapter on the head."""
    subject = f"llama.cpp's {architecture} is not known to apply"
    if any(factor.role is Role.OUTPUT for factor in exported):
        remarks.warn(f"{subject} an adapter on the output head; compare its answers with those of `hf2gguf --lora`")
    else:
        remarks.note(f"{subject} adapters; compare its answers with those of `hf2gguf --lora`")


def _scaled_by_expert(factor: Repacker, scales: Sequence[float]) -> Repacker:
    """Where a model scales each expert's output, llama.cpp does that before it adds the adapter's."""
    return Concat(tuple(factor.slice(0, expert, expert + 1).scale(scale) for expert, scale in enumerate(scales)))


def _rows_and_column_order(node: Repacker) -> tuple[Repacker, Sequence[int] | None]:
    """The nodes that B goes through, and the order that A's columns take after them."""
    if isinstance(node, Take) and node.axis == len(node.shape) - 1:
        return node.of, node.indices
    if isinstance(node, Reshape) and len(node.shape) == 1:  # a matrix of one row, written as a vector
        return node.of, None
    return node, None


def _keeps_columns(node: Repacker) -> bool:
    if isinstance(node, Map):
        return node.function == "multiply"
    if isinstance(node, Take | Concat):
        return node.axis < len(node.shape) - 1
    return isinstance(node, Source) or (isinstance(node, Reshape) and node.shape[-1] == node.of.shape[-1])


def _factors(node: Repacker, by_source: Mapping[str, list[Update]]) -> tuple[Repacker, Repacker] | None:
    """Return B, whose rows are repacked as the weight's are, and A, which each matrix takes from its rows."""
    *leading, height, columns = node.shape
    owners = [_update_of_matrix(node, matrix * height, by_source) for matrix in range(prod(leading))]
    rank = max(update.right.shape[0] for source in node.sources() for update in by_source.get(source.name, ()))
    if not any(owners):
        return None
    rights = [_padded(owner.right, 0, rank) if owner else zeros(rank, columns) for owner in owners]
    return _as_left_factor(node, by_source, rank), stack(rights).reshape(*leading, rank, columns)


def _update_of_matrix(node: Repacker, first_row: int, by_source: Mapping[str, list[Update]]) -> Update | None:
    """Where gate and up are written as one matrix, its first and last rows come from two sources."""
    first = _update_of_row(node, first_row, by_source)
    if isinstance(node, Concat) and node.axis == len(node.shape) - 2:
        last = _update_of_row(node, first_row + node.shape[-2] - 1, by_source)
        if first and last and first.right != last.right:
            raise InputError(
                f"llama.cpp joins {first.rows.weight} and {last.rows.weight}, so it cannot give each factors of its "
                f"own. {MERGE_INSTEAD}"
            )
        return first or last
    return first


def _update_of_row(node: Repacker, row: int, by_source: Mapping[str, list[Update]]) -> Update | None:
    found: list[Update] = []

    def load(name: str, start: int, stop: int) -> Array:
        found.extend(each for each in by_source.get(name, ()) if each.rows.start <= start < each.rows.stop)
        return np.zeros((stop - start, node.shape[-1]), F32)

    RowReader(load, Scratch()).rows(node, np.array([row]))
    return found[0] if found else None


def _as_left_factor(node: Repacker, by_source: Mapping[str, list[Update]], rank: int) -> Repacker:
    """The same nodes, on sources that are `rank` wide."""
    if isinstance(node, Concat):
        return replace(node, parts=tuple(_as_left_factor(part, by_source, rank) for part in node.parts))
    if isinstance(node, Reshape):
        return Reshape(_as_left_factor(node.of, by_source, rank), (*node.shape[:-1], rank))
    if isinstance(node, Take | Map):
        return replace(node, of=_as_left_factor(node.of, by_source, rank))
    (source,) = node.sources()
    parts, position = [], 0
    for update in sorted(by_source.get(source.name, ()), key=lambda update: update.rows.start):
        parts += [zeros(update.rows.start - position, rank), _padded(update.left.scale(update.scale), 1, rank)]
        position = update.rows.stop
    parts.append(zeros(prod(source.shape[:-1]) - position, rank))
    return Concat(tuple(part for part in parts if part.shape[0])).reshape(*source.shape[:-1], rank)


def _padded(factor: Repacker, axis: int, rank: int) -> Repacker:
    shape = [rank - size if number == axis else size for number, size in enumerate(factor.shape)]
    return Concat((factor, zeros(*shape)), axis) if shape[axis] else factor
