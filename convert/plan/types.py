"""Which ggml type each tensor gets."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from math import prod

from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType

from arch.output import Output, Role
from convert.errors import UsageError
from convert.plan.choice import TypeChoice
from convert.plan.exact_notes import report_kept, report_needless_loss
from convert.plan.importance import attach_importance
from convert.plan.lossless import repack_losslessly
from convert.plan.model import PlannedTensor
from convert.plan.presets import (
    EMBEDDINGS,
    PRESETS,
    Mix,
    Traits,
    bits_per_weight,
    fitted,
    is_left_unquantised,
    layer_of,
)
from convert.remarks import Remarks
from convert.sources.imatrix import Imatrix
from convert.sources.weights import Weight

FILE_TYPES = {
    "f32": LlamaFileType.ALL_F32,
    "mxfp4": LlamaFileType.MOSTLY_MXFP4_MOE,
    **{name: LlamaFileType[f"MOSTLY_{name.upper()}"] for name in ("f16", "bf16", "q8_0", "nvfp4", *PRESETS)},
}

_FIXED_TYPES = {**dict.fromkeys((Role.NORM, Role.ROUTER, Role.BIAS, Role.CONSTANT), Type.F32), Role.INDEX: Type.I32}
# The outtypes and tensors' types, other than `auto`, under which codes that fit a type exactly are kept.
_KEPT_BY = {"q4_0": Type.Q4_0, "mxfp4": Type.MXFP4, "mxfp4_moe": Type.MXFP4}


def assign_types(
    outputs: Sequence[Output],
    weights: dict[str, Weight],
    traits: Traits,
    choice: TypeChoice,
    imatrix: Imatrix | None,
    remarks: Remarks,
) -> tuple[list[PlannedTensor], str]:
    """The tensors, and the key of FILE_TYPES that describes them."""
    tensors = attach_importance(
        _typed(outputs, weights, traits, choice, imatrix, remarks), imatrix, choice.outtype, remarks
    )
    _check_encoders(tensors)
    commonest = report_kept(tensors, remarks)

    def tensors_as(outtype: str) -> list[PlannedTensor]:
        other = TypeChoice(outtype, keeps_nvfp4=choice.keeps_nvfp4)
        return _typed(outputs, dict(weights), traits, other, None, Remarks(quiet=True))

    if not remarks.quiet and any(weight.exact_type for weight in weights.values()):  # it plans again, which takes time
        report_needless_loss(choice.outtype, tensors, tensors_as, remarks)
    if choice.outtype != "auto":
        return tensors, choice.outtype
    return tensors, (commonest or _sixteen_bit_type(weights.values())).name.lower()


def _typed(
    outputs: Sequence[Output],
    weights: dict[str, Weight],
    traits: Traits,
    choice: TypeChoice,
    imatrix: Imatrix | None,
    remarks: Remarks,
) -> list[PlannedTensor]:
    matrices = [output for output in outputs if output.role not in _FIXED_TYPES]
    unquantised = _sixteen_bit_type(weights.values())
    named = _named_types(matrices, choice, remarks)
    unnamed = [output for output in matrices if output.name not in named]
    if choice.outtype in PRESETS:
        kept = {output.name: unquantised for output in unnamed if is_left_unquantised(output.name, traits)}
        mix = Mix(choice.outtype, traits, {output.name for output in matrices}, has_imatrix=imatrix is not None)
        wanted = _preset_types([output for output in unnamed if output.name not in kept], mix, choice) | kept
        if choice.recipe and outputs and not any(output.role is Role.EXPERT for output in outputs):
            raise UsageError("--recipe moe is for models with routed experts, and this has none. Leave it out.")
    else:
        usual = unquantised if choice.outtype == "auto" else Type[choice.outtype.upper()]
        wanted = {output.name: usual for output in unnamed}
    if choice.fp8_as_q8:
        wanted |= {output.name: Type.Q8_0 for output in unnamed if _has_fp8(output, weights)}
    wanted |= named

    names = {output.name for output in outputs}
    tensors: list[PlannedTensor] = []
    for output in outputs:
        if _may_keep_codes(output, weights, choice, named) and (exact := repack_losslessly(output, weights, names)):
            tensors += exact
        else:
            type_ = fitted(
                wanted[output.name] if output.name in wanted else _FIXED_TYPES[output.role], output.repacker.shape[-1]
            )
            tensors.append(PlannedTensor(output.name, type_, output.repacker))
    _report_fallbacks(tensors, wanted, remarks)
    return tensors


def _named_types(matrices: Sequence[Output], choice: TypeChoice, remarks: Remarks) -> dict[str, Type]:
    """The types that the user gives to single tensors."""
    names = [output.name for output in matrices]
    named: dict[str, Type] = {}
    for pattern, type_ in choice.patterns:
        found = list(filter(pattern.search, names))
        named = dict.fromkeys(found, type_) | named
        if names and not found:
            remarks.note(f"--tensor-type {pattern.pattern} matches no tensor whose type can be chosen")
    if choice.output_type is not None:
        if "output.weight" in names:
            named["output.weight"] = choice.output_type
        else:  # the embedding is the head too, but what names it outright comes first
            named.setdefault("token_embd.weight", choice.output_type)
    if choice.embedding_type is not None:
        named = dict.fromkeys(EMBEDDINGS, choice.embedding_type) | named | {EMBEDDINGS[0]: choice.embedding_type}
    return named


def _preset_types(outputs: Sequence[Output], mix: Mix, choice: TypeChoice) -> dict[str, Type]:
    usual = PRESETS[choice.outtype]
    types = {
        output.name: usual if choice.pure else mix.next_type(output.name, output.repacker.shape[-1])
        for output in sorted(outputs, key=lambda output: (layer_of(output.name), output.name))
    }
    if not choice.recipe:
        return types
    recipe = {output.name: usual if output.role is Role.EXPERT else Type.Q8_0 for output in outputs}
    for down in (output for output in outputs if output.role is Role.EXPERT_DOWN):
        hidden, width = down.repacker.shape[-2:]
        # A fallback can lift gate and up above what the preset gives to down.
        own, inward = types[down.name], fitted(usual, hidden)
        recipe[down.name] = inward if bits_per_weight(inward) > bits_per_weight(fitted(own, width)) else own
    return recipe


def _may_keep_codes(
    output: Output, weights: Mapping[str, Weight], choice: TypeChoice, named: Mapping[str, Type]
) -> bool:
    """Exact codes in Q4_0 or MXFP4 beat whatever else that type's preset would give them."""
    if output.role in _FIXED_TYPES:
        return False
    asked = named[output.name].name.lower() if output.name in named else choice.outtype
    if asked in _KEPT_BY:
        return all(weights[source.name].exact_type == _KEPT_BY[asked] for source in output.repacker.sources())
    is_nvfp4 = any(weights[source.name].exact_type == Type.NVFP4 for source in output.repacker.sources())
    return asked == "auto" and (choice.keeps_nvfp4 or not is_nvfp4)


