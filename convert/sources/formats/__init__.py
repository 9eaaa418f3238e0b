"""Quantised formats. Checkpoints mix them, so each weight's is told from its dtype and its companions."""

import re
from collections.abc import Mapping

from convert.remarks import Remarks
from convert.sources.formats import fp4, fp8, gptq, int4
from convert.sources.formats.companions import Companions
from convert.sources.formats.settings import Settings
from convert.sources.stored import StoredTensor
from convert.sources.weights import FLOAT_DTYPES, PlainWeight, Weight

_RUN_TIME_SCALES = re.compile(
    r"[._]((input|output|activation|k|v|q|kv|prob)_(global_)?(scale|zero_point)|input_scale_ub|[kv]_bmm_quantizer\._amax)$"
)


def assemble(tensors: Mapping[str, StoredTensor], settings: Settings, remarks: Remarks) -> dict[str, Weight]:
    """Fold scales and other companions into the weights that they belong to."""
    companions = Companions(tensors)
    weights: dict[str, Weight] = {}
    for name, tensor in tensors.items():
        if tensor.dtype not in FLOAT_DTYPES and len(tensor.shape) >= 2:
            found = _recognise(name, tensor, companions, settings)
            if found and found[0] not in weights and (found[0] == name or found[0] not in tensors):
                weights[found[0]] = found[1]
                companions.used.add(name)
            elif found:
                raise companions.conflict(tensor, found[0])
    rest = [name for name in tensors if name not in companions.used]
    if dropped := {name for name in rest if _RUN_TIME_SCALES.search(name)}:
        remarks.note(f"left out {len(dropped):,} tensors (scales of activations and caches), such as {min(dropped)}")
    return weights | {name: PlainWeight(tensors[name]) for name in rest if name not in dropped}


def _recognise(
    name: str, tensor: StoredTensor, companions: Companions, settings: Settings
) -> tuple[str, Weight] | None:
    """The name and the weight, if this tensor holds a weight's codes."""
    if name.endswith(".qweight"):
        return name.removesuffix("qweight") + "weight", gptq.assemble(name, tensor, companions, settings)
    weight_name = name.removesuffix("_packed")
    weight: Weight | None = None
    if tensor.dtype == "I32" and name.endswith("_packed"):
        weight = int4.assemble(weight_name, tensor, companions, settings)
    elif tensor.dtype in fp8.DTYPES:
        weight = fp8.assemble(name, tensor, companions, settings)
    elif tensor.dtype in ("U8", "I8"):
        weight = fp4.assemble(weight_name, tensor, companions)
    return (weight_name, weight) if weight else None
