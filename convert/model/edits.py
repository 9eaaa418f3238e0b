"""The user's changes to a model's keys, and what they may break."""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from gguf import GGUFValue, Keys
from gguf import GGUFValueType as Kind

from arch.runtimes.gguf_keys import describes_shapes, expected_type, is_needed, is_structural, key_problems, type_name
from convert.chat.problems import is_token_id_key, stop_problems, template_problems, tokens_of
from convert.containers.gguf_packing import NUMBER_FORMATS, pack_entry, typed_keys
from convert.errors import UsageError
from convert.model import general
from convert.model.model import LoadedModel, TypedKeys, plain_keys
from convert.remarks import Remarks
from convert.specs import KeySpec
from convert.specs.values import TYPE_WORDS, Scalar
from tokenizer.chat_templates import read_template_override, template_keys
from tokenizer.special_tokens import model_name_problem

_INTEGERS = (Kind.UINT32, Kind.INT32, Kind.UINT64, Kind.INT64, Kind.UINT8, Kind.INT8, Kind.UINT16, Kind.INT16)
_FLOATS = (Kind.FLOAT32, Kind.FLOAT64)
# The types that can hold a value. A new key gets the first, or for an integer the first in which it fits.
_KINDS = {bool: (Kind.BOOL,), int: (*_INTEGERS, *_FLOATS), float: _FLOATS, str: (Kind.STRING,)}
_TEMPLATE = Keys.Tokenizer.CHAT_TEMPLATE


def with_edits(loaded: LoadedModel, spec: KeySpec, remarks: Remarks) -> LoadedModel:
    keys = edited_keys(loaded.model.typed_keys, spec, remarks)
    pinned = frozenset((*loaded.model.pinned_keys, *spec.remove_key, *dict(spec.override_kv)))
    return replace(loaded, model=replace(loaded.model, typed_keys=keys, pinned_keys=pinned))


def edited_keys(keys: TypedKeys, spec: KeySpec, remarks: Remarks) -> dict[str, GGUFValue]:
    """Keys are removed first, and --override-kv comes last. A key that stays keeps its place."""
    architecture = str(keys[Keys.General.ARCHITECTURE].value) if Keys.General.ARCHITECTURE in keys else ""
    edited = dict(keys)
    for key in spec.remove_key:
        edited.pop(key, None)
        if key not in keys:
            remarks.note(f"--remove-key {key}: there is no such key")
    _apply_general(edited, general.overrides_of(spec))
    if spec.chat_template:
        # llama.cpp would prefer a named template, such as `tool_use`, to the new one.
        edited = {key: typed for key, typed in edited.items() if not key.startswith(_TEMPLATE)}
        edited |= typed_keys(template_keys(read_template_override(spec.chat_template)))
    for key, value in spec.override_kv:
        edited[key] = _typed_override(key, value, edited.get(key), expected_type(architecture, key))
    edited = {key: edited[key] for key in (*keys, *edited) if key in edited}
    _check_edits(architecture, keys, edited, remarks)
    return edited


def _check_edits(architecture: str, keys: TypedKeys, edited: TypedKeys, remarks: Remarks) -> None:
    """Refuse or warn of the problems that the edits bring, and not of those that the keys had before."""
    changed = changed_keys(keys, edited)
    for key in changed:
        _check_change(architecture, key, keys.get(key), edited.get(key), remarks)
    if changed:
        known = set(key_problems(keys))
        for warning in key_problems(edited):
            if warning not in known:
                remarks.warn(warning)
    values = plain_keys(edited)
    name, tokens = str(values.get(Keys.General.NAME, "")), tokens_of(values)
    if Keys.General.NAME in changed and tokens and (problem := model_name_problem(name, tokens)):
        remarks.warn(problem)
    if any(key.startswith("tokenizer.") for key in changed):
        _check_tokenizer(plain_keys(keys), values, changed, remarks)


def changed_keys(old: TypedKeys, new: TypedKeys) -> list[str]:
    """The keys that are added, removed, or written as other bytes."""

    def packed(keys: TypedKeys, key: str) -> bytes | None:
        return pack_entry(key, keys[key]) if key in keys else None

    candidates = (key for key in {**old, **new} if old.get(key) is not new.get(key))
    return [key for key in candidates if packed(old, key) != packed(new, key)]


