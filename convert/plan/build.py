"""From a checkpoint and options to a plan."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import gguf

from arch.binding import Binding, Mtp, bind, describe
from arch.config import DecoderConfig
from arch.family import Family
from arch.output import Metadata, Output, Value
from arch.registry import load_family
from convert.errors import InputError
from convert.plan import destination, general
from convert.plan.header import pack_entries
from convert.plan.importance import imatrix_keys
from convert.plan.model import Plan, PlannedFile
from convert.plan.options import Options
from convert.plan.presets import Traits
from convert.plan.splits import lay_out
from convert.plan.types import FILE_TYPES, assign_types
from convert.remarks import Remarks, logger
from convert.sources.checkpoint import Checkpoint
from convert.sources.imatrix import Imatrix, read_imatrix
from convert.sources.stored import LocalFile, WeightFile
from convert.sources.weights import Weight
from convert.version import __version__
from tokenizer import TOKENIZER_FILES, load_vocabulary

_INPUT_PATTERNS = ("*.json", "*.md", "*.safetensors", "*.bin", "*.pt", "*.pth", *TOKENIZER_FILES)


def build_plan(checkpoint: Checkpoint, options: Options, remarks: Remarks) -> Plan:
    # The small files come first: a refusal should not wait for a download of the weights.
    family = load_family(checkpoint.config)
    overrides = general.read_overrides(options.metadata) if options.metadata else {}
    if options.model_name:
        overrides["name"] = options.model_name
    imatrix = read_imatrix(options.imatrix) if options.imatrix else None
    family_keys = _describe(family, remarks)
    tokenizer_entries = _tokenizer_entries(checkpoint, family, options, remarks)
    _enforce_strict(options, remarks)

    weights: dict[str, Weight] = {}
    source_files: tuple[WeightFile, ...] = ()
    outputs: Sequence[Output] = ()
    if not options.vocab_only:
        weights, source_files = checkpoint.read_weights(remarks, tied=family.config.tie_word_embeddings)
        binding = _bind(family, weights, Mtp[options.mtp.upper()], remarks)
        outputs, family_keys = binding.outputs, family_keys | binding.metadata
    traits = Traits.of(family.gguf_architecture, family_keys)
    tensors, outtype = assign_types(outputs, weights, traits, options.types, imatrix, remarks)
    _enforce_strict(options, remarks)

    model = general.describe_model(checkpoint, outputs, overrides, remarks)
    name = destination.default_name(model, outtype, vocab_only=options.vocab_only, draft=options.mtp == "only")
    path = destination.output_path(options.outfile, checkpoint.store.output_folder, name, outtype, remarks)
    entries = [*_general_entries(family, model, outtype), *pack_entries(family_keys), *tokenizer_entries]
    entries += pack_entries(imatrix_keys(imatrix, tensors))
    files = lay_out(path, entries, tensors, options.split)
    if 0 < options.split.max_size < len(files[0].header):
        remarks.note(f"{files[0].path.name} exceeds --split-max-size: its metadata alone does, and cannot be split")

    destination.check_replaceable([path, *(file.path for file in files)], _inputs(checkpoint, options, source_files))
    fingerprint = _fingerprint(checkpoint, source_files, imatrix, files)
    return Plan(path, family.gguf_architecture, outtype, files, weights, source_files, options.strict, fingerprint)


def _describe(family: Family[DecoderConfig], remarks: Remarks) -> Metadata:
    description = describe(family)
    for remark in description.remarks:
        (remarks.warn if remark.is_warning else remarks.note)(remark.text)
    for key, value in description.metadata.items():
        logger.debug("%s = %s", key, value)
    return description.metadata


def _tokenizer_entries(
    checkpoint: Checkpoint, family: Family[DecoderConfig], options: Options, remarks: Remarks
) -> list[bytes]:
    vocabulary = load_vocabulary(
        checkpoint.store.folder,
        size=family.config.vocab_size,
        model_config=checkpoint.config,
        pre=options.tokenizer_pre,
        chat_template=options.chat_template,
    )
    for warning in vocabulary.warnings:
        remarks.warn(warning)
    for note in vocabulary.notes:
        remarks.note(note)
    return pack_entries(vocabulary.metadata())


def _general_entries(family: Family[DecoderConfig], model: gguf.Metadata, outtype: str) -> list[bytes]:
    keys: dict[str, Value | gguf.GGUFValue] = {
        "general.architecture": family.gguf_architecture,
        "general.type": "model",
        **general.general_keys(model),
        "general.file_type": int(FILE_TYPES[outtype]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    return pack_entries(keys)


def _enforce_strict(options: Options, remarks: Remarks) -> None:
    if options.strict and remarks.warnings:
        listed = "".join(f"  {warning}\n" for warning in remarks.warnings)
        raise InputError(f"--strict refuses these warnings:\n{listed}Leave out --strict to accept them.")


def _bind(family: Family[DecoderConfig], weights: dict[str, Weight], mtp: Mtp, remarks: Remarks) -> Binding:
    """Weights that the outputs leave out are removed from `weights`."""
    binding = bind(family, {name: weight.shape for name, weight in weights.items()}, mtp)
    for reason, names in binding.ignored.items():
        remarks.note(f"left out {len(names):,} tensors ({reason}), such as {names[0]}")
        for name in names:
            del weights[name]
    for weight in weights.values():
        weight.check()
    return binding


def _inputs(checkpoint: Checkpoint, options: Options, source_files: Iterable[WeightFile]) -> list[Path]:
    return [
        *(path for pattern in _INPUT_PATTERNS for path in checkpoint.store.folder.glob(pattern)),
        *(file.path for file in source_files if isinstance(file, LocalFile)),
        *filter(None, (options.metadata, options.chat_template, options.imatrix)),
    ]


def _fingerprint(
    checkpoint: Checkpoint, source_files: Iterable[WeightFile], imatrix: Imatrix | None, files: Sequence[PlannedFile]
) -> str:
    """Options and the small files show in the headers; the config and the version decide the repackers."""
    stamps = [file.stamp for file in source_files]
    if imatrix:
        stamps.append(imatrix.digest)
    if any(tensor.uses_ggml for file in files for tensor in file.tensors):
        from importlib.metadata import version

        stamps.append(version("llama-cpp-python"))
    digest = hashlib.sha256(json.dumps([__version__, checkpoint.config, stamps]).encode())
    for file in files:
        digest.update(file.header)
    return digest.hexdigest()
