"""The names of an adapter's modules, whatever wrapped the model that it was trained on."""

import re

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

# torch.compile, FSDP and activation checkpointing put these anywhere in a name.
_TRAINING_WRAPPERS = re.compile(r"(?<![^.])_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
# PEFT, DDP, TRL and multimodal classes put these before a name, in any order and any number of times.
_PREFIXES = re.compile(r"((base_model|pretrained_model|language_model|text_model|model|module)\.)*")
_TOWER = re.compile(r"vision|visual|audio|image|video|projector|aligner|patch_merger")
# Not `score`: an adapter with that was trained to classify, and is refused.
_VALUE_HEADS = ("v_head", "value_head", "reward_head", "critic_head")


def without_training_wrappers(name: str) -> str:
    return _TRAINING_WRAPPERS.sub("", name)


def split_prefix(name: str) -> tuple[str, str]:
    """What leads to the text model, and the name within it, such as `layers.0.mlp` or `lm_head`."""
    name = without_training_wrappers(name)
    inner = _PREFIXES.sub("", name, count=1)
    return name.removesuffix(inner), inner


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
