"""Which ggml type each tensor gets."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import prod

from gguf import GGMLQuantizationType as Type

from arch.base.output import Output, Role
from convert.containers.imatrix import Imatrix
from convert.errors import UsageError
from convert.model.model import Model
from convert.plan.imatrix import attach_importance
from convert.plan.lossless import repack_losslessly, report_kept, report_needless_loss
from convert.plan.plan import PlannedTensor
from convert.plan.presets import PresetRules, Proportions, is_left_unquantised, layer_of
from convert.remarks import Remarks
from convert.sources.weights import Weight
from convert.specs import OutputSpec, TypeSpec
from convert.specs.values import TypeFile
from convert.tensor_types import PRESETS, bits_per_weight, fitted

_FIXED_TYPES = {**dict.fromkeys((Role.NORM, Role.ROUTER, Role.BIAS, Role.CONSTANT), Type.F32), Role.INDEX: Type.I32}
# The outtypes and tensors' types, other than `auto`, under which codes that fit a type exactly are kept.
KEPT_BY = {"q4_0": Type.Q4_0, "mxfp4": Type.MXFP4, "mxfp4_moe": Type.MXFP4}


def assign_types(
    model: Model, spec: OutputSpec, imatrix: Imatrix | None, remarks: Remarks
) -> tuple[list[PlannedTensor], str]:
    """The tensors, and the key of FILE_TYPES that describes them."""
    tensors = _typed(model, spec, remarks, has_imatrix=imatrix is not None)
    tensors = attach_importance(tensors, imatrix, spec.outtype, remarks)
    commonest = report_kept(tensors, remarks)

    def tensors_as(outtype: str) -> list[PlannedTensor]:
        return _typed(model, OutputSpec(outtype), Remarks(quiet=True), has_imatrix=False)

    has_exact_codes = any(weight.exact_type for weight in model.weights.values())
    if has_exact_codes and not remarks.quiet:  # it plans again, which takes time
        report_needless_loss(spec.outtype, tensors, tensors_as, remarks)
    if spec.outtype != "auto":
        return tensors, spec.outtype
    return tensors, (commonest or _sixteen_bit_type(model.weights.values())).name.lower()


def _typed(model: Model, spec: OutputSpec, remarks: Remarks, *, has_imatrix: bool) -> list[PlannedTensor]:
    named = {**spec.chosen_types, **named_types(model, spec.types, remarks)}
    wanted = wanted_types(model, named, spec, has_imatrix=has_imatrix) | named

    tensors: list[PlannedTensor] = []
    for output in model.outputs:
        asked = named[output.name].name.lower() if output.name in named else spec.outtype
        if _may_keep_codes(output, model.weights, asked) and (exact := repack_losslessly(output, model.weights)):
            tensors += exact
        else:
            type_ = wanted[output.name] if output.name in wanted else _FIXED_TYPES[output.role]
            tensors.append(PlannedTensor(output.name, fitted(type_, output.repacker.shape[-1]), output.repacker))
    report_fallbacks(tensors, wanted, remarks)
    return tensors


def wanted_types(model: Model, named: Collection[str], spec: OutputSpec, *, has_imatrix: bool) -> dict[str, Type]:
    """The types that the outtype gives to the matrices that are not `named`, whether or not their rows fit."""
    matrices = [output for output in _matrices(model) if output.name not in named]
    unquantised = _sixteen_bit_type(model.weights.values())
    if spec.outtype in PRESETS:
        if spec.types.recipe and model.outputs and not any(output.role is Role.EXPERT for output in model.outputs):
            raise UsageError("--recipe moe is for models with routed experts, and this has none. Leave it out.")
        proportions = Proportions.of(model.architecture, model.keys)
        names = {output.name for output in _matrices(model)}
        rules = PresetRules(spec.outtype, proportions, names, has_imatrix=has_imatrix)
        kept = {output.name: unquantised for output in matrices if is_left_unquantised(output.name, proportions)}
        types = _preset_types([output for output in matrices if output.name not in kept], rules, spec) | kept
    else:
        usual = unquantised if spec.outtype == "auto" else Type[spec.outtype.upper()]
        types = {output.name: usual for output in matrices}
    if spec.types.fp8_as_q8:
        types |= {output.name: Type.Q8_0 for output in matrices if _has_fp8(output, model.weights)}
    return types


def _matrices(model: Model) -> list[Output]:
    return [output for output in model.outputs if output.role not in _FIXED_TYPES]


def free_matrices(model: Model, spec: TypeSpec | None = None) -> list[Output]:
    """The tensors whose type can be chosen, less those for which `spec` has done so."""
    named = named_types(model, spec, Remarks(quiet=True)) if spec else {}
    free = [output for output in _matrices(model) if output.name not in named]
    return [output for output in free if not (spec and spec.fp8_as_q8 and _has_fp8(output, model.weights))]


def named_types(model: Model, spec: TypeSpec, remarks: Remarks) -> dict[str, Type]:
    """The types that the user gives to single tensors."""
    names = [output.name for output in _matrices(model)]
    named: dict[str, Type] = {}
    for pattern, type_ in spec.tensor_type:
        found = list(filter(pattern.search, names))
        named = dict.fromkeys(found, type_) | named
        if names and not found:
            remarks.note(f"--tensor-type {pattern.pattern} matches no tensor whose type can be chosen")
    for file in spec.tensor_type_file if names else ():
        named = _from_file(file, names, remarks) | named
    if spec.output_tensor_type is not None:
        if "output.weight" in names:
            named["output.weight"] = spec.output_tensor_type
        else:  # the embedding is the head too, but what names it outright comes first
            named.setdefault("token_embd.weight", spec.output_tensor_type)
    if spec.token_embedding_type is not None:
        named["token_embd.weight"] = spec.token_embedding_type
        named.setdefault("per_layer_token_embd.weight", spec.token_embedding_type)
    return {name: named[name] for name in names if name in named}


def _from_file(file: TypeFile, names: Sequence[str], remarks: Remarks) -> dict[str, Type]:
    named: dict[str, Type] = {}
    idle = []
    for pattern, type_ in file.patterns:
        found = list(filter(pattern.search, names))
        named |= {name: type_ for name in found if name not in named}
        idle += [] if found else [pattern.pattern]
    if not named:
        raise UsageError(f"--tensor-type-file {file.path} names no matrix of this model. Use one made for this model.")
    if idle:
        remarks.note(
            f"{len(idle)} entries of {file.path.name} match no tensor whose type can be chosen, such as {idle[0]}"
        )
    return named


def _preset_types(outputs: Sequence[Output], rules: PresetRules, spec: OutputSpec) -> dict[str, Type]:
    usual = PRESETS[spec.outtype]
    types = {
        output.name: usual if spec.types.pure else rules.next_type(output.name, output.repacker.shape[-1])
        for output in sorted(outputs, key=lambda output: (layer_of(output.name), output.name))
    }
    if not spec.types.recipe:
        return types
    recipe = {output.name: usual if output.role is Role.EXPERT else Type.Q8_0 for output in outputs}
    down_projections = (output for output in outputs if output.role is Role.EXPERT_DOWN)
    for down in down_projections:
        hidden, width = down.repacker.shape[-2:]
        # A fallback can lift gate and up above what the preset gives to down.
        own, inward = types[down.name], fitted(usual, hidden)
        recipe[down.name] = inward if bits_per_weight(inward) > bits_per_weight(fitted(own, width)) else own
    return recipe


def _may_keep_codes(output: Output, weights: Mapping[str, Weight], asked: str) -> bool:
    """Exact codes in Q4_0 or MXFP4 beat whatever else that type's preset would give them."""
    if output.role in _FIXED_TYPES:
        return False
    if asked in KEPT_BY:
        return all(weights[source.name].exact_type == KEPT_BY[asked] for source in output.repacker.sources())
    return asked == "auto"


def _has_fp8(output: Output, weights: Mapping[str, Weight]) -> bool:
    return any(weights[source.name].format == "FP8" for source in output.repacker.sources())


def _sixteen_bit_type(weights: Iterable[Weight]) -> Type:
    sizes: Counter[bool] = Counter()
    for weight in weights:
        sizes[weight.prefers_f16] += prod(weight.shape)
    return Type.F16 if sizes[True] > sizes[False] else Type.BF16


def report_fallbacks(tensors: Iterable[PlannedTensor], wanted: Mapping[str, Type], remarks: Remarks) -> None:
    changed = [each for each in tensors if not each.is_lossless and wanted.get(each.name, each.type) != each.type]
    for type_, count in Counter(tensor.type for tensor in changed).items():
        example = next(tensor.name for tensor in changed if tensor.type == type_)
        block = 32 if type_ == Type.F16 else 256
        remarks.note(f"{count} tensors, such as {example}, are {type_.name}: their rows are no multiple of {block}")
