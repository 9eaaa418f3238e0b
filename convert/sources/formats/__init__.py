"""Quantised formats. Checkpoints mix them, so each weight's is told from its dtype and its companions."""

from collections.abc import Mapping

from convert.containers.stored import StoredTensor
from convert.errors import InputError
from convert.remarks import Remarks
from convert.sources.formats import bitsandbytes, fp4, gptq, leftovers, mlx, packed, scaled
from convert.sources.formats.companions import Companions
from convert.sources.formats.settings import Settings
from convert.sources.weights import FLOAT_DTYPES, PlainWeight, Weight

_NEVER_CODES = {*FLOAT_DTYPES, "I64", "BOOL"}


def assemble(tensors: Mapping[str, StoredTensor], settings: Settings, remarks: Remarks) -> dict[str, Weight]:
    """Fold scales and other companions into the weights that they belong to."""
    if settings.method == "bitnet":
        raise InputError(
            "config.json: the quantization_config names bitnet, which rounds weights to three values and activations "
            "to 8 bits as the model runs, so the file would be another model. Use a converter and runtime for BitNet; "
            "if the weights are meant to run as plain floats, remove quantization_config."
        )
    companions = Companions(tensors)
    weights: dict[str, Weight] = bitsandbytes.assemble_4bit(tensors, companions, settings)
    weights |= scaled.assemble_joined_heads(tensors, companions, settings, remarks)
    for name, tensor in tensors.items():
        if not may_be_codes(name, tensor) or name in companions.used:
            continue
        if found := _recognise(name, tensor, companions, settings):
            weight_name, weight = found
            is_also_stored_plain = weight_name != name and weight_name in tensors
            if weight_name in weights or is_also_stored_plain:
                raise InputError(f"{weight_name} is stored twice, once as {tensor.name}. Remove the stale one.")
            weights[weight_name] = weight
            companions.used.add(name)
    weights |= leftovers.settle(tensors, companions, settings, remarks)
    leftovers.fold_input_scales(weights, tensors, companions)
    if settings.method and not weights and not any(may_be_codes(*each) for each in tensors.items()):
        leftovers.refuse_codes_without_scales(tensors)
        remarks.note(
            f"the quantization_config ({settings.method:.100}) is ignored, since no weight is stored quantised"
        )
    return weights | {name: PlainWeight(tensor) for name, tensor in tensors.items() if name not in companions.used}


def may_be_codes(name: str, tensor: StoredTensor) -> bool:
    """Floats are not, nor are companions and tables of indices, such as one of experts by token."""
    if tensor.dtype in _NEVER_CODES or len(tensor.shape) < 2:
        return False
    return not name.endswith("tid2eid") and not leftovers.is_companion(name)


def _recognise(
    name: str, tensor: StoredTensor, companions: Companions, settings: Settings
) -> tuple[str, Weight] | None:
    """The name and the weight, if this tensor holds a weight's codes."""
    if weight := mlx.assemble(name, tensor, companions, settings):
        return name, weight
    if weight := bitsandbytes.assemble_8bit(name, tensor, companions, settings):
        return name, weight
    if settings.refusal:
        raise InputError(f"{tensor.name} is {tensor.dtype}: {settings.refusal}")
    if name.endswith(".qweight"):
        return name.removesuffix("qweight") + "weight", gptq.assemble(name, tensor, companions, settings)
    weight_name = name.removesuffix("_packed")
    if tensor.dtype == "I32" and name.endswith("_packed"):
        weight = packed.assemble(weight_name, tensor, companions, settings)
    elif tensor.dtype in scaled.FP8_DTYPES or scaled.is_int8(name, tensor, companions):
        weight = scaled.assemble(name, tensor, companions, settings)
    elif tensor.dtype in ("U8", "I8"):
        weight = fp4.assemble(weight_name, tensor, companions, settings)
    return (weight_name, weight) if weight else None
