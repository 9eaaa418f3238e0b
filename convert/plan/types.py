"""Which ggml type each tensor gets."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import prod

from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as Type

from arch.output import Output, Role
from convert.plan.lossless import repack_losslessly
from convert.plan.model import PlannedTensor
from convert.remarks import Remarks
from convert.sources.weights import Weight

FILE_TYPES = {
    "f32": LlamaFileType.ALL_F32,
    "f16": LlamaFileType.MOSTLY_F16,
    "bf16": LlamaFileType.MOSTLY_BF16,
    "q8_0": LlamaFileType.MOSTLY_Q8_0,
    "q4_0": LlamaFileType.MOSTLY_Q4_0,
    "mxfp4": LlamaFileType.MOSTLY_MXFP4_MOE,
    "nvfp4": LlamaFileType.MOSTLY_NVFP4,
}
OUTTYPES = ("auto", "f32", "f16", "bf16", "q8_0")

_ALWAYS_F32 = {Role.NORM, Role.ROUTER, Role.BIAS, Role.CONSTANT}


def assign_types(
    outputs: Sequence[Output], weights: dict[str, Weight], outtype: str, remarks: Remarks, *, fp8_as_q8: bool
) -> tuple[list[PlannedTensor], str]:
    """The tensors, and the key of FILE_TYPES that describes them."""
    usual = _sixteen_bit_type(weights.values()) if outtype == "auto" else Type[outtype.upper()]
    is_latent = any(output.name.endswith(".attn_k_b.weight") for output in outputs)
    tensors: list[PlannedTensor] = []
    awkward = []
    for output in outputs:
        type_ = usual
        if output.role in _ALWAYS_F32:
            type_ = Type.F32
        elif outtype == "auto" and (exact := repack_losslessly(output, weights, is_latent=is_latent)):
            tensors += exact
            continue
        elif fp8_as_q8 and any(weights[source.name].format == "FP8" for source in output.repacker.sources()):
            type_ = Type.Q8_0
        if output.repacker.shape[-1] % GGML_QUANT_SIZES[type_][0]:
            type_ = Type.F16
            awkward.append(output.name)
        tensors.append(PlannedTensor(output.name, type_, output.repacker))
    if awkward:
        remarks.note(f"{len(awkward)} tensors, such as {awkward[0]}, are F16: their rows are no multiple of 32")
    return tensors, (_report_lossless(tensors, remarks) or usual).name.lower()


def _sixteen_bit_type(weights: Iterable[Weight]) -> Type:
    sizes: Counter[bool] = Counter()
    for weight in weights:
        sizes[weight.prefers_f16] += prod(weight.shape)
    return Type.F16 if sizes[True] > sizes[False] else Type.BF16


def _report_lossless(tensors: Sequence[PlannedTensor], remarks: Remarks) -> Type | None:
    """Return the commonest type among the tensors that are repacked, if any are."""
    counts = Counter(tensor.type for tensor in tensors if tensor.is_lossless)
    for type_, count in counts.items():
        remarks.note(
            f"{count} tensors are repacked to {type_.name} losslessly, without passing through floats; "
            "for a file to give to llama-quantize, use --outtype bf16"
        )
    return counts.most_common(1)[0][0] if counts else None
