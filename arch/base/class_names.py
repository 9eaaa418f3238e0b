"""What a class name in config.json tells: the model class inside it, its head, and whose code it is."""

import re
from collections.abc import Mapping
from typing import Any

_HEADS = ("ForCausalLM", "ForConditionalGeneration", "ModelLM")
# Training libraries save the name of the class that they wrapped or derived from the model's.
_WRAPPING = re.compile(r"^(FSDP\d?|DDP|Peft|Unsloth|Liger|Compiled|Sharded|Patched)+|WithValueHead$")
_HEADLESS = re.compile(r"(Text)?Model$")
_ANY_MODEL = re.compile(
    r"(Auto)?Model(ForCausalLM)?|OptimizedModule|(FullySharded|Distributed)?DataParallel|DeepSpeedEngine"
)
_OTHER_HEAD = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]|Classif|Reward")


def class_names(config: Mapping[str, Any]) -> list[str]:
    listed = config.get("architectures") or []
    return [str(name) for name in (listed if isinstance(listed, list) else [listed])]


def meant_names(name: str) -> list[str]:
    """The model classes that a wrapper's name, or a name without its head, may stand for."""
    inner = _WRAPPING.sub("", name)
    stem = _HEADLESS.sub("", inner)
    for ending in (*_HEADS, "Text"):
        stem = stem.removesuffix(ending)
    return [stem + head for head in _HEADS] if stem != inner else [inner]


def fits_any_model(name: str) -> bool:
    """Whether this is a wrapper's name that says nothing about the model inside, such as PeftModel."""
    return bool(_ANY_MODEL.fullmatch(_WRAPPING.sub("", name)))


def generates_text(name: str) -> bool:
    return _WRAPPING.sub("", name).endswith(_HEADS)


def has_other_head(name: str) -> bool:
    return bool(_OTHER_HEAD.search(name))


def own_class(config: Mapping[str, Any]) -> str | None:
    """The class that transformers takes from the checkpoint's own code, if it may."""
    classes = config.get("auto_map")
    if not isinstance(classes, Mapping):
        return None
    reference = classes.get("AutoModelForCausalLM") or classes.get("AutoModel")
    return str(reference).rpartition(".")[2] if reference else None