def _has_fp8(output: Output, weights: Mapping[str, Weight]) -> bool:
    return any(weights[source.name].format == "FP8" for source in output.repacker.sources())


def _sixteen_bit_type(weights: Iterable[Weight]) -> Type:
    sizes: Counter[bool] = Counter()
    for weight in weights:
        sizes[weight.prefers_f16] += prod(weight.shape)
    return Type.F16 if sizes[True] > sizes[False] else Type.BF16


def _check_encoders(tensors: Iterable[PlannedTensor]) -> None:
    borrowed = next((tensor for tensor in tensors if tensor.uses_ggml), None)
    if borrowed and not find_spec("llama_cpp"):
        raise UsageError(
            f"{borrowed.name} would be {borrowed.type.name}, which needs ggml's encoder. "
            "In moe2gguf's folder run `pip install '.[llama]'`, or choose a K type such as q4_k_m."
        )


def _report_fallbacks(tensors: Iterable[PlannedTensor], wanted: Mapping[str, Type], remarks: Remarks) -> None:
    changed = [each for each in tensors if not each.is_lossless and wanted.get(each.name, each.type) != each.type]
    for type_, count in Counter(tensor.type for tensor in changed).items():
        example = next(tensor.name for tensor in changed if tensor.type == type_)
        block = 32 if type_ == Type.F16 else 256
        remarks.note(f"{count} tensors, such as {example}, are {type_.name}: their rows are no multiple of {block}")
