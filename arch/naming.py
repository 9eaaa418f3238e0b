"""The text model's tensors under their plain names, whatever has wrapped the model."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import takewhile

from arch.errors import ArchError

# torch.compile, FSDP and activation checkpointing put these anywhere in a name.
_TRAINING_WRAPPERS = re.compile(r"(?<![^.])_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
_LANGUAGE_MODEL = re.compile(r"(model\.)?language_model\.")
_TEXT_MODEL = ("lm_head.", "mtp.", "model.layers.")


@dataclass(frozen=True)
class PlainNames:
    stored: dict[str, str]  # by plain name
    other_modalities: list[str]


def plain_names(names: Collection[str]) -> PlainNames:
    """Name tensors as a text-only model saves them: `model.layers.0...` and `lm_head.weight`."""
    cleaned = {name: _TRAINING_WRAPPERS.sub("", name) if "._" in f".{name}" else name for name in names}
    start = len(_common_prefix(cleaned.values()))
    text = {stored: name[start:] for stored, name in cleaned.items()}
    if any(map(_LANGUAGE_MODEL.match, text.values())):
        text = {
            stored: name[match.end() :] if match else name
            for stored, name in text.items()
            if (match := _LANGUAGE_MODEL.match(name)) or name.startswith(_TEXT_MODEL)
        }
    is_bare = any(name.startswith("layers.") for name in text.values())
    stored_by_name: dict[str, str] = {}
    for stored, name in text.items():
        plain = f"model.{name}" if is_bare and not name.startswith(_TEXT_MODEL) else name
        if stored_by_name.setdefault(plain, stored) != stored:
            raise ArchError(f"{stored_by_name[plain]} and {stored} are both {plain}. Remove the stale one.")
    return PlainNames(stored_by_name, [name for name in names if name not in text])


def _common_prefix(names: Collection[str]) -> str:
    """The modules that all names lie in. What the first and last in order share, all share."""
    first, last = (pick(names, default="").split(".")[:-1] for pick in (min, max))
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    return "".join(f"{module}." for module, _ in shared)
