"""An importance matrix matched to a model: which entry serves which tensor, and what is missing or does not fit."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type

from arch.base.output import Metadata, Output, Role
from arch.repack import Shape, Source
from convert.arrays import Scratch, as_f32
from convert.containers.imatrix import FEW_TOKENS, SAMPLE_SIZE, Entry, Imatrix, stacked_experts
from convert.errors import InputError, UnwritableValueError, UsageError
from convert.model.model import Model
from convert.plan.plan import PlannedTensor
from convert.plan.presets import EMBEDDINGS, layer_of, needs_imatrix
from convert.remarks import Remarks, first_few
from convert.sources.weights import FLOAT_DTYPES, read_rows
from convert.tensor_types import bits_per_weight, fitted

IMATRIX_PREFIX = "quantize.imatrix."

# The matrices of a layer that have the same input. Forks and fused files record it under only one of the names.
_SAME_INPUT = (
    ("ffn_gate", "ffn_up", "ffn_gate_up"),
    ("ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps"),
    ("ffn_gate_shexp", "ffn_up_shexp", "ffn_gate_up_shexp"),
    ("attn_q", "attn_k", "attn_v", "attn_qk", "attn_qkv"),
    ("attn_q_a", "attn_kv_a_mqa"),
)
# These may be one matrix in the file, and have a row for each head or group of heads in an imatrix.
_BY_HEAD = ("attn_k_b", "attn_v_b", "attn_output_a")
_IN_A_LAYER = re.compile(r"(blk\.\d+)\.(.+)\.weight")
_MTP_ENDS = re.compile(r"\.nextn\.(?!eh_proj\.)")  # the module's own embedding and head, which go as the model's do
_NOT_MULTIPLIED = (Role.NORM, Role.BIAS, Role.CONSTANT, Role.INDEX, Role.TOKEN_IDS)
_UNCOVERED_TYPE = Type.Q4_K
_MOST_UNCOVERED = 0.05  # of the weights. With more at that type, the file would not be the one that was asked for


def has_inputs(output: Output) -> bool:
    """Whether calibrating gives a tensor an entry. A matrix that only pads the model has no source, and gets none."""
    is_matrix = len(output.repacker.shape) > 1 and output.role not in _NOT_MULTIPLIED
    is_in_layer = output.name.startswith("blk.") and not _MTP_ENDS.search(output.name)
    return is_matrix and is_in_layer and bool(output.repacker.sources())


def blank_entries(model: Model) -> dict[str, Entry]:
    """The entries that calibrating would give, without their values."""
    shapes = {output.name: output.repacker.shape for output in model.outputs if has_inputs(output)}
    counts = (FEW_TOKENS,)  # with a count of 1, their sums of 1 would mark experts that no token reached
    return {name: Entry(None, 0, prod(shape[:-2]) * shape[-1], counts) for name, shape in shapes.items()}


def attach_importance(
    tensors: Sequence[PlannedTensor], imatrix: Imatrix | None, remarks: Remarks
) -> list[PlannedTensor]:
    attached = [
        replace(each, importance=entry_for(each.name, each.shape, imatrix)) if is_searched(each) else each
        for each in tensors
    ]
    if imatrix and tensors:
        _report_gaps(list(filter(is_searched, attached)), remarks)
    return attached


def with_uncovered_raised(
    tensors: list[PlannedTensor],
    model: Model,
    outtype: str,
    named: Collection[str],
    imatrix: Imatrix | None,
    remarks: Remarks,
) -> list[PlannedTensor]:
    """Give a larger type to the few tensors that need an entry and have none, unless the user has `named` theirs."""
    has_layers = any(layer_of(each.name) >= 0 and not is_mtp(each.name, model.own_keys) for each in tensors)
    if imatrix and has_layers and not any(_find(each.name, each.shape, imatrix) for each in tensors):
        raise InputError(f"--imatrix {imatrix.path} names no tensor of this model. Use one made from this model.")
    searched = filter(is_searched, tensors)
    uncovered = [each for each in searched if not each.importance and needs_imatrix(each.name, each.type, outtype)]
    if not uncovered:
        return tensors
    _require_few(uncovered, tensors, model, imatrix, named)
    remarks.note(
        f"{len(uncovered)} tensors are {_UNCOVERED_TYPE.name}, since no importance matrix covers them and "
        f"{uncovered[0].type.name} is too coarse without one: {first_few(each.name for each in uncovered)}"
    )
    raised = {each.name: replace(each, type=fitted(_UNCOVERED_TYPE, each.shape[-1])) for each in uncovered}
    return [raised.get(each.name, each) for each in tensors]


def is_mtp(name: str, own_keys: Mapping[str, Any]) -> bool:
    """Whether a tensor is in a multi-token-prediction layer, which many matrices do not cover."""
    layers, drafting = own_keys.get("block_count"), own_keys.get("nextn_predict_layers")
    return isinstance(layers, int) and isinstance(drafting, int) and layer_of(name) >= layers - drafting


def imatrix_keys(imatrix: Imatrix | None, tensors: Sequence[PlannedTensor]) -> Metadata:
    """llama-quantize's record of its importance matrix. Folders are left out, so that no byte depends on them."""
    if not imatrix or not any(tensor.importance for tensor in tensors):
        return {}
    keys: Metadata = {
        "file": imatrix.name,
        "dataset": next(iter(imatrix.texts), ""),
        "entries_count": len(imatrix.entries),
        "chunks_count": imatrix.chunk_count,
    }
    return {IMATRIX_PREFIX + key: value for key, value in keys.items() if value}


