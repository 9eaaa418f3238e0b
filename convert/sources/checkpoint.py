"""A checkpoint: its config, and its weights by name."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from arch.config import DecoderConfig
from arch.family import Family
from arch.layouts import mistral
from arch.layouts.mistral_params import config_from_params
from arch.naming import plain_names
from arch.output import Remark
from convert.errors import InputError
from convert.remarks import Remarks
from convert.sources.formats import assemble
from convert.sources.formats.settings import read_settings
from convert.sources.jsonfile import read_object
from convert.sources.layouts import from_mistral, from_mlx
from convert.sources.locate import open_store
from convert.sources.lora_layers import without_lora_layers
from convert.sources.shards import read_ranks, read_tensors
from convert.sources.store import Store
from convert.sources.stored import StoredTensor, WeightFile
from convert.sources.tensor_parallel import join_ranks
from convert.sources.weights import Weight


@dataclass(frozen=True)
class Checkpoint:
    store: Store
    config: dict[str, Any]
    config_remarks: tuple[Remark, ...] = ()  # from translating params.json
    mistral_format: bool = False  # whether Mistral's own files outrank those for transformers

    def read_weights(
        self, remarks: Remarks, family: Family[DecoderConfig] | None, *, tensor_parallel: bool = False
    ) -> tuple[dict[str, Weight], tuple[WeightFile, ...]]:
        """The text model's weights under their plain names, and the files that hold them.

        Given the family, they are also arranged as transformers saves them.
        """
        if tensor_parallel:
            ranks, files = read_ranks(self.store, remarks, mistral_format=self.mistral_format)
        else:
            stored, files = read_tensors(self.store, remarks, mistral_format=self.mistral_format)
            ranks = [stored]
        names = plain_names({name: None for rank in ranks for name in rank})
        if others := names.other_modalities:
            remarks.note(f"left out {len(others):,} tensors (vision and other non-text parts), such as {min(others)}")
        if self.store.has("adapter_config.json") and not any(".layers." in name for name in names.stored):
            raise _is_an_adapter(self.store.folder)
        is_mistral = self._is_from_mistral() and mistral.has_mistral_names(names.stored)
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
        return from_mistral(weights, family) if is_mistral else from_mlx(weights, family, remarks), files

    def _is_from_mistral(self) -> bool:
        """Other publishers use some of Mistral's names, in families that list them."""
        return any(name == "params.json" or name.startswith("consolidated") for name in self.store.names())

    def _without_tied_copy(
        self, tensors: dict[str, StoredTensor], family: Family[DecoderConfig] | None
    ) -> dict[str, StoredTensor]:
        """A pickle lists a tied pair under both names."""
        head, embedding = tensors.get("lm_head.weight"), tensors.get("model.embed_tokens.weight")
        is_tied = family.config.tie_word_embeddings if family else self.config.get("tie_word_embeddings", True)
        if is_tied and head and embedding and replace(head, name=embedding.name) == embedding:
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
    """A folder, or a Hub id. With `remote` or `headers_only`, a Hub model's weights are not downloaded."""
    store = open_store(source, revision, remote=remote, headers_only=headers_only)
    has_config, has_params = store.has("config.json"), store.has("params.json")
    if store.has("adapter_config.json") and not ((has_config or has_params) and _has_model_weights(store)):
        raise _is_an_adapter(source)
    if mistral_format and not has_params:
        raise InputError(f"{source} has no params.json. Download it, or leave out --mistral-format.")
    if has_params and (mistral_format or not has_config):
        config, remarks = config_from_params(read_object(store.folder / "params.json"))
        return Checkpoint(store, config, tuple(remarks), mistral_format)
    if not has_config:
        raise InputError(f"{source} has no config.json. Give the folder that holds the model's config and weights.")
    return Checkpoint(store, read_object(store.folder / "config.json"))


def _is_an_adapter(source: str | Path) -> InputError:
    return InputError(
        f"{source} is a LoRA adapter (adapter_config.json), not a model. "
        "Convert its base model with --lora, or the adapter alone with lora2gguf."
    )


def _has_model_weights(store: Store) -> bool:
    return any(re.match(r"(pytorch_model|model|consolidated)[-.]", name) for name in store.names())
