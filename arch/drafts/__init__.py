"""Draft models for speculative decoding: EAGLE-3, DFlash and DSpark.

A draft reads the hidden states of a larger model, its target, and proposes the next tokens for that model to check.
This module only recognises drafts and their files, so that no other conversion imports the rest.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from arch.base.class_names import class_names
from arch.errors import ArchError

EAGLE3, DFLASH, DFLASH2, DSPARK = "EAGLE-3", "DFlash", "DFlash 2", "DSpark"
GGUF_ARCHITECTURES = ("eagle3", "dflash")

_CLASSES = {
    EAGLE3: ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3DraftModel", "Eagle3Speculator"),
    DFLASH: ("DFlashDraftModel", "DFlashSpeculator"),
    DFLASH2: ("DFlash2DraftModel",),
    DSPARK: ("Qwen3DSparkModel", "DSparkDraftModel", "DSparkSpeculator", "Lfm2DSparkDraftModel", "LingDSparkModel"),
}
DRAFT_CLASSES = {name: method for method, names in _CLASSES.items() for name in names}
_SPECULATORS_TYPES = {"eagle3": EAGLE3, "dflash": DFLASH, "dflash2": DFLASH2, "dspark": DSPARK}
# A vision model is called Eagle 3 too.
_ANY_DRAFT = re.compile(r"(Eagle3|DFlash|DSpark|LiLiCorr)(?!.*ForConditionalGeneration)")


def draft_method(config: Mapping[str, Any]) -> str | None:
    """Which kind of draft this is, or None for a model that runs by itself. Drafts of other kinds are refused."""
    name = next(iter(class_names(config)), "")
    if speculators_type := str(config.get("speculators_model_type") or ""):
        name = f"speculators_model_type {speculators_type}"
        method = _SPECULATORS_TYPES.get(speculators_type)
    elif name in ("LlamaForCausalLM", "") and config.get("draft_vocab_size"):  # as EAGLE-3's authors save theirs
        return EAGLE3
    elif _ANY_DRAFT.search(name):
        method = DRAFT_CLASSES.get(name)
    else:
        return None
    if method is None:
        raise ArchError(
            f"config.json: {name:.100} is a kind of draft model that is not supported. Those that are have Llama's "
            f"layer ({EAGLE3}) or Qwen3's ({DFLASH}, {DFLASH2} and {DSPARK})."
        )
    return method


def refuse_draft(config: Mapping[str, Any]) -> None:
    """Raise ArchError if this is a draft, for callers that need a model which runs by itself."""
    if method := draft_method(config):
        raise ArchError(
            f"config.json: this is a draft model ({method}), which runs only beside its target. Convert it with "
            "hf2gguf --target-model-dir TARGET, and verify it with that option too."
        )


def speculation_flags(keys: Mapping[str, Any], tensors: Collection[str]) -> list[str]:
    """The flags with which llama-server drives this file as a draft. Any other file has none."""
    architecture = keys.get("general.architecture")
    if architecture not in GGUF_ARCHITECTURES:
        return []
    if architecture == "eagle3":
        return ["--spec-type", "draft-eagle3"]
    is_dspark = "markov_w1.weight" in tensors
    if is_dspark:
        flags = ["--spec-type", "draft-dspark"]
    elif "selector_hidden.weight" in tensors:
        flags = ["--spec-type", "draft-dflash2"]
    else:
        flags = ["--spec-type", "draft-dflash"]
    if isinstance(block := keys.get("dflash.block_size"), int):  # or it would get a shorter block than in training
        predicts_at_anchor = is_dspark and keys.get("dflash.sample_from_anchor", True)
        flags += ["--spec-draft-n-max", str(block if predicts_at_anchor else block - 1)]
    return flags
