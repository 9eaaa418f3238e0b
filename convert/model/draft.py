"""A draft model beside its target, which gives it a tokenizer and the sizes that it must fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.base.output import Output, Role
from arch.drafts import DSPARK, draft_method
from arch.drafts.choice import module_draft, standalone_draft
from arch.drafts.draft import Draft, DraftConfig, named_target
from arch.errors import ArchError
from arch.matching.binding import Mtp
from arch.registry.choice import load_family_despite_biases
from convert.arrays import Array, Scratch
from convert.errors import InputError, UsageError
from convert.model.index_tables import check_token_ids
from convert.sources.checkpoint import Checkpoint, open_checkpoint
from convert.sources.weights import Weight, WrappedWeight
from convert.specs import ModelSpec

_MASK_EMBEDDING = "mask_embedding.pt"


@dataclass(frozen=True)
class Pairing:
    """A draft's family, and the checkpoint that it drafts for."""

    family: Draft[DraftConfig]
    target: Checkpoint  # whose weights are never read
    label: str  # which begins the file's name, so that llama.cpp does not take it for a model

    def with_token_ids(self, weights: Mapping[str, Weight], outputs: Sequence[Output]) -> dict[str, Weight]:
        """The weights, with the table of a reduced vocabulary (`d2t`) as llama.cpp wants it."""
        changed = dict(weights)
        for output in outputs:
            if output.role is Role.TOKEN_IDS:
                name = output.repacker.sources()[0].name
                table = _TokenIds(weights[name].stored, weights[name])
                check_token_ids(table.stored.name, table.rows(0, 1, Scratch()), self.family.config.vocab_size)
                changed[name] = table
        return changed


def pair_with_target(checkpoint: Checkpoint, spec: ModelSpec) -> Pairing:
    """For a checkpoint that is a draft, or that is given a target or --dspark."""
    if spec.lora or checkpoint.adapter or spec.mtp is not Mtp.OMIT:
        raise UsageError("a draft model takes no adapter, --mtp or --keep-mtp. Leave those out.")
    if method := draft_method(checkpoint.config):
        return _standalone(checkpoint, method, spec.target_model_dir)
    if not spec.dspark:
        raise UsageError(
            f"--target-model-dir is for a draft model, and {checkpoint.name} is none. Leave it out, or give the draft "
            "as the first argument and the model that it drafts for to this option. For a DSpark module within a "
            "model, add --dspark."
        )
    model, _ = load_family_despite_biases(checkpoint.config)
    target, its_family = _open_target(spec.target_model_dir) if spec.target_model_dir else (checkpoint, model)
    return Pairing(module_draft(model, its_family), target, DSPARK.lower())


def _standalone(checkpoint: Checkpoint, method: str, target_source: str | Path | None) -> Pairing:
    if target_source is None:
        named = named_target(checkpoint.config)
        raise UsageError(
            f"{checkpoint.name} is a draft model ({method}), which needs the config and tokenizer of the model that "
            "it drafts for. Give that model's folder or Hub id to hf2gguf or verify with --target-model-dir"
            + (f"; the draft's config names {named!r:.200}." if named else ".")
        )
    if checkpoint.store.has(_MASK_EMBEDDING):
        raise InputError(
            f"{checkpoint.name} has {_MASK_EMBEDDING}, which replaces one row of the target's embedding, and the "
            "target's weights are not read. Save the whole embedding with that row as the draft's "
            "embed_tokens.weight, and remove the file."
        )
    target, its_family = _open_target(target_source)
    family = standalone_draft(checkpoint.config, method, its_family)
    return Pairing(family, target, method.split()[0].replace("-", "").lower())


def _open_target(source: str | Path) -> tuple[Checkpoint, Family[DecoderConfig]]:
    try:
        target = open_checkpoint(source, headers_only=True)
        return target, load_family_despite_biases(target.config)[0]
    except (ArchError, InputError) as error:
        raise InputError(f"--target-model-dir {source}: {error}") from None


class _TokenIds(WrappedWeight):
    """A checkpoint stores how far each token's id is from its row in the head, and llama.cpp wants the id."""

    def rows(self, start: int, stop: int, scratch: Scratch) -> Array:
        distances = self.base.rows(start, stop, scratch)
        ids: Array = distances + np.arange(distances.shape[-1], dtype=np.int64)
        return ids
