"""Notes on weights that the file can hold exactly as the checkpoint stores them."""

from collections import Counter
from collections.abc import Callable, Sequence

from gguf import GGMLQuantizationType as Type

from arch.ollama import IGNORING_NVFP4_SCALES
from convert.plan.plan import PlannedTensor
from convert.remarks import Remarks
from convert.tensor_types import bits_per_weight
from convert.units import format_size

NVFP4_CAVEAT = (
    "some runtimes load NVFP4 but ignore the experts' scales, and answer wrongly without an error: llama.cpp b9222 "
    "does for many architectures, and the Ollama of August 2026 for "
    f"{', '.join(IGNORING_NVFP4_SCALES[:-1])} and {IGNORING_NVFP4_SCALES[-1]}"
)
# Beside `auto`, which leaves all other weights at 16 bits.
_KEEPING_OUTTYPES = {Type.MXFP4: "mxfp4_moe", Type.Q4_0: "q4_0"}


def report_kept(tensors: Sequence[PlannedTensor], remarks: Remarks) -> Type | None:
    """Note the tensors that are repacked, and return the commonest type among them."""
    counts = Counter(tensor.type for tensor in tensors if tensor.is_lossless)
    for type_, count in counts.items():
        remarks.note(
            f"{count} tensors are repacked to {type_.name} losslessly, without passing through floats; "
            "for a file to give to llama-quantize, use --outtype bf16"
        )
    if Type.NVFP4 in counts:
        remarks.note(f"{NVFP4_CAVEAT}. Use a current llama.cpp, or dequantise it with another --outtype, such as q8_0")
    return counts.most_common(1)[0][0] if counts else None


def report_needless_loss(
    outtype: str, tensors: Sequence[PlannedTensor], tensors_as: Callable[[str], list[PlannedTensor]], remarks: Remarks
) -> None:
    """Say where quantising again saves nothing. `tensors_as` plans the same model with another outtype."""
    encoded = {each.name: each for each in tensors if not each.is_lossless and bits_per_weight(each.type) < 16}
    if not encoded:
        return
    automatic = tensors_as("auto")
    keepable = [each for each in automatic if each.is_lossless and each.name in encoded]
    for type_ in dict.fromkeys(each.type for each in keepable):
        exact = [each for each in keepable if each.type == type_]
        if _size([encoded[each.name] for each in exact]) < _size(exact):
            continue
        ways = f"{format_size(_size(automatic))} with --outtype auto"
        if (other := _KEEPING_OUTTYPES.get(type_)) and other != outtype:
            ways += f" or {format_size(_size(tensors_as(other)))} with --outtype {other}"
        remarks.note(
            f"{len(exact)} tensors that {type_.name} holds exactly are quantised again, which loses precision and "
            f"saves no space: the weights take {format_size(_size(tensors))} as {outtype}, and with those kept {ways}"
        )


def _size(tensors: Sequence[PlannedTensor]) -> int:
    return sum(tensor.size for tensor in tensors)
