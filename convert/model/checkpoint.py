"""A checkpoint as a model: its family, its keys as the target wants them, its tokenizer, and its bound weights."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gguf

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.base.mtp import fillers, with_module_as_layer
from arch.base.output import Metadata, Output, Role, Uint64s
from arch.drafts import DSPARK, draft_method
from arch.errors import ArchError
from arch.matching.binding import MTP_REASON, Binding, Mtp, bind, describe, vocabulary_keys
from arch.parts.ngrams import TABLE as NGRAM_TABLE
from arch.registry.choice import load_family_despite_biases
from convert.arrays import Scratch
from convert.chat.problems import template_problems, tokens_of
from convert.containers.gguf_packing import typed_keys
from convert.containers.jsonfile import read_object
from convert.containers.stored import WeightFile
from convert.errors import InputError, SourceChangedError, UsageError
from convert.fileio import valid_utf8
from convert.lora.adapter import Adapter, Scaled, read_adapters
from convert.lora.merge import merge_adapters, resized_config
from convert.model import general
from convert.model.edits import warn_of_templates
from convert.model.index_tables import check_hash_ranges, check_routing_table
from convert.model.model import Kind, LoadedModel, Model, Origin
from convert.remarks import Remarks, logger
from convert.sources.checkpoint import Checkpoint
from convert.sources.formats.settings import read_settings
from convert.sources.pooling import read_pooling
from convert.sources.store import input_paths
from convert.sources.weights import INDEX_DTYPES, Weight, is_all_zeros, read_rows, shapes_of
from convert.specs import KeySpec, ModelSpec, Request
from convert.targets import Description, target_of
from tokenizer import TokenizerError, Vocabulary, load_vocabulary
from tokenizer.special_tokens import model_name_problem

if TYPE_CHECKING:
    from convert.model.draft import Pairing


@dataclass(frozen=True)
class Runnable:
    """What it takes to run a checkpoint in transformers."""

    model: Model
    origin: Origin
    family: Family[DecoderConfig]
    config: Mapping[str, Any]
    mtp: "Runnable | None" = None  # the same model with its MTP module as one more layer
    mtp_problem: str = ""  # why it is None although the checkpoint has a module


@dataclass(frozen=True)
class BoundWeights:
    outputs: tuple[Output, ...] = ()
    weights: Mapping[str, Weight] = field(default_factory=dict)  # only those that are used
    keys: Metadata = field(default_factory=dict)  # those that the config alone does not give
    has_unused_mtp: bool = False


def load_checkpoint(
    checkpoint: Checkpoint, request: Request, remarks: Remarks, *, vocab_only: bool = False, tower_advice: str = ""
) -> LoadedModel:
    """`tower_advice` ends the note about a vision tower that is left out."""
    try:
        return _Loader(checkpoint, request, remarks, vocab_only=vocab_only).load(tower_advice)
    except ArchError as error:
        raise error.about(checkpoint.config_name) from None


def load_runnable(
    checkpoint: Checkpoint,
    request: Request,
    remarks: Remarks,
    split_rules: str | None = None,
    *,
    with_mtp: bool = False,
) -> Runnable:
    """The text model with the request's adapters and tokenizer, whichever runtime or draft the request is for.

    `split_rules` is the name to fall back on if the tokenizer's own rules are unknown. `with_mtp`, a module that
    cannot be converted is no error: the note about it is `Runnable.mtp_problem`.
    """
    method = DSPARK if request.model.dspark else draft_method(checkpoint.config)
    if method:
        raise UsageError(
            f"a draft model ({method}) does not run without its target, so it cannot be calibrated "
            "or evaluated. Convert it with hf2gguf and an --outtype such as q8_0 or q4_k_m."
        )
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
        with_rules = replace(plain, model=replace(spec, tokenizer_pre=split_rules))
        return load_runnable(checkpoint, with_rules, remarks, with_mtp=with_mtp)
    runnable = Runnable(loaded.model, loaded.origin, loader.family, loader.config)
    try:
        return replace(runnable, mtp=loader.with_module(runnable) if with_mtp else None)
    except SourceChangedError:
        raise
    except (ArchError, InputError) as error:
        return replace(runnable, mtp_problem=without_mtp_entries(error))


def without_mtp_entries(error: Exception) -> str:
    cause = " ".join(str(error).partition("Convert without")[0].split())  # that advice is for writing the module
    return f"the importance matrix gets no entries for the MTP module: {cause}"


class _Loader:
    # Set by `load`.
    family: Family[DecoderConfig]
    config: Mapping[str, Any]

    def __init__(self, checkpoint: Checkpoint, request: Request, remarks: Remarks, *, vocab_only: bool) -> None:
        self._checkpoint = checkpoint
        self._request = request
        self._remarks = remarks
        self._target = target_of(request)
        self._scaled = read_adapters(checkpoint, request.model.lora, remarks)
        self._adapters = [adapter for adapter, _ in self._scaled]
        self._weights_with_module: Mapping[str, Weight] = {}  # as they are stored, if a module has been left out
        self._kind = Kind.DRAFT if request.model.mtp is Mtp.ONLY else Kind.TEXT
        self._pairing: Pairing | None = None
        if request.model.target_model_dir or request.model.dspark or draft_method(checkpoint.config):
            from convert.model.draft import pair_with_target  # here, so that other models start no later for it

            self._pairing, self._kind = pair_with_target(checkpoint, request.model), Kind.SPECULATOR
        if vocab_only:
            self._kind = Kind.VOCABULARY

    def load(self, tower_advice: str) -> LoadedModel:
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
            **general.opening_keys(description.architecture, "model", general.general_keys(about)),
            **description.keys,
            **({} if pooling is None else {f"{description.architecture}.pooling_type": int(pooling)}),
            **bound.keys,
            **description.tokenizer,
        }
        model = Model(typed_keys(keys), bound.outputs, self._target.adapt_weights(bound.weights), self._kind)
        origin = checkpoint_origin(self._checkpoint, self._request, self._scaled, about, overrides, files, self._kind)
        origin = replace(origin, tokenizer=description.tokenizer)
        if pairing := self._pairing:
            inputs = (*origin.inputs, *input_paths([pairing.target.store.folder], ()))
            stem = origin.stem if origin.stem.lower().startswith(pairing.label) else f"{pairing.label}-{origin.stem}"
            origin = replace(origin, stem=stem, inputs=inputs)
        return LoadedModel(model, origin, modelfile_settings, bound.has_unused_mtp and _knows_mtp(family))

    def with_module(self, trunk: Runnable) -> Runnable | None:
        """After `load`, whose model has left the module out."""
        weights, quiet = dict(self._weights_with_module), Remarks(quiet=True)
        if not weights:
            return None
        if self._scaled:
            merge_adapters(weights, self._scaled, self.family, quiet, Mtp.ONLY)
        draft = bind_weights(self.family, weights, Mtp.ONLY, quiet)
        own = (output for output in draft.outputs if output.name.startswith("blk."))
        layer = {output.name: output for output in (*fillers(self.family), *own)}
        outputs = (*trunk.model.outputs, *layer.values())
        model = replace(trunk.model, outputs=outputs, weights={**draft.weights, **trunk.model.weights})
        config = with_module_as_layer(self.family, self.config)
        return Runnable(model, trunk.origin, load_family_despite_biases(config)[0], config)

    def _family(self, *, is_pooled: bool) -> tuple[Family[DecoderConfig], ArchError | None]:
        """The family, and the refusal that stands unless the biases that it lacks are all zeros."""
        if self._pairing:
            return self._target.family_for(self._pairing.family), None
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
            self._pairing.target if self._pairing else self._checkpoint,
            family.config.token_count,
            self._remarks,
            adapters=self._adapters,
            split_rules=self._request.model.tokenizer_pre,
            chat_template=self._request.keys.chat_template,
        )
        tokenizer: Metadata = dict(vocabulary.metadata())
        if self._pairing:
            tokenizer |= self._pairing.family.tokenizer_keys()
        warn_of_templates(template_problems(tokenizer), self._remarks)
        return Description(family.gguf_architecture, described.metadata | vocabulary_keys(family, tokenizer), tokenizer)

    def _read_weights(
        self, family: Family[DecoderConfig], unless_biases_are_zero: ArchError | None, tower_advice: str
    ) -> tuple[BoundWeights, tuple[WeightFile, ...]]:
        of_adapters = tuple(adapter.file for adapter in self._adapters)
        if self._kind is Kind.VOCABULARY:
            return BoundWeights(), of_adapters
        mtp, remarks = self._request.model.mtp, self._remarks
        weights, files = self._checkpoint.read_weights(
            remarks, family, tensor_parallel=self._request.source.tensor_parallel, tower_advice=tower_advice
        )
        merged = dict(weights)
        if self._scaled:
            merge_adapters(merged, self._scaled, family, remarks, mtp)
        bound = bind_weights(family, merged, mtp, remarks, unless_biases_are_zero)
        if pairing := self._pairing:
            keys = pairing.family.tensor_keys([output.name for output in bound.outputs])
            bound = replace(bound, weights=pairing.with_token_ids(bound.weights, bound.outputs), keys=keys)
        if bound.has_unused_mtp:
            self._weights_with_module = weights
        return bound, files + of_adapters


def _knows_mtp(family: Family[DecoderConfig]) -> bool:
    """Whether asking for a draft gives one, or else a refusal that names the cause in this model's config."""
    try:
        return family.mtp_layout() is not None
    except ArchError:
        return True


