"""The name, metadata and template that a release keeps from run to run."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gguf import Keys

from convert.chat.problems import stop_problems, template_problems
from convert.containers.gguf_model import read_file_with_keys
from convert.containers.jsonfile import read_object
from convert.model import general
from convert.model.edits import warn_of_templates
from convert.publishing.manifest import KeyChanges, Manifest, absent_files
from convert.remarks import Remarks
from convert.specs import KeySpec
from tokenizer.chat_templates import read_template_override


def changes_of(spec: KeySpec) -> KeyChanges:
    general.overrides_of(spec)  # for its refusals, which name the file
    return KeyChanges(
        model_name=spec.model_name,
        metadata=read_object(spec.metadata) if isinstance(spec.metadata, Path) else dict(spec.metadata or {}),
        chat_template=read_template_override(spec.chat_template) if spec.chat_template else {},
        override_kv=dict(spec.override_kv),
        remove_key=list(spec.remove_key),
    )


@contextmanager
def as_spec(changes: KeyChanges) -> Iterator[KeySpec]:
    """Its template is a file that lasts until the block ends."""
    with tempfile.TemporaryDirectory(prefix="moe2gguf-") as folder:
        template = Path(folder, "release-template.json")
        template.write_text(json.dumps({"chat_template": changes.chat_template}))
        yield KeySpec(
            model_name=changes.model_name,
            metadata=changes.metadata or None,
            chat_template=template if changes.chat_template else None,
            override_kv=tuple(changes.override_kv.items()),
            remove_key=tuple(changes.remove_key),
        )


def for_projector(changes: KeyChanges, *, is_projector: bool) -> KeyChanges:
    """The part of an edit that concerns a projector, or else a text model."""

    def concerns(key: str) -> bool:
        return key.startswith("general.") or key.startswith("clip.") == is_projector

    return KeyChanges(
        model_name=changes.model_name,
        metadata=changes.metadata,
        chat_template={} if is_projector else changes.chat_template,
        override_kv={key: value for key, value in changes.override_kv.items() if concerns(key)},
        remove_key=list(filter(concerns, changes.remove_key)),
    )


def continued(earlier: KeyChanges, edits: list[KeyChanges], given: KeyChanges) -> tuple[KeyChanges, list[KeyChanges]]:
    """What a run converts with, and the edits that follow. What it sets to a new value outranks both."""
    set_before, removed_before = earlier.override_kv.items(), earlier.remove_key
    new_keys = {key for key, value in given.override_kv.items() if (key, value) not in set_before}
    new_keys |= {key for key in given.remove_key if key not in removed_before}
    new_metadata = {key for key, value in given.metadata.items() if earlier.metadata.get(key) != value}

    def without_the_new(old: KeyChanges) -> KeyChanges:
        return KeyChanges(
            model_name=old.model_name if given.model_name in (None, earlier.model_name) else None,
            metadata={key: value for key, value in old.metadata.items() if key not in new_metadata},
            chat_template=old.chat_template if given.chat_template in ({}, earlier.chat_template) else {},
            override_kv={key: value for key, value in old.override_kv.items() if key not in new_keys},
            remove_key=[key for key in old.remove_key if key not in new_keys],
        )

    def is_restated(edit: KeyChanges) -> bool:
        return edit != KeyChanges() and edit == given

    if edits and is_restated(edits[-1]):  # the command now has what `edit` was given, so nothing is new
        return earlier, edits
    kept = without_the_new(earlier)
    keys = KeyChanges(
        model_name=given.model_name or kept.model_name,
        metadata=kept.metadata | given.metadata,
        chat_template=given.chat_template or kept.chat_template,
        override_kv=kept.override_kv | given.override_kv,
        remove_key=list(dict.fromkeys(kept.remove_key + given.remove_key)),
    )
    return keys, list(map(without_the_new, edits))


def keys_of_release(manifest: Manifest, folder: Path) -> KeyChanges:
    """Release 0.1.0 recorded only the paths of a template and of metadata, so those are read from a GGUF file."""
    if manifest.keys:
        return manifest.keys
    present = [record for record in manifest.types.values() if not absent_files(record.files[:1], folder)]
    options = present[-1].options if present else manifest.options
    metadata, template = (Path(options.get(key) or "") for key in ("metadata", "chat_template"))
    keys: Mapping[str, Any] = {}
    if present and (metadata.name or template.name):
        keys = read_file_with_keys(folder / present[-1].files[0].path).keys
    changes = KeyChanges(model_name=options.get("model_name"))
    if metadata.name:
        changes.metadata = read_object(metadata) if metadata.is_file() else general.settable_keys(keys)
    if template.name:
        changes.chat_template = _templates_in(keys) or (read_template_override(template) if template.is_file() else {})
    return changes


def _templates_in(keys: Mapping[str, Any]) -> dict[str, str]:
    prefix = Keys.Tokenizer.CHAT_TEMPLATE
    texts = {key: text for key, text in keys.items() if key.startswith(prefix) and isinstance(text, str)}
    return {key.removeprefix(prefix).lstrip(".") or "default": text for key, text in texts.items()}


def chat_warnings(keys: Mapping[str, Any]) -> list[str]:
    """Those that an edit of the template or the stop tokens may end."""
    remarks = Remarks(quiet=True)
    warn_of_templates(template_problems(keys), remarks)
    return [*remarks.warnings, *stop_problems(keys)]
