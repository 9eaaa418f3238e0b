"""Which entry of an importance matrix guides which tensor, and what is missing."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from pathlib import PureWindowsPath

from arch.output import Metadata
from convert.containers.imatrix import Entry, Imatrix
from convert.errors import InputError, UsageError
from convert.plan.plan import PlannedTensor
from convert.plan.presets import EMBEDDINGS, needs_imatrix
from convert.remarks import Remarks
from convert.tensor_types import bits_per_weight

IMATRIX_PREFIX = "quantize.imatrix."


def attach_importance(
    tensors: Sequence[PlannedTensor], imatrix: Imatrix | None, outtype: str, remarks: Remarks
) -> list[PlannedTensor]:
    attached = [replace(each, importance=entry_for(each, imatrix)) if _is_searched(each) else each for each in tensors]
    searched = list(filter(_is_searched, attached))
    if imatrix and tensors and not any(tensor.name in imatrix.entries for tensor in tensors):
        raise InputError(f"--imatrix {imatrix.path} names no tensor of this model. Use one made from this model.")
    for tensor in searched:
        if not tensor.importance and needs_imatrix(tensor.name, tensor.type, outtype):
            raise _lacking(tensor, imatrix)
    if imatrix and tensors:
        _report_gaps(searched, remarks)
    return attached


def imatrix_keys(imatrix: Imatrix | None, tensors: Sequence[PlannedTensor]) -> Metadata:
    """llama-quantize's record of what guided it. Folders are left out, so that no byte depends on them."""
    if not imatrix or not any(tensor.importance for tensor in tensors):
        return {}
    keys: Metadata = {
        "file": imatrix.path.name.encode(errors="replace").decode(),
        "dataset": PureWindowsPath(imatrix.dataset).name,  # which knows both kinds of slash
        "entries_count": len(imatrix.entries),
        "chunks_count": imatrix.chunk_count,
    }
    return {IMATRIX_PREFIX + key: value for key, value in keys.items() if value}


def _is_searched(tensor: PlannedTensor) -> bool:
    return not tensor.is_lossless and bits_per_weight(tensor.type) < 8


def entry_for(tensor: PlannedTensor, imatrix: Imatrix | None) -> Entry | None:
    if not imatrix or not (entry := imatrix.entries.get(tensor.name)):
        return None
    columns, matrices = tensor.shape[-1], prod(tensor.shape[:-2])
    sizes = (columns * matrices,) if "_exps." in tensor.name else (columns * matrices, columns)
    if entry.size in sizes and len(entry.counts) in (1, entry.size // columns):
        return entry
    if tensor.name.endswith("attn_output_a.weight") and entry.size % columns == 0:  # a row for each group of heads
        return replace(entry, is_pooled=True)
    if tensor.name in EMBEDDINGS:  # some tools record it by token
        return None
    raise InputError(
        f"--imatrix {imatrix.path} has {entry.size:,} values and {len(entry.counts)} counts for {tensor.name}, "
        f"which has {matrices} x {columns:,} columns. Use one made from this model."
    )


def _lacking(tensor: PlannedTensor, imatrix: Imatrix | None) -> Exception:
    problem = f"{tensor.name} would be {tensor.type.name}, which is too coarse without an importance matrix"
    if not imatrix:
        return UsageError(f"{problem}. Give --imatrix FILE, made by `calibrate`, or choose a larger type.")
    return InputError(
        f"{problem}, and {imatrix.path} has no entry for it. "
        f"Give it a larger type, as with --tensor-type {tensor.name.removesuffix('.weight')}=q4_k."
    )


def _report_gaps(searched: Sequence[PlannedTensor], remarks: Remarks) -> None:
    if not searched:
        remarks.note("--imatrix has no effect: no tensor is encoded in fewer than 8 bits")
    # llama-imatrix never records the embedding, nor by default the head.
    expected = [tensor for tensor in searched if tensor.name not in (*EMBEDDINGS, "output.weight")]
    if missing := [tensor.name for tensor in expected if not tensor.importance]:
        remarks.note(f"the imatrix has no entry for {len(missing)} tensors, so they go without: {_some(missing)}")
    if unreached := [f"{tensor.name}[{matrix}]" for tensor in searched for matrix in _unreached(tensor)]:
        leans = any(tensor.importance.leans_on_layer for tensor in searched if tensor.importance)
        remarks.note(
            f"the imatrix's text never reached {len(unreached)} matrices of experts, so they "
            f"{'take the average of their layer' if leans else 'go without'}: {_some(unreached)}"
        )


def _unreached(tensor: PlannedTensor) -> list[int]:
    return tensor.importance.unreached(tensor.shape[-1]) if tensor.importance else []


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(names[:5])
    return f"{shown}, ..." if len(names) > 5 else shown
