"""A checkpoint: its config, and its weights under transformers' names and layouts, also from Mistral's or MLX's."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.base.output import Remark
from arch.base.scope import Inventory
from arch.drafts import draft_method
from arch.errors import ArchError
from arch.layouts import mistral, mlx
from arch.layouts.mistral_params import config_from_params
from arch.matching.binding import bind
from arch.matching.naming import plain_names
from arch.registry.choice import config_by_class, load_family_despite_biases
from arch.registry.wrappers import with_text_model
from convert.arrays import Scratch
from convert.containers.jsonfile import read_object
from convert.containers.safetensors_file import saving_library
from convert.containers.stored import StoredTensor, WeightFile
from convert.errors import InputError
from convert.remarks import Remarks
from convert.sources.adapters import ADAPTER_CONFIG, holds_an_adapter, open_base, without_lora_layers
from convert.sources.formats import assemble
from convert.sources.formats.settings import read_settings
from convert.sources.locate import open_store
from convert.sources.shards import join_ranks, named_weights, read_ranks, read_tensors
from convert.sources.store import Store
from convert.sources.weights import Weight, restored, shapes_of


@dataclass(frozen=True)
class Checkpoint:
    store: Store
    config: dict[str, Any]
    config_remarks: tuple[Remark, ...] = ()  # from translating params.json, say
    mistral_format: bool = False  # whether Mistral's own files outrank those for transformers
    params: dict[str, Any] | None = None  # Mistral's params.json, if the config was made from that
    former_name: str | None = None  # under which a release was begun
    adapter: Store | None = None  # the source's own adapter. `store` is the same, or else the base that this names.

    @property
    def source(self) -> Store:
        """What the user named."""
        return self.adapter or self.store

    @property
    def name(self) -> str:
        """What to name the model after."""
        return self.former_name or self.source.model_id

    @property
    def config_name(self) -> str:
        return "params.json" if self.params else "config.json"

    @property
    def describes_a_tower(self) -> bool:
        return isinstance(self.params.get("vision_encoder") if self.params else self.config.get("vision_config"), dict)

    @property
    def has_supported_tower(self) -> bool:
        if not self.describes_a_tower:
            return False
        from arch.towers import tower_type  # here, since most checkpoints have no tower

        return bool(self.params or tower_type(self.config))

    def read_weights(
        self,
        remarks: Remarks,
        family: Family[DecoderConfig] | None,
        *,
        tensor_parallel: bool = False,
        tower_advice: str = "",
    ) -> tuple[dict[str, Weight], tuple[WeightFile, ...]]:
        """The text model's weights under their plain names, and the files that hold them.

        Given the family, they are also arranged as transformers saves them.
        """
        if tensor_parallel:
            ranks, files = read_ranks(self.store, remarks, mistral_format=self.mistral_format)
        else:
            stored, files = read_tensors(self.store, remarks, mistral_format=self.mistral_format)
            ranks = [stored]
        is_wrapped = "text_config" in self.config and not draft_method(self.config)  # a draft has no other modality
        names = plain_names(dict.fromkeys(chain(*ranks)), is_wrapped=is_wrapped)
        if others := names.other_modalities:
            note = f"left out {len(others):,} tensors (vision and other non-text parts), such as {min(others)}"
            remarks.note(f"{note}; {tower_advice}" if tower_advice else note)
        if self.store.has(ADAPTER_CONFIG) and not any(".layers." in name for name in names.stored):
            raise _without_base(self.store.folder, "the weights beside it have no layers.")
        is_mistral = mistral.has_mistral_names(names.stored.values())
        stored_names = names.stored
        if is_mistral:
            stored_names = {mistral.transformers_name(plain): name for plain, name in stored_names.items()}

        settings = read_settings(self.config, self.store.folder)
        assembled = []
        for rank in ranks:
            tensors = {plain: rank[name] for plain, name in stored_names.items() if name in rank}
            tensors = without_lora_layers(self._without_tied_copy(tensors, family), remarks)
            assembled.append(assemble(tensors, settings, remarks))
        if family is None:
            return assembled[0], files
        weights = join_ranks(assembled, family) if tensor_parallel else assembled[0]
        if repackers := family.restore(shapes_of(weights)):
            weights = restored(weights, repackers)
        if is_mistral:
            return restored(weights, mistral.restore(shapes_of(weights), family.config.head_size)), files
        return _from_mlx(weights, family, remarks), files

    def fits_its_config(self) -> bool:
        """Whether the config converts and, where the weights can be read, describes them."""
        try:
            family, _ = load_family_despite_biases(self.config)
            with suppress(InputError):
                weights, _ = self.read_weights(Remarks(quiet=True), family)
                bind(family, shapes_of(weights))
        except ArchError:
            return False
        return True

    def _without_tied_copy(
        self, tensors: dict[str, StoredTensor], family: Family[DecoderConfig] | None
    ) -> dict[str, StoredTensor]:
        head, embedding = tensors.get("lm_head.weight"), tensors.get("model.embed_tokens.weight")
        is_tied = family.config.tie_word_embeddings if family else self.config.get("tie_word_embeddings", True)
        if is_tied and head and embedding and head.is_alias_of(embedding):
            return {name: tensor for name, tensor in tensors.items() if tensor is not head}
        return tensors


def open_checkpoint(
    source: str | Path,
    *,
    revision: str | None = None,
    remote: bool = False,
    headers_only: bool = False,
    mistral_format: bool = False,
) -> Checkpoint:
    """A folder, or a Hub id. With `remote` or `headers_only`, a Hub model's weights are not downloaded.

    As in transformers, an adapter that the source holds is part of the model.
    """
    store = open_store(source, revision, remote=remote, headers_only=headers_only)
    if not store.has(ADAPTER_CONFIG):
        return _open(store, source, mistral_format)
    holds_a_model = _holds_a_model(store)
    base = store
    # Given a Hub id, transformers prefers the named base to the repository's own weights, which are often merged.
    if not holds_a_model or not store.is_local:
        try:
            base = open_base(store, remote=remote, headers_only=headers_only)
            if not _holds_a_model(base):
                raise InputError(f"{base.model_id} lacks a config or weights.")
        except InputError as error:
            if not holds_a_model:
                raise _without_base(source, str(error)) from None
            base = store
    if holds_a_model and base.model_id == store.model_id:  # which stays at the revision that was asked for
        base = store
    checkpoint = _open(base, source if base is store else base.model_id, mistral_format)
    return replace(checkpoint, adapter=store if holds_an_adapter(store) else None)


def _open(store: Store, source: str | Path, mistral_format: bool) -> Checkpoint:
    has_config, has_params = store.has("config.json"), store.has("params.json")
    if mistral_format and not has_params:
        raise InputError(f"{source} has no params.json. Download it, or leave out --mistral-format.")
    if has_params and (mistral_format or not has_config):
        params = read_object(store.folder / "params.json")
        config, remarks = config_from_params(params)
        return Checkpoint(store, config, tuple(remarks), mistral_format, params)
    if not has_config:
        raise InputError(f"{source} has no config.json. Give the folder that holds the model's config and weights.")
    return _with_fitting_model_type(_with_text_model(Checkpoint(store, read_object(store.folder / "config.json"))))


def _with_text_model(checkpoint: Checkpoint) -> Checkpoint:
    """A wrapper's text model is put under `text_config` and given a name, which is where all else looks for it."""

    def read_inventory() -> Inventory:
        with suppress(InputError):  # a job that needs the weights will say what is wrong with them
            weights, _ = checkpoint.read_weights(Remarks(quiet=True), None)
            return shapes_of(weights)
        return {}

    config, remarks = with_text_model(checkpoint.config, read_inventory)
    return replace(checkpoint, config=config, config_remarks=tuple(remarks))


