"""Which ggml type each tensor gets.

`assign_types` is for a checkpoint, whose quantised codes are kept where a type holds them exactly. `reassign_types` is
for a GGUF file, whose tensors have types already.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from math import prod

from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType

from arch.base.output import Output, Role
from arch.ollama import IGNORING_NVFP4_SCALES
from arch.repack import Concat, Source, moves_whole_rows
from convert.containers.gguf_decoding import INTEGERS
from convert.containers.imatrix import Imatrix
from convert.errors import UsageError
from convert.model.gguf import GgufWeight
from convert.model.model import Model
from convert.plan.imatrix import attach_importance
from convert.plan.plan import PlannedTensor
from convert.plan.presets import PresetRules, Proportions, is_left_unquantised, layer_of
from convert.remarks import Remarks
from convert.sources.weights import Weight
from convert.specs import OutputSpec, TypeSpec
from convert.specs.values import TypeFile
from convert.tensor_types import FLOAT_TYPES, PRESETS, bits_per_weight, fitted
from convert.units import format_size

_FIXED_TYPES = {
    **dict.fromkeys((Role.NORM, Role.ROUTER, Role.BIAS, Role.CONSTANT), Type.F32),
    Role.INDEX: Type.I32,
    Role.TOKEN_IDS: Type.I64,
}
# The outtypes and tensors' types, other than `auto`, under which codes that fit a type exactly are kept.
_KEPT_BY = {"q4_0": Type.Q4_0, "mxfp4": Type.MXFP4, "mxfp4_moe": Type.MXFP4}

_FLOAT_OUTTYPES = ("f32", "f16", "bf16")
_OUTTYPES_BY_NUMBER = {
    int(each): each.name.removeprefix("MOSTLY_").removeprefix("ALL_").lower()
    for each in LlamaFileType
    if each is not LlamaFileType.GUESSED
}

NVFP4_CAVEAT = (
    "some runtimes load NVFP4 but ignore the experts' scales, and answer wrongly without an error: llama.cpp b9222 "
    "does for many architectures, and the Ollama of August 2026 for "
    f"{', '.join(IGNORING_NVFP4_SCALES[:-1])} and {IGNORING_NVFP4_SCALES[-1]}"
)
# Beside `auto`, which leaves all other weights at 16 bits.
_KEEPING_OUTTYPES = {Type.MXFP4: "mxfp4_moe", Type.Q4_0: "q4_0"}


def assign_types(
    model: Model, spec: OutputSpec, imatrix: Imatrix | None, remarks: Remarks
) -> tuple[list[PlannedTensor], str]:
    """The tensors, and the key of FILE_TYPES that describes them."""
    tensors = _plan_tensors(model, spec, remarks, has_imatrix=imatrix is not None)
    tensors = attach_importance(tensors, imatrix, remarks)
    commonest = _report_kept(tensors, remarks)

    def tensors_as(outtype: str) -> list[PlannedTensor]:
        return _plan_tensors(model, OutputSpec(outtype), Remarks(quiet=True), has_imatrix=False)

    has_exact_codes = any(weight.exact_type for weight in model.weights.values())
    if has_exact_codes and not remarks.quiet:  # it plans again, which takes time
        _report_needless_loss(spec.outtype, tensors, tensors_as, remarks)
    if spec.outtype != "auto":
        return tensors, spec.outtype
    return tensors, (commonest or _sixteen_bit_type(model.weights.values())).name.lower()


def _plan_tensors(model: Model, spec: OutputSpec, remarks: Remarks, *, has_imatrix: bool) -> list[PlannedTensor]:
    named = {**spec.chosen_types, **named_types(model, spec.types, remarks)}
    wanted = _outtype_types(model, named, spec, has_imatrix=has_imatrix) | named

    tensors: list[PlannedTensor] = []
    for output in model.outputs:
        asked = named[output.name].name.lower() if output.name in named else spec.outtype
        if _may_keep_codes(output, model.weights, asked) and (exact := _repack_losslessly(output, model.weights)):
            tensors += exact
        else:
            type_ = wanted[output.name] if output.name in wanted else _FIXED_TYPES[output.role]
            tensors.append(PlannedTensor(output.name, fitted(type_, output.repacker.shape[-1]), output.repacker))
    _report_fallbacks(tensors, wanted, remarks)
    return tensors


def _outtype_types(model: Model, named: Collection[str], spec: OutputSpec, *, has_imatrix: bool) -> dict[str, Type]:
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
        if not found and type_ != Type.F32:  # routers and norms are F32 anyway
            idle.append(pattern.pattern)
    if not named:
        raise UsageError(f"--tensor-type-file {file.path} names no matrix of this model. Use one made for this model.")
    if file.is_whole and (missing := [name for name in names if name not in named]):
        remarks.note(
            f"{file.path.name} lacks {len(missing)} matrices, such as {missing[0]}; they stay unquantised unless "
            "--outtype or another option gives them a type"
        )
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
    if asked in _KEPT_BY:
        return all(weights[source.name].exact_type == _KEPT_BY[asked] for source in output.repacker.sources())
    return asked == "auto"


def _has_fp8(output: Output, weights: Mapping[str, Weight]) -> bool:
    return any(weights[source.name].format == "FP8" for source in output.repacker.sources())


def _sixteen_bit_type(weights: Iterable[Weight]) -> Type:
    sizes: Counter[bool] = Counter()
    for weight in weights:
        sizes[weight.prefers_f16] += prod(weight.shape)
    return Type.F16 if sizes[True] > sizes[False] else Type.BF16


def _report_fallbacks(tensors: Iterable[PlannedTensor], wanted: Mapping[str, Type], remarks: Remarks) -> None:
    changed = [each for each in tensors if not each.is_lossless and wanted.get(each.name, each.type) != each.type]
    for type_, count in Counter(tensor.type for tensor in changed).items():
        example = next(tensor.name for tensor in changed if tensor.type == type_)
        block = 32 if type_ == Type.F16 else 256
        remarks.note(f"{count} tensors, such as {example}, are {type_.name}: their rows are no multiple of {block}")


# Tensors of a GGUF file


def reassign_types(
    model: Model, spec: OutputSpec, imatrix: Imatrix | None, remarks: Remarks
) -> tuple[list[PlannedTensor], str]:
    """The tensors, and a name for their types. A tensor that has its type already keeps its bytes."""
    weights = {name: weight for name, weight in model.weights.items() if isinstance(weight, GgufWeight)}
    wanted = _new_types(model, weights, spec, remarks, has_imatrix=imatrix is not None)
    tensors = [_retype(weight, wanted.get(name), spec.outtype) for name, weight in weights.items()]
    changed = {each.name: each for each in tensors if not each.is_lossless}
    _report_lost_precision(list(changed.values()), weights, spec, remarks)
    _report_fallbacks((each for each in changed.values() if each.name in wanted), wanted, remarks)
    folded = _folded_scales([weights[name] for name in changed])
    tensors = attach_importance([each for each in tensors if each.name not in folded], imatrix, remarks)
    if folded & weights.keys():
        remarks.note(f"{len(folded & weights.keys())} tensors of scales are left out: the new weights include them")
    if spec.outtype != "auto" and not wanted and not changed:
        remarks.note(f"--outtype {spec.outtype} has no effect: the file has no matrix whose type can be chosen")
    if spec.outtype != "auto" and (wanted or changed):
        return tensors, spec.outtype
    return tensors, _present_outtype(model, tensors)


def copy_tensor(weight: GgufWeight) -> PlannedTensor:
    name, shape = weight.stored.name, weight.listed_shape
    worked_as = None if weight.shape == shape else weight.source
    return PlannedTensor(name, weight.type, weight.source.reshape(*shape), is_lossless=True, worked_as=worked_as)


def _new_types(
    model: Model, weights: Mapping[str, GgufWeight], spec: OutputSpec, remarks: Remarks, *, has_imatrix: bool
) -> dict[str, Type]:
    named = {**spec.chosen_types, **named_types(model, spec.types, remarks)}
    wanted = {} if spec.outtype == "auto" else _outtype_types(model, named, spec, has_imatrix=has_imatrix)
    # As from a checkpoint, codes in the outtype's own type beat whatever else its preset would give them.
    wanted |= {name: weights[name].type for name in wanted if weights[name].type == _KEPT_BY.get(spec.outtype)}
    return {name: type_ for name, type_ in (wanted | named).items() if name in weights and _holds_values(weights[name])}


def _holds_values(weight: GgufWeight) -> bool:
    return weight.type not in INTEGERS and weight.stored.size > 0


def _retype(weight: GgufWeight, wanted: Type | None, outtype: str) -> PlannedTensor:
    type_ = weight.type
    if wanted is not None:
        type_ = fitted(wanted, weight.listed_shape[-1])
    elif outtype in _FLOAT_OUTTYPES and _holds_values(weight) and type_ not in FLOAT_TYPES:
        type_ = Type.F32  # a router, say, that another tool has quantised
    return replace(copy_tensor(weight), type=type_, is_lossless=type_ == weight.type)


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


# A checkpoint's quantised codes, kept as they are


def _repack_losslessly(output: Output, weights: Mapping[str, Weight]) -> list[PlannedTensor]:
    """The tensor with its codes kept, and any `.scale` that it needs. The list is empty if it must be decoded."""
    sources = output.repacker.sources()
    types = {weights[source.name].exact_type for source in sources}
    type_ = types.pop() if len(types) == 1 else None
    if type_ is None or not all(map(moves_whole_rows, output.repacker.walk())):
        return []
    tensor = PlannedTensor(output.name, type_, output.repacker, is_lossless=True)
    factors = _factors({source.name: weights[source.name] for source in sources})
    if not factors:
        return [tensor]
    if not output.takes_scale or not _has_one_factor_per_matrix(tensor, factors):
        return []
    stem = output.name.removesuffix(".weight")
    scale = Concat(tuple(Source(name, factor.shape) for name, factor in factors.items()))
    return [tensor, PlannedTensor(f"{stem}.scale", Type.F32, scale)]


def with_scale_factors(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """The weights, and those that `.scale` tensors are made from."""
    return {**weights, **_factors(weights)}


def _factors(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    return {f"{name}:factor": factor for name, weight in weights.items() if (factor := weight.block_factor)}


def _has_one_factor_per_matrix(tensor: PlannedTensor, factors: Mapping[str, Weight]) -> bool:
    return sum(factor.shape[0] for factor in factors.values()) == prod(tensor.shape[:-2])


def _report_kept(tensors: Sequence[PlannedTensor], remarks: Remarks) -> Type | None:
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


def _report_needless_loss(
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
