"""Which type each tensor gets, in a model whose tensors have types already: one from a GGUF file."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType

from convert.containers.gguf_decoding import INTEGERS
from convert.containers.imatrix import Imatrix
from convert.errors import UsageError
from convert.model.gguf import GgufWeight
from convert.model.model import Model
from convert.plan.imatrix import attach_importance
from convert.plan.plan import PlannedTensor
from convert.plan.types import KEPT_BY, named_types, report_fallbacks, wanted_types
from convert.remarks import Remarks
from convert.specs import OutputSpec
from convert.tensor_types import FLOAT_TYPES, fitted

_FLOAT_OUTTYPES = ("f32", "f16", "bf16")
_OUTTYPES_BY_NUMBER = {
    int(each): each.name.removeprefix("MOSTLY_").removeprefix("ALL_").lower()
    for each in LlamaFileType
    if each is not LlamaFileType.GUESSED
}


def reassign_types(
    model: Model, spec: OutputSpec, imatrix: Imatrix | None, remarks: Remarks
) -> tuple[list[PlannedTensor], str]:
    """The tensors, and a name for their types. A tensor that has its type already keeps its bytes."""
    weights = {name: weight for name, weight in model.weights.items() if isinstance(weight, GgufWeight)}
    wanted = _wanted(model, weights, spec, remarks, has_imatrix=imatrix is not None)
    tensors = [_planned(weight, wanted.get(name), spec.outtype) for name, weight in weights.items()]
    changed = {each.name: each for each in tensors if not each.is_lossless}
    _report_lost_precision(list(changed.values()), weights, spec, remarks)
    report_fallbacks((each for each in changed.values() if each.name in wanted), wanted, remarks)
    folded = _folded_scales([weights[name] for name in changed])
    tensors = attach_importance([each for each in tensors if each.name not in folded], imatrix, spec.outtype, remarks)
    if folded & weights.keys():
        remarks.note(f"{len(folded & weights.keys())} tensors of scales are left out: the new weights include them")
    if spec.outtype != "auto" and not wanted and not changed:
        remarks.note(f"--outtype {spec.outtype} has no effect: the file has no matrix whose type can be chosen")
    if spec.outtype != "auto" and (wanted or changed):
        return tensors, spec.outtype
    return tensors, _present_outtype(model, tensors)


def copied(weight: GgufWeight) -> PlannedTensor:
    name, shape = weight.stored.name, weight.listed_shape
    worked_as = None if weight.shape == shape else weight.source
    return PlannedTensor(name, weight.type, weight.source.reshape(*shape), is_lossless=True, worked_as=worked_as)


def _wanted(
    model: Model, weights: Mapping[str, GgufWeight], spec: OutputSpec, remarks: Remarks, *, has_imatrix: bool
) -> dict[str, Type]:
    named = {**spec.chosen_types, **named_types(model, spec.types, remarks)}
    wanted = {} if spec.outtype == "auto" else wanted_types(model, named, spec, has_imatrix=has_imatrix)
    # As from a checkpoint, codes in the outtype's own type beat whatever else its preset would give them.
    wanted |= {name: weights[name].type for name in wanted if weights[name].type == KEPT_BY.get(spec.outtype)}
    return {name: type_ for name, type_ in (wanted | named).items() if name in weights and _holds_values(weights[name])}


def _holds_values(weight: GgufWeight) -> bool:
    return weight.type not in INTEGERS and weight.stored.size > 0


def _planned(weight: GgufWeight, wanted: Type | None, outtype: str) -> PlannedTensor:
    type_ = weight.type
    if wanted is not None:
        type_ = fitted(wanted, weight.listed_shape[-1])
    elif outtype in _FLOAT_OUTTYPES and _holds_values(weight) and type_ not in FLOAT_TYPES:
        type_ = Type.F32  # a router, say, that another tool has quantised
    return replace(copied(weight), type=type_, is_lossless=type_ == weight.type)


def _report_lost_precision(
    changed: Sequence[PlannedTensor], weights: Mapping[str, GgufWeight], spec: OutputSpec, remarks: Remarks
) -> None:
    decoded = {each.name: old for each in changed if (old := weights[each.name].quantised_type) is not None}
    again = [each for each in changed if each.name in decoded and each.type not in FLOAT_TYPES]
    if again:
        first = f"{again[0].name} from {decoded[again[0].name].name} to {again[0].type.name}"
        if not spec.allow_requantize:
            raise UsageError(
                f"{len(again)} tensors are quantised already and would be again, such as {first}. That loses more "
                "than quantising once. Start from a file in 16 bits, or add --allow-requantize."
            )
        remarks.note(f"{len(again)} tensors are quantised again, such as {first}, so their errors add up")
    if count := len(decoded) - len(again):
        remarks.note(f"{count} tensors are dequantised, which does not bring back the precision that they have lost")


def _folded_scales(changed: Sequence[GgufWeight]) -> set[str]:
    """The scales that decoding applies, and those for the inputs of the same matrices."""
    scales = [weight.scale.name for weight in changed if weight.scale]
    return {*scales, *(f"{name.removesuffix('.scale')}.input_scale" for name in scales)}


def _present_outtype(model: Model, tensors: Sequence[PlannedTensor]) -> str:
    stated = model.keys.get("general.file_type")
    if isinstance(stated, int) and stated in _OUTTYPES_BY_NUMBER:
        return _OUTTYPES_BY_NUMBER[stated]
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.type.name.lower()] += tensor.size
    return max(sizes, key=sizes.__getitem__, default="auto")
