"""The plan of a GGUF file: of a model in the types that were asked for, or of an existing file with other keys."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from pathlib import Path

from gguf import GGML_QUANT_VERSION, GGUFValue
from gguf import GGMLQuantizationType as Type

from arch.base.output import Metadata
from convert.collector import collector_paused
from convert.containers.gguf_file import GgufFile, alignment_of
from convert.containers.gguf_packing import pack_entries, typed_keys
from convert.containers.imatrix import Imatrix
from convert.errors import InputError, UsageError
from convert.model.gguf import weights_of
from convert.model.model import LoadedModel, Model, TypedKeys
from convert.plan import destination
from convert.plan.imatrix import IMATRIX_PREFIX, imatrix_keys, with_uncovered_raised
from convert.plan.plan import Plan, PlannedTensor
from convert.plan.rounding import ROUNDING_PREFIX, feedback_digest, rounding_keys, with_feedback
from convert.plan.splits import lay_out, planned_file
from convert.plan.types import assign_types, copy_tensor, named_types, reassign_types, with_scale_factors
from convert.remarks import Remarks
from convert.specs import OutputSpec
from convert.targets.ollama.modelfile import modelfile_for
from convert.tensor_types import FILE_TYPES, Q2_0, bits_per_weight, block_size, full_outtype

_A4_NAMES, _A4_ALLOWED = "general.tensor_extra.name", "general.tensor_extra.prec_a4"

# The Hub's cache, Ollama and git-annex name a file after the hash of its contents.
_HASH_NAME = re.compile(r"(sha256[-:]|SHA256E?-s\d+--)?[0-9a-f]{40,}")


@collector_paused()
def build_plan(loaded: LoadedModel, output: OutputSpec, imatrix: Imatrix | None, remarks: Remarks) -> Plan:
    model, origin = loaded.model, loaded.origin
    assign = reassign_types if model.has_types else assign_types
    tensors, outtype = assign(model, output, imatrix, remarks)
    named = named_types(model, output.types, Remarks(quiet=True))
    tensors = with_uncovered_raised(tensors, model, output.outtype, named, imatrix, remarks)
    if not output.is_for_current_builds and any(each.type == Q2_0 and not each.is_lossless for each in tensors):
        raise UsageError("only a current llama.cpp has the type Q2_0. Name another, or leave out --target.")
    if output.has_feedback:
        tensors = with_feedback(tensors, model, imatrix, is_mix=bool(output.mix_label))
    remarks.refuse_if_strict()
    keys = _keys(model, outtype, output, tensors, imatrix, remarks)
    outtype = output.mix_label or outtype

    name = destination.default_name(origin.stem, outtype, model.kind)
    if origin.file_name and output.outtype == "auto" and not output.mix_label:
        name = origin.file_name
    path = destination.output_path(output.outfile, origin.output_folder, name, outtype, remarks)
    if loaded.modelfile_settings is not None:
        modelfile_for(path, loaded.modelfile_settings)  # for its refusals
    files = lay_out(path, pack_entries(keys), tensors, output.split, alignment_of(model.typed_keys))
    if 0 < output.split.split_max_size < len(files[0].header):
        remarks.note(f"{files[0].path.name} exceeds --split-max-size: its metadata alone does, and cannot be split")
    inputs = [*origin.inputs, *output.types.files, *([imatrix.path] if imatrix else [])]
    destination.check_replaceable([file.path for file in files], inputs)
    # A split is only named after `path`, which may well be the GGUF file that is split.
    destination.check_replaceable([path], () if model.has_types else inputs)
    return Plan(
        path=path,
        files=files,
        weights=with_scale_factors(model.weights),
        source_files=origin.files,
        stamp=f"{origin.stamp} {imatrix.digest if imatrix else None}",
        imatrix_digest=imatrix.digest if imatrix and any(tensor.importance for tensor in tensors) else "",
        architecture=model.architecture,
        outtype=outtype,
        keys=keys,
        feedback_digest=feedback_digest(imatrix, tensors),
    )


def _keys(
    model: Model,
    outtype: str,
    output: OutputSpec,
    tensors: Sequence[PlannedTensor],
    imatrix: Imatrix | None,
    remarks: Remarks,
) -> dict[str, GGUFValue]:
    """The model's keys, with those that tell how it was quantised."""
    keys = dict(model.typed_keys)
    record = imatrix_keys(imatrix, tensors) | rounding_keys(imatrix, tensors)
    is_encoded = not all(tensor.is_lossless for tensor in tensors)
    keeps_imatrix_tensors = any(tensor.is_lossless and bits_per_weight(tensor.type) < 8 for tensor in tensors)
    is_record_stale = is_encoded and not keeps_imatrix_tensors
    if record or is_record_stale:
        keys = _without_prefix(keys, IMATRIX_PREFIX, model)
        if not record and len(keys) < len(model.typed_keys):
            remarks.note(f"left out the keys {IMATRIX_PREFIX}*, since no tensor that they speak of is kept")
    if is_record_stale:
        keys = _without_prefix(keys, ROUNDING_PREFIX, model)
    if is_encoded or not model.has_types:
        keys = _with_activation_precision(keys, model, tensors)
    facts: Metadata = {}
    has_asked_type = output.outtype != "auto" and outtype == output.outtype
    if output.mix_label and (commonest := _commonest_type(tensors)) in FILE_TYPES:
        facts["general.file_type"] = int(FILE_TYPES[commonest])
    elif has_asked_type or not model.has_types:
        facts["general.file_type"] = int(FILE_TYPES[outtype])
    if is_encoded and any(block_size(tensor.type) > 1 for tensor in tensors):
        facts["general.quantization_version"] = GGML_QUANT_VERSION
    return keys | typed_keys({key: value for key, value in (facts | record).items() if key not in model.pinned_keys})


