"""Which ggml type each tensor gets."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import prod

from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as Type

from arch.output import Output, Role
from convert.plan.model import PlannedTensor
from convert.remarks import Remarks
from convert.sources.weights import Weight

FILE_TYPES = {
    "f32": LlamaFileType.ALL_F32,
    "f16": LlamaFileType.MOSTLY_F16,
    "bf16": LlamaFileType.MOSTLY_BF16,
    "q8_0": LlamaFileType.MOSTLY_Q8_0,
}
OUTTYPES = ("auto", *FILE_TYPES)

_ALWAYS_F32 = {Role.NORM, Role.ROUTER, Role.BIAS, Role.CONSTANT}


def sixteen_bit_type(weights: Iterable[Weight]) -> str:
    """What `auto` means: the type of most weights. F32 goes to F16, which keeps more of its precision."""
    sizes: Counter[str] = Counter()
    for weight in weights:
        sizes["f16" if weight.format in ("F16", "F32", "F64") else "bf16"] += prod(weight.shape)
    return "f16" if sizes["f16"] > sizes["bf16"] else "bf16"


def assign_types(
    outputs: Sequence[Output], weights: Mapping[str, Weight], outtype: str, remarks: Remarks
) -> list[PlannedTensor]:
    wanted = Type[outtype.upper()]
    block = GGML_QUANT_SIZES[wanted][0]
    tensors, awkward = [], []
    for output in outputs:
        type_ = wanted
        if output.role in _ALWAYS_F32:
            type_ = Type.F32
        elif output.repacker.shape[-1] % block:
            type_ = Type.F16
            awkward.append(output.name)
        tensors.append(PlannedTensor(output.name, type_, output.repacker))
    if awkward:
        remarks.note(f"{len(awkward)} tensors, such as {awkward[0]}, are F16: their rows are no multiple of {block}")
    return tensors