def checkpoint_origin(
    checkpoint: Checkpoint,
    request: Request,
    scaled: Scaled,
    about: gguf.Metadata,
    overrides: Mapping[str, Any],
    files: tuple[WeightFile, ...],
    kind: Kind,
) -> Origin:
    store, config = checkpoint.store, checkpoint.config
    adapters = [adapter for adapter, _ in scaled]
    model_id = valid_utf8(checkpoint.name)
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


# Whose tokenizer and chat template a model gets: the checkpoint's, an adapter's or the user's.


def read_vocabulary(
    checkpoint: Checkpoint,
    size: int,
    remarks: Remarks,
    *,
    adapters: Sequence[Adapter] = (),
    split_rules: str | None = None,
    chat_template: Path | None = None,
) -> Vocabulary:
    adapters = [each for each in adapters if each.folder.resolve() != checkpoint.store.folder.resolve()]
    templates = [path for each in adapters if (path := each.folder / "chat_template.jinja").is_file()]
    if templates and not chat_template:
        chat_template = templates[-1]
        remarks.note(f"the chat template is {chat_template}")
    load = partial(
        load_vocabulary,
        size=size,
        pre=split_rules,
        chat_template=chat_template,
        prefers_mistral=checkpoint.mistral_format,
    )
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


def _with_generation_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The config with what generation_config.json says about tokens, which an adapter's folder lacks."""
    path = checkpoint.store.folder / "generation_config.json"
    generation = read_object(path) if path.exists() else {}
    stops = []
    for settings in (checkpoint.config, generation):
        if (ids := settings.get("eos_token_id")) is not None:
            stops += ids if isinstance(ids, list) else [ids]
    suppressed = (generation or checkpoint.config).get("suppress_tokens")
    return {**checkpoint.config, "eos_token_id": stops or None, "suppress_tokens": suppressed}


