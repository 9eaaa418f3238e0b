"""A checkpoint as a model: its family, its keys as the target wants them, and its weights with adapters merged."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gguf

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.base.output import Metadata
from arch.errors import ArchError
from arch.matching.binding import Mtp, describe, vocabulary_keys
from arch.registry.choice import load_family_despite_biases
from convert.chat.problems import template_problems, tokens_of
from convert.containers.gguf_packing import typed_keys
from convert.containers.stored import WeightFile
from convert.lora.adapter import Adapter, Scaled, read_adapters
from convert.lora.merge import merge_adapters, resized_config
from convert.model import general
from convert.model.binding import Bound, bind_weights
from convert.model.edits import warn_of_templates
from convert.model.model import Kind, Loaded, Model, Origin
from convert.model.vocabulary import read_vocabulary
from convert.remarks import Remarks, logger
from convert.sources.checkpoint import Checkpoint
from convert.sources.formats.settings import read_settings
from convert.sources.pooling import read_pooling
from convert.sources.store import input_paths
from convert.specs import KeySpec, ModelSpec, Request
from convert.targets import Description, target_of
from tokenizer import TokenizerError
from tokenizer.implied import model_name_problem


def load_checkpoint(
    checkpoint: Checkpoint, request: Request, remarks: Remarks, *, vocab_only: bool = False, tower_advice: str = ""
) -> Loaded:
    """`tower_advice` ends the note about a vision tower that is left out."""
    try:
        return _Loader(checkpoint, request, remarks, vocab_only=vocab_only).load(tower_advice)
    except ArchError as error:
        raise error.about(checkpoint.config_name) from None


@dataclass(frozen=True)
class Runnable:
    """What it takes to run a checkpoint in transformers."""

    model: Model
    origin: Origin
    family: Family[DecoderConfig]
    config: Mapping[str, Any]


def load_runnable(
    checkpoint: Checkpoint, request: Request, remarks: Remarks, split_rules: str | None = None
) -> Runnable:
    """The text model with the request's adapters and tokenizer, whichever runtime or draft the request is for.

    `split_rules` is the name to fall back on if the tokenizer's own rules are unknown.
    """
    spec = ModelSpec(lora=request.model.lora, tokenizer_pre=request.model.tokenizer_pre)
    plain = Request(source=request.source, model=spec, keys=KeySpec(chat_template=request.keys.chat_template))
    loader = _Loader(checkpoint, plain, remarks, vocab_only=False)
    try:
        loaded = loader.load("")
    except ArchError as error:
        raise error.about(checkpoint.config_name) from None
    except TokenizerError:
        if not split_rules:
            raise
        return load_runnable(checkpoint, replace(plain, model=replace(spec, tokenizer_pre=split_rules)), remarks)
    return Runnable(loaded.model, loaded.origin, loader.family, loader.config)


class _Loader:
    # Once it has loaded.
    family: Family[DecoderConfig]
    config: Mapping[str, Any]

    def __init__(self, checkpoint: Checkpoint, request: Request, remarks: Remarks, *, vocab_only: bool) -> None:
        self._checkpoint = checkpoint
        self._request = request
        self._remarks = remarks
        self._target = target_of(request)
        self._scaled = read_adapters(checkpoint, request.model.lora, remarks)
        self._adapters = [adapter for adapter, _ in self._scaled]
        self._kind = Kind.DRAFT if request.model.mtp is Mtp.ONLY else Kind.TEXT
        if vocab_only:
            self._kind = Kind.VOCABULARY

    def load(self, tower_advice: str) -> Loaded:
        remarks = self._remarks
        # The small files come first: a refusal should not wait for a download of the weights.
        remarks.add(self._checkpoint.config_remarks)
        pooling = read_pooling([self._checkpoint.store.folder, *(each.folder for each in self._adapters)], remarks)
        family, unless_biases_are_zero = self._family(is_pooled=pooling is not None)
        overrides = general.overrides_of(self._request.keys)
        description = self._target.adapt(family, self._describe(family), remarks)
        modelfile_settings = self._target.modelfile_settings(description, remarks)
        remarks.refuse_if_strict()

        bound, files = self._read_weights(family, unless_biases_are_zero, tower_advice)
        about = general.describe_model(self._checkpoint, bound.outputs, overrides, remarks)
        if problem := model_name_problem(about.name or "", tokens_of(description.tokenizer)):
            remarks.warn(problem)
        keys = {
            "general.architecture": description.architecture,
            "general.type": "model",
            **general.general_keys(about),
            "general.file_type": int(gguf.LlamaFileType.GUESSED),  # until the types are chosen
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            **description.keys,
            **({} if pooling is None else {f"{description.architecture}.pooling_type": int(pooling)}),
            **bound.keys,
            **description.tokenizer,
        }
        model = Model(typed_keys(keys), bound.outputs, self._target.adapt_weights(bound.weights), self._kind)
        origin = checkpoint_origin(self._checkpoint, self._request, self._scaled, about, overrides, files, self._kind)
        return Loaded(model, origin, modelfile_settings, bound.has_unused_mtp and family.mtp_layout() is not None)

    def _family(self, *, is_pooled: bool) -> tuple[Family[DecoderConfig], ArchError | None]:
        """The family, and the refusal that stands unless the biases that it lacks are all zeros."""
        config = resized_config(self._checkpoint.config, self._adapters)
        if is_pooled:  # an embedding model needs no head, and tying is how a config says that there may be none
            config["tie_word_embeddings"] = True
        family, unless_biases_are_zero = load_family_despite_biases(config)
        if unless_biases_are_zero and self._kind is Kind.VOCABULARY:
            raise unless_biases_are_zero
        self.family, self.config = family, config
        return self._target.family_for(family), unless_biases_are_zero

    def _describe(self, family: Family[DecoderConfig]) -> Description:
        described = describe(family, self._request.model.mtp)
        self._remarks.add(described.remarks)
        for key, value in described.metadata.items():
            logger.debug("%s = %s", key, value)
        vocabulary = read_vocabulary(
            self._checkpoint,
            family.config.token_count,
            self._remarks,
            adapters=self._adapters,
            split_rules=self._request.model.tokenizer_pre,
            chat_template=self._request.keys.chat_template,
        )
        tokenizer: Metadata = dict(vocabulary.metadata())
        warn_of_templates(template_problems(tokenizer), self._remarks)
        return Description(family.gguf_architecture, described.metadata | vocabulary_keys(family, tokenizer), tokenizer)

    def _read_weights(
        self, family: Family[DecoderConfig], unless_biases_are_zero: ArchError | None, tower_advice: str
    ) -> tuple[Bound, tuple[WeightFile, ...]]:
        of_adapters = tuple(adapter.file for adapter in self._adapters)
        if self._kind is Kind.VOCABULARY:
            return Bound(), of_adapters
        mtp, remarks = self._request.model.mtp, self._remarks
        weights, files = self._checkpoint.read_weights(
            remarks, family, tensor_parallel=self._request.source.tensor_parallel, tower_advice=tower_advice
        )
        if self._scaled:
            merge_adapters(weights, self._scaled, family, remarks, mtp)
        return bind_weights(family, weights, mtp, remarks, unless_biases_are_zero), files + of_adapters


def checkpoint_origin(
    checkpoint: Checkpoint,
    request: Request,
    scaled: Scaled,
    about: gguf.Metadata,
    overrides: Mapping[str, Any],
    files: tuple[WeightFile, ...],
    kind: Kind,
) -> Origin:
    store, config, adapters = checkpoint.store, checkpoint.config, [adapter for adapter, _ in scaled]
    model_id = general.printable(checkpoint.name)
    folders = [store.folder, *(adapter.folder for adapter in adapters)]
    settings = None if kind is Kind.VOCABULARY else read_settings(config, store.folder).facts()
    tunings = [(adapter.document, scale) for adapter, scale in scaled]
    return Origin(
        model_id=model_id,
        revision=checkpoint.source.revision,
        title=str(overrides.get("name") or model_id.rpartition("/")[2]),
        # A merged model must not take its base's name.
        stem=_stem(about, () if request.keys.model_name else adapters, kind),
        folder=checkpoint.source.folder,
        output_folder=checkpoint.source.output_folder,
        files=files,
        inputs=(*input_paths(folders, files), *request.keys.files),
        settings_digest=_sha256([config, settings, tunings]),
        stamp=_sha256([config, settings, [file.stamp for file in files], tunings]),
        adapters=tuple((adapter.folder, scale) for adapter, scale in scaled),
    )


def _stem(about: gguf.Metadata, adapters: Sequence[Adapter], kind: Kind) -> str:
    tunings = [about.finetune, *(adapter.folder.resolve().name for adapter in adapters if not adapter.is_own)]
    finetune = "-".join(filter(None, tunings)) or None
    size = None if kind is Kind.VOCABULARY else about.size_label
    return gguf.naming_convention(about.name, about.basename, finetune, about.version, size, None)


def _sha256(facts: list[object]) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