def _with_fitting_model_type(checkpoint: Checkpoint) -> Checkpoint:
    """Where the class and model_type disagree, model_type decides as in transformers, unless only the class fits."""
    by_class = config_by_class(checkpoint.config)
    if by_class is None or checkpoint.fits_its_config():
        return checkpoint
    warning = Remark(
        f"model_type is {checkpoint.config['model_type']!r:.100}, but the config and the weights fit only the class in "
        "architectures; the file follows the class, where transformers would follow model_type"
    )
    other = replace(checkpoint, config=dict(by_class), config_remarks=(warning,))
    return other if other.fits_its_config() else checkpoint


def _without_base(source: str | Path, reason: str) -> InputError:
    return InputError(
        f"{source} is a LoRA adapter ({ADAPTER_CONFIG}) that cannot be put on its base model: {reason} "
        "Give the base model as the source and the adapter's folder with --lora, or use lora2gguf."
    )


def _holds_a_model(store: Store) -> bool:
    has_weights = any(re.match(r"(pytorch_model|model|consolidated)[-.]", name) for name in store.names())
    return (store.has("config.json") or store.has("params.json")) and bool(has_weights or named_weights(store))


def _from_mlx(weights: Mapping[str, Weight], family: Family[DecoderConfig], remarks: Remarks) -> dict[str, Weight]:
    """The weights as transformers would save them. Those that MLX has not touched stay as they are."""
    shapes = shapes_of(weights)
    repackers = dict(mlx.restore(shapes))
    if repackers:
        remarks.note(f"{len(repackers):,} tensors, such as {min(repackers)}, are restored from MLX's layout")
    if mlx.may_hide_shifted_norms(shapes) and _are_norms_shifted(weights, remarks):
        repackers |= mlx.unshifted_norms(shapes)
    biases, warnings = mlx.dropped_routing_biases(family.model_types, shapes)
    remarks.add(warnings)
    return restored(weights, {**repackers, **biases})


def _are_norms_shifted(weights: Mapping[str, Weight], remarks: Remarks) -> bool:
    """For a checkpoint that may be only half way back from MLX. transformers stores these norms around 0."""
    norm = weights[mlx.FIRST_NORM]
    is_mlx_file = norm.stored.file.name.endswith(".safetensors") and saving_library(norm.stored.file) == "mlx"
    has_mlx_names = norm.stored.name.startswith("language_model.model.") or any(
        ".switch_mlp." in name for name in weights
    )
    if not (is_mlx_file or has_mlx_names) or not _lies_around_one(norm):
        return False
    signs = "the checkpoint has passed through MLX, which adds 1 to the norms, but its conv1d is not in MLX's layout"
    if is_mlx_file:
        remarks.warn(f"{signs}; the norms lie around 1, so that 1 is taken off: check the model's answers")
    else:
        remarks.warn(f"{signs}; if the norms still have that 1, the file is garbage: convert MLX's own files")
    return is_mlx_file


def _lies_around_one(norm: Weight) -> bool:
    norm.check()
    return 0 not in norm.shape and bool(norm.f32_rows(0, 1, Scratch()).mean() > 0.5)
