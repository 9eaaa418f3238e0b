"""The second half of planning: types, names, files and offsets."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import gguf

from arch.binding import Mtp
from arch.output import Value
from convert.checks.vocabulary import tokens_of
from convert.plan import destination, general
from convert.plan.header import pack_entries
from convert.plan.importance import imatrix_keys
from convert.plan.model import Fingerprint, Plan, PlannedFile, PlannedTensor
from convert.plan.modelfile import modelfile_for
from convert.plan.options import Options
from convert.plan.presets import Traits
from convert.plan.reading import Model
from convert.plan.splits import lay_out
from convert.plan.types import FILE_TYPES, assign_types
from convert.remarks import Remarks
from convert.version import __version__
from tokenizer.implied import model_name_problem


def build_plan(model: Model, options: Options, remarks: Remarks) -> Plan:
    architecture, store = model.architecture, model.checkpoint.store
    traits = Traits.of(architecture, model.keys)
    tensors, outtype = assign_types(model.outputs, model.weights, traits, options.types, model.imatrix, remarks)
    about = general.describe_model(model.checkpoint, model.outputs, model.overrides, remarks)
    if problem := model_name_problem(about.name or "", tokens_of(model.tokenizer)):
        remarks.warn(problem)
    remarks.refuse_warnings_if(options.strict)

    # A merged model must not take its base's name.
    tunings = [about.finetune, *(folder.resolve().name for folder, _ in options.adapters if not options.model_name)]
    named = replace(about, finetune="-".join(filter(None, tunings)) or None)
    name = destination.default_name(named, outtype, vocab_only=options.vocab_only, draft=options.mtp is Mtp.ONLY)
    if options.folder:
        path = options.folder / name
    else:
        path = destination.output_path(options.outfile, store.output_folder, name, outtype, remarks)
    if model.ollama_settings is not None:
        modelfile_for(path, model.ollama_settings)  # for its refusals
    files = lay_out(path, _entries(model, about, outtype, tensors), tensors, options.split)
    if 0 < options.split.max_size < len(files[0].header):
        remarks.note(f"{files[0].path.name} exceeds --split-max-size: its metadata alone does, and cannot be split")

    destination.check_replaceable([path, *(file.path for file in files)], model.inputs)
    importance = model.imatrix and model.imatrix.digest
    fingerprint = fingerprint_of(f"{model.digest.plan} {importance}", f"{model.digest.stamped} {importance}", files)
    return Plan(path, architecture, outtype, files, model.weights, model.source_files, options.strict, fingerprint)


def fingerprint_of(inputs: str, stamped_inputs: str, files: Sequence[PlannedFile]) -> Fingerprint:
    """Options and the small files show in the headers. `inputs` stands for all else but the weights."""
    return Fingerprint(_digest(inputs, files), _digest(stamped_inputs, files))


def _digest(inputs: str, files: Sequence[PlannedFile]) -> str:
    digest = hashlib.sha256(f"{__version__} {inputs}".encode())
    if any(tensor.uses_ggml for file in files for tensor in file.tensors):
        from importlib.metadata import version

        digest.update(version("llama-cpp-python").encode())
    for file in files:
        digest.update(file.header)
    return digest.hexdigest()


def _entries(model: Model, about: gguf.Metadata, outtype: str, tensors: Sequence[PlannedTensor]) -> list[bytes]:
    keys: dict[str, Value | gguf.GGUFValue] = {
        "general.architecture": model.architecture,
        "general.type": "model",
        **general.general_keys(about),
        "general.file_type": int(FILE_TYPES[outtype]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **model.keys,
    }
    return [*pack_entries(keys), *pack_entries(model.tokenizer), *pack_entries(imatrix_keys(model.imatrix, tensors))]
