"""The names of an adapter's modules, whatever wrapped the model that it was trained on."""

import re

from arch.matching.naming import outer_and_inner, without_training_wrappers

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_TOWER = re.compile(r"vision|visual|audio|image|video|projector|aligner|patch_merge")
_PATH_TO_DECODER = re.compile(r"(.*?)(?<![^.])(layers\.\d|embed_tokens\b|lm_head\b)")
# Not `score`: an adapter with that was trained to classify, and is refused.
_VALUE_HEADS = ("v_head", "value_head", "reward_head", "critic_head")


def split_prefix(name: str) -> tuple[str, str]:
    """What leads to the text model, and the name within it."""
    name = without_training_wrappers(name)
    path = _PATH_TO_DECODER.match(name)
    is_to_text = path and not _TOWER.search(path[1]) and "mtp" not in path[1]
    return outer_and_inner(name, path[1] if path and is_to_text else "")


def plain_name(name: str) -> str:
    """As a text-only model has it: `model.layers.0...` or `lm_head.weight`."""
    inner = split_prefix(name)[1]
    return inner if inner.partition(".")[0] == "lm_head" else f"model.{inner}"


def part_beside_the_text_model(name: str) -> str | None:
    """What the name belongs to, if that is something which no GGUF file of ours holds."""
    outermost = split_prefix(name)[1].partition(".")[0]
    if outermost in _VALUE_HEADS:
        return "a value head"
    return "vision and other non-text parts" if _TOWER.search(outermost) else None
