"""From a checkpoint and options to a plan."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import gguf

from arch.binding import bind, describe
from arch.config import DecoderConfig
from arch.family import Family
from arch.output import Output, Value
from arch.registry import load_family
from convert.errors import InputError
from convert.plan import destination, general
from convert.plan.header import pack_entries
from convert.plan.model import Plan, PlannedFile
from convert.plan.options import Options
from convert.plan.splits import lay_out
from convert.plan.types import FILE_TYPES, assign_types, sixteen_bit_type
from convert.remarks import Remarks, logger
from convert.sources.checkpoint import Checkpoint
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
    model_entries = _family_entries(family, remarks) + _tokenizer_entries(checkpoint, family, options, remarks)
    _enforce_strict(options, remarks)

    outputs, weights = ((), {}) if options.vocab_only else _bind(checkpoint, family, remarks)
    outtype = sixteen_bit_type(weights.values()) if options.outtype == "auto" else options.outtype
    tensors = assign_types(outputs, weights, outtype, remarks)
    _enforce_strict(options, remarks)

    model = general.describe_model(checkpoint, outputs, overrides, remarks)
    name = destination.default_name(model, outtype, vocab_only=options.vocab_only)
    path = destination.output_path(options.outfile, checkpoint.store.output_folder, name, outtype, remarks)
    files = lay_out(path, _general_entries(family, model, outtype) + model_entries, tensors, options.split)
    if 0 < options.split.max_size < len(files[0].header):
        remarks.note(f"{files[0].path.name} exceeds --split-max-size: its metadata alone does, and cannot be split")

    source_files = tuple(dict.fromkeys(weight.stored.file for weight in weights.values()))
    destination.check_replaceable([path, *(file.path for file in files)], _inputs(checkpoint, options, source_files))
    fingerprint = _fingerprint(checkpoint, source_files, files)
    return Plan(path, family.gguf_architecture, outtype, files, weights, source_files, fingerprint)


def _family_entries(family: Family[DecoderConfig], remarks: Remarks) -> list[bytes]:
    description = describe(family)
    for remark in description.remarks:
        (remarks.warn if remark.is_warning else remarks.note)(remark.text)
    for key, value in description.metadata.items():
        logger.debug("%s = %s", key, value)
    return pack_entries(description.metadata)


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


def _bind(
    checkpoint: Checkpoint, family: Family[DecoderConfig], remarks: Remarks
) -> tuple[Sequence[Output], Mapping[str, Weight]]:
    """The output tensors, and the weights that they use."""
    weights = checkpoint.read_weights(remarks)
    binding = bind(family, {name: weight.shape for name, weight in weights.items()})
    for reason, names in binding.ignored.items():
        remarks.note(f"left out {len(names):,} tensors ({reason}), such as {names[0]}")
        for name in names:
            del weights[name]
    for weight in weights.values():
        weight.check()
    return binding.outputs, weights


def _inputs(checkpoint: Checkpoint, options: Options, source_files: Iterable[WeightFile]) -> list[Path]:
    return [
        *(path for pattern in _INPUT_PATTERNS for path in checkpoint.store.folder.glob(pattern)),
        *(file.path for file in source_files if isinstance(file, LocalFile)),
        *filter(None, (options.metadata, options.chat_template)),
    ]


def _fingerprint(checkpoint: Checkpoint, source_files: Iterable[WeightFile], files: Iterable[PlannedFile]) -> str:
    """Options and the small files show in the headers; the config and the version decide the repackers."""
    stamps = [file.stamp for file in source_files]
    digest = hashlib.sha256(json.dumps([__version__, checkpoint.config, stamps]).encode())
    for file in files:
        digest.update(file.header)
    return digest.hexdigest()
