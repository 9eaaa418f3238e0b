"""The first half of planning: a checkpoint read and bound to its family, before any type is chosen."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from arch.bias_settings import load_family_despite_biases
from arch.binding import Binding, Mtp, bind, describe
from arch.config import DecoderConfig
from arch.errors import ArchError
from arch.family import Family
from arch.output import Metadata, Output, Role, Uint64s
from convert.arrays import Scratch
from convert.checks.vocabulary import template_problems
from convert.errors import InputError
from convert.lora.adapter import Adapter, read_adapter
from convert.lora.merge import merge_adapters, resized_config
from convert.plan import general
from convert.plan.destination import input_paths
from convert.plan.model import Fingerprint
from convert.plan.modelfile import chat_settings
from convert.plan.options import Options
from convert.plan.targets import adapt_keys, family_for
from convert.remarks import Remarks, logger
from convert.sources.checkpoint import Checkpoint
from convert.sources.derived import is_all_zeros
from convert.sources.formats.settings import read_settings
from convert.sources.imatrix import Imatrix, read_imatrix
from convert.sources.jsonfile import read_object
from convert.sources.pooling import read_pooling
from convert.sources.stored import WeightFile
from convert.sources.weights import INDEX_DTYPES, Weight
from tokenizer import TokenizerError, Vocabulary, load_vocabulary


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    family: Family[DecoderConfig]
    architecture: str
    keys: Metadata  # the architecture's
    tokenizer: Metadata
    ollama_settings: str | None  # the Modelfile's, if that is the target
    overrides: Mapping[str, Any]  # of `general.*`
    outputs: Sequence[Output]
    weights: dict[str, Weight]
    imatrix: Imatrix | None
    source_files: tuple[WeightFile, ...]
    inputs: Sequence[Path]  # which no output may overwrite
    digest: Fingerprint  # of all that decides the tensors' values and does not show in a header


def read_model(checkpoint: Checkpoint, options: Options, remarks: Remarks) -> Model:
    try:
        return _read_model(checkpoint, options, remarks)
    except ArchError as error:
        raise error.about(checkpoint.config_name) from None


def _read_model(checkpoint: Checkpoint, options: Options, remarks: Remarks) -> Model:
    # The small files come first: a refusal should not wait for a download of the weights.
    scaled = [(read_adapter(folder, remarks), scale) for folder, scale in options.adapters]
    adapters = [adapter for adapter, _ in scaled]
    remarks.add(checkpoint.config_remarks)
    config = resized_config(checkpoint.config, adapters)
    pooling = read_pooling(checkpoint.store.folder, remarks)
    if pooling is not None:  # an embedding model needs no head, and tying is how a config says that there may be none
        config["tie_word_embeddings"] = True
    family, unless_biases_are_zero = load_family_despite_biases(config)
    if unless_biases_are_zero and options.vocab_only:
        raise unless_biases_are_zero
    family = family_for(options.target, family)
    own = checkpoint.store.folder.resolve()
    if checkpoint.store.has("adapter_config.json") and all(each.folder.resolve() != own for each in adapters):
        remarks.warn(f"the folder also holds an adapter (adapter_config.json), which is not merged; add --lora {own}")
    overrides = general.read_overrides(options.metadata) if options.metadata else {}
    if options.model_name:
        overrides["name"] = options.model_name
    imatrix = read_imatrix(options.imatrix) if options.imatrix else None
    keys = _describe(family, remarks)
    tokenizer: Metadata = dict(read_vocabulary(checkpoint, family, options, remarks, adapters).metadata())
    for problem in template_problems(tokenizer):
        remarks.warn(f"{problem}; chat will fail or go wrong, so give a sound one with --chat-template")
    architecture, keys = adapt_keys(options.target, family, keys, tokenizer, remarks)
    if pooling is not None:
        keys = keys | {f"{architecture}.pooling_type": int(pooling)}
    ollama_settings = chat_settings(architecture, tokenizer, remarks) if options.target == "ollama" else None
    remarks.refuse_warnings_if(options.strict)

    weights: dict[str, Weight] = {}
    files: tuple[WeightFile, ...] = ()
    binding = Binding((), {}, {})
    if not options.vocab_only:
        weights, files = checkpoint.read_weights(remarks, family, tensor_parallel=options.tensor_parallel)
        if adapters:
            merge_adapters(weights, scaled, family, remarks, options.mtp)
        binding = bind_weights(family, weights, options.mtp, remarks, unless_biases_are_zero)
    files += tuple(adapter.file for adapter in adapters)

    folders = [checkpoint.store.folder, *(adapter.folder for adapter in adapters)]
    inputs = [*input_paths(folders, files), *filter(None, (options.metadata, options.chat_template, options.imatrix))]
    settings = None if options.vocab_only else read_settings(checkpoint.config, checkpoint.store.folder).facts()
    tunings = [(adapter.document, scale) for adapter, scale in scaled]
    digest = Fingerprint(
        plan=_sha256([checkpoint.config, settings, tunings]),
        stamped=_sha256([checkpoint.config, settings, [file.stamp for file in files], tunings]),
    )
    stored_keys = {key: _integers(weights[source.name]) for key, source in binding.stored_keys.items()}
    return Model(
        checkpoint=checkpoint,
        family=family,
        architecture=architecture,
        keys=keys | binding.metadata | stored_keys,
        tokenizer=tokenizer,
        ollama_settings=ollama_settings,
        overrides=overrides,
        outputs=binding.outputs,
        weights=weights,
        imatrix=imatrix,
        source_files=files,
        inputs=inputs,
        digest=digest,
    )


def _sha256(facts: list[object]) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _describe(family: Family[DecoderConfig], remarks: Remarks) -> Metadata:
    description = describe(family)
    remarks.add(description.remarks)
    for key, value in description.metadata.items():
        logger.debug("%s = %s", key, value)
    return description.metadata


def read_vocabulary(
    checkpoint: Checkpoint,
    family: Family[DecoderConfig],
    options: Options,
    remarks: Remarks,
    adapters: Sequence[Adapter] = (),
) -> Vocabulary:
    templates = [path for each in adapters if (path := each.folder / "chat_template.jinja").is_file()]
    template = options.chat_template or next(reversed(templates), None)
    load = partial(
        load_vocabulary,
        size=family.config.vocab_size,
        pre=options.tokenizer_pre,
        chat_template=template,
        prefers_mistral=checkpoint.mistral_format,
    )
    if template and not options.chat_template:
        remarks.note(f"the chat template is {template}")
    # A fine-tune's tokenizer has its added tokens.
    if own := [each.folder for each in adapters if each.has_tokenizer]:
        remarks.note(f"the tokenizer comes from the adapter {own[-1]}")
        vocabulary = load(own[-1], model_config=_with_generation_settings(checkpoint))
        if not vocabulary.chat_templates:
            with suppress(TokenizerError):  # the base need not have a tokenizer then
                base = load(checkpoint.store.folder, model_config=checkpoint.config)
                vocabulary = replace(vocabulary, chat_templates=base.chat_templates)
    else:
        vocabulary = load(checkpoint.store.folder, model_config=checkpoint.config)
    for warning in vocabulary.warnings:
        remarks.warn(warning)
    for note in vocabulary.notes:
        remarks.note(note)
    return vocabulary


def bind_weights(
    family: Family[DecoderConfig],
    weights: dict[str, Weight],
    mtp: Mtp,
    remarks: Remarks,
    unless_biases_are_zero: ArchError | None = None,
) -> Binding:
    """Weights that the outputs leave out are removed from `weights`."""

    def are_zero(names: list[str]) -> bool:
        if all(is_all_zeros(weights[name]) for name in names):
            return True
        if unless_biases_are_zero:
            raise unless_biases_are_zero
        return False

    binding = bind(family, {name: weight.shape for name, weight in weights.items()}, mtp, are_zero)
    for reason, names in binding.ignored.items():
        remarks.note(f"left out {len(names):,} tensors ({reason}), such as {names[0]}")
        for name in names:
            del weights[name]
    indices = {
        each.name for output in binding.outputs if output.role is Role.INDEX for each in output.repacker.sources()
    }
    indices.update(source.name for source in binding.stored_keys.values())
    for name, weight in weights.items():
        if name not in indices:
            weight.check()
        elif weight.format not in INDEX_DTYPES:
            raise InputError(f"{name} is {weight.format}, but it is a table of indices. Save it as I32 or I64.")
    return binding


def _integers(vector: Weight) -> Uint64s:
    values = Uint64s(vector.rows(0, 1, Scratch())[0].tolist())
    if min(values) < 0:
        raise InputError(f"{vector.stored.name} holds a negative number. Download or save the checkpoint again.")
    return values


def _with_generation_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The config with what generation_config.json says about tokens, which an adapter's folder lacks."""
    path = checkpoint.store.folder / "generation_config.json"
    generation = read_object(path) if path.exists() else {}
    found = [each.get("eos_token_id") for each in (checkpoint.config, generation)]
    stops = [id_ for ids in found if ids is not None for id_ in (ids if isinstance(ids, list) else [ids])]
    suppressed = (generation or checkpoint.config).get("suppress_tokens")
    return {**checkpoint.config, "eos_token_id": stops or None, "suppress_tokens": suppressed}