# Binding weights to the family, and checking the tables of indices among them.


def bind_weights(
    family: Family[DecoderConfig],
    weights: Mapping[str, Weight],
    mtp: Mtp,
    remarks: Remarks,
    unless_biases_are_zero: ArchError | None = None,
) -> BoundWeights:
    def are_zero(names: list[str]) -> bool:
        if all(is_all_zeros(weights[name]) for name in names):
            return True
        if unless_biases_are_zero:
            raise unless_biases_are_zero
        return False

    binding = bind(family, shapes_of(weights), mtp, are_zero)
    used = dict(weights)
    for reason, names in binding.ignored.items():
        remarks.note(f"left out {len(names):,} tensors ({reason}), such as {names[0]}")
        for name in names:
            del used[name]
    tables = [output.repacker for output in binding.outputs if output.role in (Role.INDEX, Role.TOKEN_IDS)]
    indices = {source.name for table in (*tables, *binding.stored_keys.values()) for source in table.sources()}
    for name, weight in used.items():
        if name not in indices:
            weight.check()
        elif weight.format not in INDEX_DTYPES:
            raise InputError(f"{name} is {weight.format}, but it is a table of indices. Save it as I32 or I64.")
    stored_keys = {key: _integers(used[source.name]) for key, source in binding.stored_keys.items()}
    _check_routing_tables(binding.outputs, used, remarks)
    _check_hash_ranges(binding, stored_keys, family.gguf_architecture)
    return BoundWeights(binding.outputs, used, binding.metadata | stored_keys, MTP_REASON in binding.ignored)


def _check_routing_tables(outputs: Sequence[Output], weights: Mapping[str, Weight], remarks: Remarks) -> None:
    by_name = {output.name: output for output in outputs}
    for output in outputs:
        if output.module == "ffn_gate_tid2eid":
            router = by_name[output.name.replace(output.module, "ffn_gate_inp")]
            name = weights[output.repacker.sources()[0].name].stored.name
            table = read_rows(output.repacker, weights, 0, output.repacker.shape[0], Scratch())
            if warning := check_routing_table(name, table, router.repacker.shape[0]):
                remarks.warn(warning)


def _check_hash_ranges(binding: Binding, values: Mapping[str, Uint64s], architecture: str) -> None:
    keys = [f"{architecture}.ple.head_offsets", f"{architecture}.ple.head_vocab_sizes"]
    if all(key in values for key in keys):
        table = next(output for output in binding.outputs if output.name == NGRAM_TABLE)
        names = " and ".join(binding.stored_keys[key].name for key in keys)
        check_hash_ranges(names, values[keys[0]], values[keys[1]], table.repacker.shape[0])


def _integers(vector: Weight) -> Uint64s:
    values = Uint64s(vector.rows(0, 1, Scratch())[0].tolist())
    if min(values) < 0:
        raise InputError(f"{vector.stored.name} holds a negative number. Download or save the checkpoint again.")
    return values