def entry_for(name: str, shape: Shape, imatrix: Imatrix | None) -> Entry | None:
    if not imatrix or not (entry := _find(name, shape, imatrix)):
        return None
    columns, matrices = shape[-1], prod(shape[:-2])
    if entry.size in (columns * matrices, columns) and len(entry.counts) in (1, entry.size // columns):
        return entry
    if name.split(".")[-2] in _BY_HEAD and matrices == 1 and entry.size % columns == 0:
        return replace(entry, is_pooled=True)
    if name in EMBEDDINGS:  # some tools record it by token
        return None
    raise InputError(
        f"--imatrix {imatrix.path} has {entry.size:,} values and {len(entry.counts)} counts for {name}, "
        f"which has {matrices} x {columns:,} columns. Use one made from this model."
    )


def _find(name: str, shape: Shape, imatrix: Imatrix) -> Entry | None:
    """The tensor's own entry, or else that of a matrix with the same input."""
    if name in imatrix.entries or not (match := _IN_A_LAYER.fullmatch(name)):
        return imatrix.entries.get(name)
    layer, module = match.groups()
    siblings = next((group for group in _SAME_INPUT if module in group), ())
    for other in (f"{layer}.{each}.weight" for each in (module, *siblings)):
        if other in imatrix.entries:
            return imatrix.entries[other]
        if module.endswith("_exps") and (stacked := stacked_experts(imatrix, other, shape[0])):
            return stacked
    return None


def is_searched(tensor: PlannedTensor) -> bool:
    """Whether its encoder searches for scales, and so can use an imatrix: it is quantised to under 8 bits."""
    return not tensor.is_lossless and bits_per_weight(tensor.type) < 8


def _require_few(
    uncovered: Sequence[PlannedTensor],
    tensors: Sequence[PlannedTensor],
    model: Model,
    imatrix: Imatrix | None,
    named: Collection[str],
) -> None:
    """Refuse, unless these tensors may take a larger type without being asked."""
    in_the_way = [each for each in uncovered if each.name in named or not is_mtp(each.name, model.own_keys)]
    is_few = _weight_count(in_the_way) <= _MOST_UNCOVERED * _weight_count(tensors)
    if not in_the_way or (imatrix and is_few and not any(each.name in named for each in in_the_way)):
        return
    names = [each.name for each in in_the_way]
    problem = f"{names[0]} would be {in_the_way[0].type.name}, which is too coarse without an importance matrix"
    if len(names) > 1:
        problem += f", as would be the types of {len(names) - 1} more tensors"
    if not imatrix:
        raise UsageError(f"{problem}. Give --imatrix FILE, made by `calibrate`, or choose a larger type.")
    raise InputError(
        f"{problem}. {imatrix.path} lacks their entries. Make a matrix with `calibrate`, or put "
        f"--tensor-type '{_pattern_for(names)}={_UNCOVERED_TYPE.name.lower()}' before any other --tensor-type."
    )


def _weight_count(tensors: Iterable[PlannedTensor]) -> int:
    return sum(prod(tensor.shape) for tensor in tensors)


def _pattern_for(names: Iterable[str]) -> str:
    """A regular expression that finds exactly these tensors."""
    layers: dict[str, list[str]] = {}
    others = []
    for name in names:
        if match := _IN_A_LAYER.fullmatch(name):
            layers.setdefault(match[2], []).append(str(layer_of(name)))
        else:
            others.append(name)
    patterns = [rf"blk\.({'|'.join(numbers)})\.{re.escape(module)}\.weight" for module, numbers in layers.items()]
    return f"^({'|'.join([*patterns, *map(re.escape, others)])})$"


def _report_gaps(searched: Sequence[PlannedTensor], remarks: Remarks) -> None:
    if not searched:
        remarks.note("--imatrix has no effect: no tensor is encoded in fewer than 8 bits")
    # llama-imatrix never records the embedding, nor by default the head.
    expected = [tensor for tensor in searched if tensor.name not in (*EMBEDDINGS, "output.weight")]
    expected = [tensor for tensor in expected if not _MTP_ENDS.search(tensor.name)]
    if missing := [tensor.name for tensor in expected if not tensor.importance]:
        remarks.note(f"the imatrix has no entry for {len(missing)} tensors, so they go without: {first_few(missing)}")
    if unreached := [f"{tensor.name}[{matrix}]" for tensor in searched for matrix in _unreached(tensor)]:
        leans = any(tensor.importance.leans_on_layer for tensor in searched if tensor.importance)
        remarks.note(
            f"the imatrix's text never reached {len(unreached)} matrices of experts, so they "
            f"{'take the average of their layer' if leans else 'go without'}: {first_few(unreached)}"
        )


def _unreached(tensor: PlannedTensor) -> list[int]:
    return tensor.importance.unreached(tensor.shape[-1]) if tensor.importance else []


def weight_sample(model: Model) -> dict[str, list[float]]:
    """A few weights of each matrix. By them a matrix knows its model again, without torch and without reading it."""
    matrices = (output for output in model.outputs if has_inputs(output) or output.role is Role.EMBEDDING)
    return {output.name: _sample_of(output, model) for output in matrices}


def tensors_with_other_weights(imatrix: Imatrix, model: Model) -> list[str]:
    """Those whose sample differs from the one that the matrix has, by more than a 16-bit file would round it."""
    differing = []
    for output in model.outputs:
        recorded = imatrix.weight_sample.get(output.name)
        is_rounded = model.has_types and any(_is_quantised(source, model) for source in output.repacker.sources())
        if recorded and not is_rounded and not np.allclose(_sample_of(output, model), recorded, 2**-8, 1e-7):
            differing.append(output.name)
    return differing


def _is_quantised(source: Source, model: Model) -> bool:
    return model.weights[source.name].format not in FLOAT_DTYPES


def _sample_of(output: Output, model: Model) -> list[float]:
    """Weights that are spread over the first row and the last."""
    *leading, columns = output.repacker.shape
    scratch = Scratch()
    places = np.linspace(0, columns - 1, SAMPLE_SIZE // 2).astype(int)
    try:
        rows = [read_rows(output.repacker, model.weights, row, row + 1, scratch) for row in (0, prod(leading) - 1)]
    except UnwritableValueError:  # whoever reads all of the tensor names it
        return [0.0] * SAMPLE_SIZE
    return [float(value) for row in rows for value in as_f32(row[0, places])]
