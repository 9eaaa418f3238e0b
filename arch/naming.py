"""The text model's tensors under their plain names, whatever has wrapped the model."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import takewhile

from arch.errors import ArchError

# Heads that reinforcement learning and speculative decoding add beside the model. No logit depends on them.
EXTRA_HEAD = r"(v_head|value_head|reward_head|critic_head|score|medusa_heads?)\..*"

# torch.compile, FSDP and activation checkpointing put the first anywhere in a name, and PEFT the second.
_TRAINING_WRAPPERS = re.compile(r"(?<![^.])_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
_PEFT_WRAPPERS = re.compile(r"(?<![^.])(base_layer|modules_to_save\.[^.]+)\.")
# Savers repeat, drop and reorder these at the start of a name.
_OUTER_MODULES = (
    *("model", "language_model", "llm", "text_model", "base_model", "pretrained_model", "module"),
    *("backbone", "transformer"),
)
_EMBEDDING = "embed_tokens.weight"
_TOWER = re.compile(
    r"(visual|vision_\w+|audio_\w+|embed_(vision|audio)|multi_modal_projector|mm_projector"
    r"|vit_large_projector|patch_merger|patch_merge_mlp|pre_mm_projector_norm)\."
)
_DECODER = ("layers.", "embed_tokens.", "norm.")
_BESIDE_DECODER = re.compile(rf"(lm_head|mtp)\..*|{EXTRA_HEAD}")


@dataclass(frozen=True)
class PlainNames:
    stored: dict[str, str]  # by plain name
    other_modalities: list[str]


def plain_names(names: Collection[str]) -> PlainNames:
    """Name tensors as a text-only model saves them: `model.layers.0...` and `lm_head.weight`."""
    cleaned = {name: without_wrappers(name) for name in names}
    prefix = _common_prefix([name for name in cleaned.values() if not _may_lie_outside(name)])
    cleaned = {stored: name.removeprefix(prefix) for stored, name in cleaned.items()}
    own_path, other_roots = _embedding_paths(cleaned.values())
    parted = {stored: outer_and_inner(name, own_path) for stored, name in cleaned.items()}
    is_multimodal = any("language_model." in outer for outer, _ in parted.values())
    is_bare = any(not outer and inner.startswith("layers.") for outer, inner in parted.values())

    stored_by_name: dict[str, str] = {}
    other_modalities = []
    for stored, (outer, inner) in parted.items():
        is_text = inner.startswith(_DECODER) or _BESIDE_DECODER.fullmatch(inner) or "language_model." in outer
        if _TOWER.match(inner) or (is_multimodal and not is_text) or cleaned[stored].startswith(other_roots):
            other_modalities.append(stored)
            continue
        if "language_model." in outer:  # transformers saves Kimi K2.5's decoder with the word for its tower's layers
            inner = re.sub(r"^blocks\.", "layers.", inner)
        is_in_decoder = outer or is_bare or inner.startswith(_DECODER)
        plain = f"model.{inner}" if is_in_decoder and not _BESIDE_DECODER.fullmatch(inner) else inner
        if stored_by_name.setdefault(plain, stored) != stored:
            raise ArchError(f"{stored_by_name[plain]} and {stored} are both {plain}. Remove the stale one.")
    return PlainNames(stored_by_name, other_modalities)


def without_wrappers(name: str) -> str:
    name = without_training_wrappers(name)
    # Of two LoRA layers on one module, only the depth of `base_layer` tells which is which.
    return name if ".lora_" in name else _PEFT_WRAPPERS.sub("", name)


def _embedding_paths(names: Collection[str]) -> tuple[str, tuple[str, ...]]:
    """What leads to the embedding, whatever it is called, and the roots of other models, such as PPO's critic."""
    paths = [name.removesuffix(_EMBEDDING) for name in names if f".{name}".endswith(f".{_EMBEDDING}")]
    paths = [path for path in paths if not re.search(r"(?<![^.])(layers|mtp)\.", path) and not _TOWER.search(path)]
    if len(paths) < 2:
        return next(iter(paths), ""), ()
    roots = {path: f"{path.partition('.')[0]}." for path in paths}
    with_head = {f"{name.partition('.')[0]}." for name in names if name.endswith(".lm_head.weight")}
    own = [path for path in paths if roots[path] in with_head]
    return (own[0], tuple(roots[path] for path in paths if path not in own)) if len(own) == 1 else ("", ())


def without_training_wrappers(name: str) -> str:
    return _TRAINING_WRAPPERS.sub("", name)


def outer_and_inner(name: str, path: str = "") -> tuple[str, str]:
    """What leads to a model, and the name within it, such as `layers.0.mlp` or `lm_head`.

    The modules of `path` are known to lead to it, besides the usual ones.
    """
    *modules, _ = name.split(".")
    known = path.split(".")
    outer = "".join(f"{each}." for each in takewhile(lambda each: each in _OUTER_MODULES or each in known, modules))
    return outer, name.removeprefix(outer)


def _may_lie_outside(name: str) -> bool:
    """Whether a tensor is of a kind that need not share the prefix of the model's own."""
    _, inner = outer_and_inner(name)
    return bool(re.fullmatch(EXTRA_HEAD, inner))


def _common_prefix(names: Collection[str]) -> str:
    """The modules that all names lie in, down to the decoder. What the first and last in order share, all share."""
    first, last = (pick(names, default="").split(".")[:-1] for pick in (min, max))
    shared = takewhile(lambda pair: pair[0] == pair[1] != "layers", zip(first, last, strict=False))
    return "".join(f"{module}." for module, _ in shared)