def warn_of_templates(problems: Iterable[str], remarks: Remarks) -> None:
    for problem in problems:
        remarks.warn(f"{problem}; chat will fail or go wrong, so give a sound one with --chat-template")


def _apply_general(keys: dict[str, GGUFValue], overrides: Mapping[str, Any]) -> None:
    """A field replaces all that the file has of it, such as each key of each base model."""
    for key in [key for key in keys if general.field_of(key) in overrides]:
        del keys[key]
    keys |= general.keys_of_overrides(overrides)


def _typed_override(key: str, value: Scalar, old: GGUFValue | None, expected: Kind | None) -> GGUFValue:
    """llama.cpp checks a key's exact type, so `int` and `float` take the width that the key needs or has."""
    usable = _KINDS[type(value)]
    given = f"--override-kv {key}={TYPE_WORDS[type(value)]}:{value!s:.60}"
    found = f"the key is {type_name(old)} in this model, and " if old else ""
    if expected == Kind.ARRAY:
        raise UsageError(f"{given}: {found}llama.cpp reads it as an array, which this option cannot set. Leave it out.")
    if expected is not None and expected not in usable:
        raise UsageError(f"{given}: {found}llama.cpp reads it as {expected.name}. Give a value of that type.")
    if old and (old.type == Kind.ARRAY or (expected is None and old.type not in usable)):
        raise UsageError(f"{given}: {found}its type would change. If that is meant, add --remove-key {key}.")
    if expected is not None:
        usable = (expected,)
    elif old:
        usable = (old.type,)
    elif type(value) is int:
        usable = _INTEGERS
    else:
        usable = usable[:1]
    for kind in usable:
        try:
            return GGUFValue(_as_stored(value, kind), kind)
        except (OverflowError, struct.error):
            continue
    raise UsageError(f"{given}: the value does not fit {usable[0].name}. Check its sign and size.")


def _as_stored(value: Scalar, kind: Kind) -> Any:
    if kind == Kind.STRING:
        return value
    return struct.unpack(NUMBER_FORMATS[kind], struct.pack(NUMBER_FORMATS[kind], value))[0]


def _check_change(architecture: str, key: str, old: GGUFValue | None, new: GGUFValue | None, remarks: Remarks) -> None:
    if is_structural(key):
        raise UsageError(
            f"{key} says how the file is laid out, so it cannot be set or removed. "
            + ("gguf2gguf merges or splits the files." if key.startswith("split.") else "Leave it as it is.")
        )
    is_tokenizer_list = old and old.type == Kind.ARRAY and key.startswith("tokenizer.")
    if is_needed(architecture, key) and old and (not new or is_tokenizer_list):
        raise UsageError(f"{key} cannot be removed, since llama.cpp does not load the model without it.")
    if old and new and old.type != new.type and new.type != expected_type(architecture, key):
        remarks.warn(f"{key} changes from {type_name(old)} to {type_name(new)}; llama.cpp may refuse that type")
    elif new and describes_shapes(architecture, key):
        remarks.warn(f"{key} describes the tensors; llama.cpp refuses the file unless they match its new value")
    elif not new and key.startswith((f"{architecture}.", "tokenizer.ggml.", "adapter.")):
        remarks.warn(f"without {key}, llama.cpp takes a default of its own or refuses the file")
    elif not new and key == _TEMPLATE:
        remarks.note("there is no chat template now, so llama.cpp will fall back on ChatML")


def _check_tokenizer(old: Mapping[str, Any], new: Mapping[str, Any], changed: list[str], remarks: Remarks) -> None:
    """Only what the changes bring about is reported."""
    count = len(tokens_of(new))
    for key in changed:
        if is_token_id_key(key) and count and new.get(key, 0) not in range(count):
            raise UsageError(f"{key} cannot be {new[key]}: the model has {count:,} tokens, counted from 0.")
    templates = [key for key in changed if key.startswith(_TEMPLATE) and key in new]
    if templates and _TEMPLATE not in new:
        remarks.warn("none of the chat templates is named 'default', so llama.cpp will use its own")
    if templates:
        warn_of_templates(template_problems(new), remarks)
    problems = list(stop_problems(new))
    is_chat_new = bool(templates and count)
    known = set(stop_problems(old)) if problems and not is_chat_new else set()
    for problem in problems:
        if problem not in known:
            remarks.warn(problem)
