"""Remarks on RoPE keys that transformers passes over, and so the file too.

Such a key draws a warning where its author can only have meant it to count, and a note otherwise.
"""

from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from arch.base.config import DecoderConfig, RopeSection
from arch.base.output import Remark

_SECTIONS = ("rope_parameters", "rope_scaling")
_BASICS = ("rope_theta", "partial_rotary_factor")
_NESTED = ("main", "compress", "sliding_attention", "full_attention")
# Those of images change nothing for text, and Mistral repeats the context length.
_HARMLESS = ("rope_type", "type", "mrope_section", "mrope_interleaved", "max_position_embeddings")
_STRETCH = ("factor", "original_max_position_embeddings")
_KEYS_BY_KIND = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "proportional": ("factor",),
    "yarn": (*_STRETCH, "attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate"),
    "longrope": (*_STRETCH, "attention_factor", "short_factor", "long_factor"),
    "llama3": (*_STRETCH, "low_freq_factor", "high_freq_factor"),
}
# Nobody writes these without meaning them to count, so they draw a warning where they have no effect.
_DELIBERATE = ("factor", "llama_4_scaling_beta", *_NESTED)
_IGNORED = "transformers ignores it, and so does the file"


def _given(section: RopeSection) -> dict[str, Any]:
    return section.model_dump(exclude_unset=True, exclude_none=True)


def section_remarks(key: str, section: RopeSection, also_read: Collection[str] = ()) -> Iterator[Remark]:
    """Remarks on keys that are unknown, or that this kind of scaling does not read."""
    given = _given(section)
    if section.rope_type and given.get("type", section.rope_type) not in (section.rope_type, "mrope"):
        yield Remark(
            f"{key}.type is {section.type:.40}, but its rope_type is {section.rope_type}, which transformers and the "
            "file follow. Make them agree."
        )
    read = {*_HARMLESS, *_BASICS, *_KEYS_BY_KIND.get(section.kind, ()), *also_read}
    for name, value in given.items():
        if name in read or (name, value) == ("factor", 1):
            continue
        if name in RopeSection.model_fields:
            text = f"{key}.{name} has no effect on this model with rope_type {section.kind}: {_IGNORED}"
            yield Remark(text, is_warning=bool(value) and name in _DELIBERATE)
        else:
            yield _unknown(f"{key}.", name, RopeSection.model_fields.keys() - given.keys())


def outer_remarks(key: str, sections: RopeSection, kinds: Collection[str]) -> Iterator[Remark]:
    """Remarks on keys beside the sections of each kind of layer, which nothing reads."""
    for name, value in _given(sections).items():
        if name not in kinds and value != "default":
            yield Remark(f"{key}.{name:.60} is outside {' and '.join(kinds)}: {_IGNORED}. Move it into one of them.")


def stray_keys(config: DecoderConfig) -> Iterator[Remark]:
    """Remarks on keys of the config itself that look like RoPE's."""
    for name, value in (config.model_extra or {}).items():
        if value and name.startswith(("rope", "rotary", "partial_rot")):
            yield _unknown("", name, (*_SECTIONS, *_BASICS))


def _unknown(prefix: str, name: str, known: Collection[str]) -> Remark:
    text = f"{prefix}{name:.60} is not a key of this model: {_IGNORED}"
    if meant := get_close_matches(name[:60], known, n=1, cutoff=0.8):
        return Remark(f"{text}. If {meant[0]} is meant, correct it.")
    return Remark(text, is_warning=False)


def overruled(config: DecoderConfig, name: str, key: str, used: float) -> Iterator[Remark]:
    """Remarks on a key of the config itself, where the section `key` has decided for the value `used`."""
    value = getattr(config, name)
    if name in config.model_fields_set and value not in (None, used):
        # transformers may save a class's default beside the section.
        is_leftover = name == "partial_rotary_factor" and value == type(config).model_fields[name].default
        text = f"{name} is {value:g}, but transformers and the file take {used:g} from {key}. Set it there."
        yield Remark(text, is_warning=not is_leftover)


def hidden_keys(config: DecoderConfig, used: Mapping[str, float]) -> Iterator[Remark]:
    """Remarks on rope_parameters, all of which a rope_scaling replaces. `used` has what keys fell back on."""
    older, newer = config.rope_scaling, config.rope_parameters
    if not (older and older.model_fields_set and newer and "rope_parameters" in config.model_fields_set):
        return
    in_force = older.model_dump() | dict(used)
    given = _given(newer).keys() - _HARMLESS
    changed = [name for name, value in newer.model_dump().items() if name in given and value != in_force.get(name)]
    # The keys of one kind of scaling mean nothing to another.
    kept = (*_BASICS, *_NESTED, "llama_4_scaling_beta", *_KEYS_BY_KIND.get(older.kind, ()))
    if lost := [name for name in changed if name in kept and name not in older.model_fields_set]:
        yield Remark(
            f"rope_scaling hides all of rope_parameters, so transformers and the file lose its {', '.join(lost)}. "
            "Move the keys of rope_scaling into rope_parameters."
        )
    elif changed or newer.kind not in ("default", older.kind):
        names = ", ".join(changed) or "rope_type"
        yield Remark(f"rope_scaling replaces rope_parameters and its {names:.200}", is_warning=False)


def misplaced_keys(wrapper: Mapping[str, Any], text: Mapping[str, Any]) -> Iterator[Remark]:
    """Remarks on keys of a multimodal wrapper that say something else than its text model's."""
    inner = {"rope_type": "default", **_flattened(text)}
    for key in (*_SECTIONS, *_BASICS, "max_position_embeddings"):
        if any(value != inner.get(name) for name, value in _flattened({key: wrapper.get(key)}).items()):
            remark = f"{key} is outside text_config: {_IGNORED}. Move it into text_config."
            yield Remark(remark, is_warning=key != "max_position_embeddings")


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of a config and of its RoPE sections together."""
    flat = {name: value for name, value in config.items() if name not in _SECTIONS}
    for section in map(config.get, _SECTIONS):
        flat |= section if isinstance(section, Mapping) else {}
    if "type" in flat:
        flat.setdefault("rope_type", flat.pop("type"))
    return {name: value for name, value in flat.items() if value is not None}
