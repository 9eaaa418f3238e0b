"""The text model's tensors under their plain names, whatever has wrapped the model."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from itertools import filterfalse

from arch.errors import ArchError

# Heads that reinforcement learning and speculative decoding add beside the model. No logit depends on them.
EXTRA_HEAD = r"(v_head|value_head|reward_head|critic_head|score|medusa_heads?)\..*"

# torch.compile, FSDP, NeMo and activation checkpointing put the first anywhere in a name, and PEFT the second.
_TRAINING_WRAPPERS = re.compile(r"(?<![^.])_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module|fp32_params)\.")
_PEFT_WRAPPERS = re.compile(r"(?<![^.])(base_layer|modules_to_save\.[^.]+)\.")
# Savers repeat, drop and reorder these at the start of a name.
_PLAIN_MODULES = ("model", "base_model", "pretrained_model", "module", "backbone", "transformer")
_OUTER_MODULES = (*_PLAIN_MODULES, "language_model", "llm", "text_model")
_EXPERTS = ".experts."
_EMBEDDING = "embed_tokens.weight"
_OTHER_EMBEDDING = re.compile(r"(.*\.|)((word_|tok_)?embeddings?|wte)\.weight")  # towers have these too
_TOWER = re.compile(
    r"(visual|vit|vision_\w+|audio_\w+|speech_\w+|embed_(vision|audio)|multi_modal_projector|mm_projector"
    r"|vit_large_projector|patch_merger|patch_merge_mlp|pre_mm_projector_norm)\."
)
_TOWERS_LAYERS = ("blocks.", "encoder.layers.")
_DECODER = ("layers.", "embed_tokens.", "norm.")
_BESIDE_DECODER = re.compile(rf"(lm_head|mtp)\..*|{EXTRA_HEAD}")


@dataclass(frozen=True)
class PlainNames:
    stored: dict[str, str]  # by plain name
    other_modalities: list[str]


def plain_names(names: Collection[str], *, is_wrapped: bool = False) -> PlainNames:
    """Name tensors as a text-only model saves them: `model.layers.0...` and `lm_head.weight`.

    `is_wrapped` says that the config is a multimodal wrapper's, which the names alone may not show.
    """
    # Hundreds of thousands of experts' names differ only in how they end, so the first of each module speaks for all.
    firsts: dict[str, str] = {}
    first_of = []
    for name in names:
        module, _, ending = name.partition(_EXPERTS)
        first_of.append(firsts.setdefault(module, name) if _is_plain_ending(ending) else name)
    plain_of = _text_model_names(dict.fromkeys(first_of), is_wrapped)
    renamings = {first: _renaming(first, plain) for first, plain in plain_of.items() if plain is not None}

    stored_by_name: dict[str, str] = {}
    other_modalities = []
    for stored, first in zip(names, first_of, strict=True):
        if first not in renamings:
            other_modalities.append(stored)
            continue
        length, start = renamings[first]
        plain = start + stored[length:]
        if stored_by_name.setdefault(plain, stored) != stored:
            raise ArchError(f"{stored_by_name[plain]} and {stored} are both {plain}. Remove the stale one.")
    return PlainNames(stored_by_name, other_modalities)


def _renaming(stored: str, plain: str) -> tuple[int, str]:
    """How much of the stored name is replaced, and by what. The ending of an expert's name stays."""
    ending = stored.partition(_EXPERTS)[2]
    kept = ending if _is_plain_ending(ending) else ""
    return len(stored) - len(kept), plain.removesuffix(kept)


@lru_cache(maxsize=2**14)
def _is_plain_ending(ending: str) -> bool:
    """Whether it names a tensor of one expert, with nothing that a wrapper has added."""
    return bool(re.fullmatch(r"\d+\.(w\d|[a-z]+_proj)\.\w+", ending))