def _without_prefix(keys: TypedKeys, prefix: str, model: Model) -> dict[str, GGUFValue]:
    """Without the keys under a prefix, but for those that the user has set."""
    return {key: typed for key, typed in keys.items() if not key.startswith(prefix) or key in model.pinned_keys}


def _with_activation_precision(
    keys: dict[str, GGUFValue], model: Model, tensors: Sequence[PlannedTensor]
) -> dict[str, GGUFValue]:
    """Blackwell GPUs round the activations of MXFP4 and NVFP4 tensors to 4 bits, unless these keys forbid it."""
    if model.pinned_keys & {_A4_NAMES, _A4_ALLOWED}:
        return keys
    names, allowed = model.keys.get(_A4_NAMES), model.keys.get(_A4_ALLOWED)
    stated = dict(zip(names, allowed, strict=False)) if isinstance(names, list) and isinstance(allowed, list) else {}
    policy = {}
    for tensor in (each for each in tensors if each.type in (Type.MXFP4, Type.NVFP4)):
        weights = (model.weights[source.name] for source in tensor.repacker.sources())
        if tensor.is_lossless and tensor.name in stated:
            policy[tensor.name] = bool(stated[tensor.name])
        elif tensor.type == Type.MXFP4 or not (model.has_types or all(each.has_4_bit_inputs for each in weights)):
            policy[tensor.name] = False
    keys = {key: typed for key, typed in keys.items() if key not in (_A4_NAMES, _A4_ALLOWED)}
    return keys | typed_keys({_A4_NAMES: list(policy), _A4_ALLOWED: list(policy.values())} if policy else {})


def _commonest_type(tensors: Sequence[PlannedTensor]) -> str:
    """The type that holds the most weights, as an outtype."""
    weights: Counter[str] = Counter()
    for tensor in tensors:
        weights[full_outtype(tensor.type.name)] += prod(tensor.shape)
    return max(weights, key=weights.__getitem__, default="")


# Editing a file in place


def plan_edit(file: GgufFile, keys: TypedKeys, remarks: Remarks) -> Plan:
    if file.trailing_size:
        raise InputError(
            f"{file.file.name} has {file.trailing_size:,} bytes after its tensors, which an edit would lose. "
            "Write a new file with gguf2gguf and --outfile, which takes the same options."
        )
    path = _file_to_replace(file.file.path, remarks)
    weights = weights_of({tensor.name: tensor for tensor in file.tensors}, own_scales=())
    tensors = [copy_tensor(weight) for weight in weights.values()]
    planned = planned_file(path, pack_entries(keys), tensors, file.alignment)
    return Plan(path, (planned,), weights, (file.file,), file.file.stamp)


def _file_to_replace(path: Path, remarks: Remarks) -> Path:
    """A link's target, unless that is shared through a cache, where its name vouches for its contents."""
    target = path.resolve()
    if not _HASH_NAME.match(target.name):
        if target.stat().st_nlink > 1:
            remarks.note(f"the other hard links to {path} keep the old keys")
        return target
    if not path.is_symlink():
        raise UsageError(
            f"{path} is a cache's file, named after its contents. Write a new one with gguf2gguf and --outfile."
        )
    remarks.note(f"{path} is a link into a cache, so a file takes the link's place and the cache's own is left alone")
    return path


def copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    with suppress(AttributeError, OSError):  # only root may give a file away, and Windows has no such call
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    with suppress(PermissionError):  # as on FAT and some network mounts, where all files have one mode
        shutil.copymode(old, new)
