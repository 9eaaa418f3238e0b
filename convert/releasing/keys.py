"""The name, metadata, template and overrides that a release keeps from run to run."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gguf import GGUFValue, Keys

from convert.chat.problems import stop_problems, template_problems, tokens_of
from convert.containers.gguf_packing import pack_entries
from convert.containers.jsonfile import read_object
from convert.model import general
from convert.model.edits import changed_keys, warn_of_templates
from convert.model.model import Model, TypedKeys, plain_keys
from convert.releasing.manifest import Changes, KeyChange, Manifest
from convert.remarks import Remarks
from convert.specs import KeySpec
from tokenizer.chat_templates import read_template_override
from tokenizer.special_tokens import model_name_problem

# These describe a file's types and splits, and not the model.
_OF_THE_FILE = ("general.file_type", "general.quantization_version", "general.tensor_extra.", "quantize.", "split.")
_WITHOUT_EFFECT_ON_LOGITS = (
    *("general.", "quantize.", Keys.Tokenizer.CHAT_TEMPLATE),
    *(Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID, Keys.Tokenizer.PAD_ID),
)


def changes_of(spec: KeySpec) -> Changes:
    general.overrides_of(spec)  # for its refusals, which name the file
    return collect_changes(
        spec.model_name,
        read_object(spec.metadata) if isinstance(spec.metadata, Path) else spec.metadata or {},
        read_template_override(spec.chat_template) if spec.chat_template else {},
        dict(spec.override_kv),
        spec.remove_key,
    )


def collect_changes(
    model_name: str | None,
    metadata: Mapping[str, Any],
    chat_template: Mapping[str, str],
    override_kv: Mapping[str, Any],
    remove_key: Iterable[str],
) -> Changes:
    """Where several options speak of one key, the one that a conversion applies last counts."""
    removals = {key: KeyChange(option="remove_key") for key in remove_key}
    changes = {key: KeyChange(option="metadata", value=value) for key, value in metadata.items() if value is not None}
    if model_name:
        changes[Keys.General.NAME] = KeyChange(option="model_name", value=model_name)
    if chat_template:
        changes[Keys.Tokenizer.CHAT_TEMPLATE] = KeyChange(option="chat_template", value=dict(chat_template))
    overrides = {key: KeyChange(option="override_kv", value=value) for key, value in override_kv.items()}
    return followed_by(removals | changes, overrides)


def followed_by(first: Changes, second: Changes) -> Changes:
    """A key that is removed and then set may have another type than before."""
    removed = {key for key, change in first.items() if change.option in ("remove_key", "retype")}
    retyped = {key: each.value for key, each in second.items() if key in removed and each.option == "override_kv"}
    return first | second | {key: KeyChange(option="retype", value=value) for key, value in retyped.items()}


def merge_changes(manifest: Manifest, given: Changes, *, is_edit: bool, as_edits: bool) -> None:
    """Add a command's changes to the release's, and mark the types that lack them.

    A `release` command may be older than an `edit`, so what it merely repeats does not undo that.
    """
    before = manifest.changes
    new = {key: change for key, change in given.items() if before.get(key) != change}
    if not is_edit:
        new = {key: change for key, change in new.items() if manifest.keys.get(key) != change}
    after = followed_by(before, new)
    for key in new:
        manifest.edits.pop(key, None)
        (manifest.edits if as_edits else manifest.keys)[key] = after[key]
    for records, is_projector in ((manifest.types, False), (manifest.projectors, True)):
        for record in records.values():
            record.has_old_keys |= any(_concerns(key, is_projector=is_projector) for key in new)


def key_spec(changes: Changes, scratch: Path, *, is_projector: bool = False) -> KeySpec:
    """The options for the changes that concern a text model, or a projector. A template gets a file in `scratch`."""

    def of(*options: str) -> dict[str, Any]:
        own = (key for key in changes if _concerns(key, is_projector=is_projector))
        return {key: changes[key].value for key in own if changes[key].option in options}

    path = None
    for templates in of("chat_template").values():
        contents = json.dumps({"chat_template": templates})
        path = scratch / f"template-{hashlib.sha256(contents.encode()).hexdigest()[:8]}.json"
        path.write_text(contents)
    return KeySpec(
        model_name=of("model_name").get(Keys.General.NAME),
        metadata=of("metadata") or None,
        chat_template=path,
        override_kv=tuple(of("override_kv", "retype").items()),
        remove_key=tuple(of("remove_key", "retype")),
    )


def _concerns(key: str, *, is_projector: bool) -> bool:
    return key.startswith("general.") or key.startswith("clip.") == is_projector


def keys_digest(model: Model, warning_count: int) -> str:
    """A change in a config shows in the keys, or else in a warning."""
    return hashlib.sha256(b"".join([*pack_entries(model.typed_keys), b"%d" % warning_count])).hexdigest()


def with_keys_of(model: Model, file_keys: TypedKeys) -> dict[str, GGUFValue]:
    """What a file of this model should hold, given what it holds now."""

    def is_the_files(key: str) -> bool:
        return key.startswith(_OF_THE_FILE) and key not in model.pinned_keys

    keys = {key: typed for key, typed in model.typed_keys.items() if not is_the_files(key)}
    keys |= {key: typed for key, typed in file_keys.items() if is_the_files(key)}
    return {key: keys[key] for key in (*model.typed_keys, *file_keys) if key in keys}


def gives_the_same_logits(old: TypedKeys, new: TypedKeys) -> bool:
    # Some names change how llama.cpp tokenises.
    both = map(plain_keys, (old, new))
    odd = {bool(model_name_problem(str(keys.get(Keys.General.NAME)), tokens_of(keys))) for keys in both}
    return len(odd) == 1 and all(map(is_without_effect_on_logits, changed_keys(old, new)))


def is_without_effect_on_logits(key: str) -> bool:
    return key.startswith(_WITHOUT_EFFECT_ON_LOGITS)


def updated_warnings(warnings: Iterable[str], old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Those about the template and the stop tokens follow the keys, since an edit may end them."""
    ended = set(_chat_warnings(old))
    return list(dict.fromkeys([*(warning for warning in warnings if warning not in ended), *_chat_warnings(new)]))


def _chat_warnings(keys: Mapping[str, Any]) -> list[str]:
    remarks = Remarks(quiet=True)
    warn_of_templates(template_problems(keys), remarks)
    return [*remarks.warnings, *stop_problems(keys)] if tokens_of(keys) else []