def _text_model_names(names: Collection[str], is_wrapped: bool) -> dict[str, str | None]:
    """None stands for a tensor that is no part of the text model."""
    cleaned = {name: without_wrappers(name) for name in names}
    lies_outside = re.compile(_outer_modules("").pattern + EXTRA_HEAD).fullmatch  # it need not share the prefix
    prefix = _common_prefix(list(filterfalse(lies_outside, cleaned.values())))
    cleaned = {stored: name.removeprefix(prefix) for stored, name in cleaned.items()}
    own_path, other_roots = _embedding_paths(cleaned.values())
    parted = {stored: outer_and_inner(name, own_path) for stored, name in cleaned.items()}
    # A wrapper holds its text model in a module of its own, and what lies beside that module is for other modalities.
    holders = [module for module in own_path.split(".")[:-1] if module not in _PLAIN_MODULES]
    holder = f"{holders[-1] if holders else 'language_model'}."
    is_multimodal = any(holder in outer for outer, _ in parted.values())
    is_bare = any(not outer and inner.startswith("layers.") for outer, inner in parted.values())

    plain_of: dict[str, str | None] = {}
    for stored, (outer, inner) in parted.items():
        is_text = inner.startswith(_DECODER) or _BESIDE_DECODER.fullmatch(inner) or holder in outer
        # Where the text model is simply `model`, only the wrapper's other modules lie outside that.
        may_be_other = is_multimodal or (is_wrapped and not is_bare and not outer)
        if _TOWER.match(inner) or (may_be_other and not is_text) or cleaned[stored].startswith(other_roots):
            plain_of[stored] = None
            continue
        # transformers saves some decoders, such as Kimi K2.5's, with the words for their towers' layers.
        if "language_model." in outer and inner.startswith(_TOWERS_LAYERS):
            inner = re.sub(r"blocks|encoder\.layers", "layers", inner, count=1)
        is_in_decoder = outer or is_bare or inner.startswith(_DECODER)
        plain_of[stored] = f"model.{inner}" if is_in_decoder and not _BESIDE_DECODER.fullmatch(inner) else inner
    return plain_of


def without_wrappers(name: str) -> str:
    name = without_training_wrappers(name)
    # Of two LoRA layers on one module, only the depth of `base_layer` tells which is which.
    return name if ".lora_" in name else _PEFT_WRAPPERS.sub("", name)


def _embedding_paths(names: Collection[str]) -> tuple[str, tuple[str, ...]]:
    """What leads to the embedding, whatever it is called, and the roots of other models, such as PPO's critic."""
    paths = [name.removesuffix(_EMBEDDING) for name in names if name.endswith(_EMBEDDING)]
    paths = [path for path in paths if not path or path.endswith(".")]
    others = (found[1] for found in map(_OTHER_EMBEDDING.fullmatch, names) if found)
    paths += [path for path in others if any(name.startswith((f"{path}layers.", f"{path}blocks.")) for name in names)]
    paths = [path for path in paths if not re.search(r"(?<![^.])(layers|mtp)\.", path) and not _TOWER.search(path)]
    if len(paths) < 2:
        return next(iter(paths), ""), ()
    roots = {path: f"{path.partition('.')[0]}." for path in paths}
    with_head = {f"{name.partition('.')[0]}." for name in names if name.endswith(".lm_head.weight")}
    own = [path for path in paths if roots[path] in with_head]
    if len(own) != 1:
        return "", ()
    return own[0], tuple(roots[path] for path in paths if path not in own)


def without_training_wrappers(name: str) -> str:
    return _TRAINING_WRAPPERS.sub("", name)


def outer_and_inner(name: str, path: str = "") -> tuple[str, str]:
    """What leads to a model, and the name within it, such as `layers.0.mlp` or `lm_head`.

    The modules of `path` are known to lead to it, besides the usual ones.
    """
    found = _outer_modules(path).match(name)
    length = found.end() if found else 0
    return name[:length], name[length:]


@lru_cache(maxsize=16)
def _outer_modules(path: str) -> re.Pattern[str]:
    modules = "|".join(map(re.escape, (*_OUTER_MODULES, *path.split("."))))
    return re.compile(rf"(?:(?:{modules})\.)*+")


def _common_prefix(names: Collection[str]) -> str:
    """The modules that all names lie in, down to the decoder. What the first and last in order share, all share."""
    first = min(names, default="").split(".")[:-1]
    last = max(names, default="").split(".")[:-1]
    prefix = ""
    for module, other in zip(first, last, strict=False):
        if module != other or module == "layers":
            break
        prefix += f"{module}."
    return prefix
