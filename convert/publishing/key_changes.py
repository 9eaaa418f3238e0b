"""The name, metadata and template that a release keeps from run to run."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

from gguf import Keys

from convert.chat.problems import stop_problems, template_problems
from convert.containers.gguf_model import read_file_with_keys
from convert.containers.jsonfile import read_object
from convert.fileio import scratch_folder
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
    with scratch_folder() as folder:
        template = Path(folder, "release-template.json")
        template.write_text(json.dumps({"chat_template": changes.chat_template}))
        yield KeySpec(
            model_name=changes.model_name,
            metadata=changes.metadata or None,
            chat_template=template if changes.chat_template else None,
            override_kv=tuple(changes.override_kv.items()),
            remove_key=tuple(changes.remove_key),
        )


def part_for(changes: KeyChanges, *, is_projector: bool) -> KeyChanges:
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
    given = _without_what_edits_did(given, edits)
    is_new_name = given.model_name not in (None, earlier.model_name)
    is_new_template = given.chat_template not in ({}, earlier.chat_template)
    new_metadata = {key for key, value in given.metadata.items() if earlier.metadata.get(key) != value}
    new_keys = {key for key, value in given.override_kv.items() if earlier.override_kv.get(key) != value}
    new_keys |= set(given.remove_key) - set(earlier.remove_key)

    def without_the_new(old: KeyChanges) -> KeyChanges:
        return KeyChanges(
            model_name=None if is_new_name else old.model_name,
            metadata={key: value for key, value in old.metadata.items() if key not in new_metadata},
            chat_template={} if is_new_template else old.chat_template,
            override_kv={key: value for key, value in old.override_kv.items() if key not in new_keys},
            remove_key=[key for key in old.remove_key if key not in new_keys],
        )

    return _combined(without_the_new(earlier), given), list(map(without_the_new, edits))


def _without_what_edits_did(given: KeyChanges, edits: list[KeyChanges]) -> KeyChanges:
    """A publisher may add to the `release` command what `edit` was given. That asks for nothing new."""
    done = reduce(_combined, edits, KeyChanges())
    set_again = done.override_kv.keys() - given.override_kv.keys()
    return KeyChanges(
        model_name=None if given.model_name == done.model_name else given.model_name,
        metadata={key: value for key, value in given.metadata.items() if (key, value) not in done.metadata.items()},
        chat_template={} if given.chat_template == done.chat_template else given.chat_template,
        override_kv={key: value for key, value in given.override_kv.items() if done.override_kv.get(key) != value},
        remove_key=[key for key in given.remove_key if key not in done.remove_key or key in set_again],
    )


def _combined(first: KeyChanges, second: KeyChanges) -> KeyChanges:
    """The changes of both. Where they disagree, the second decides."""
    still_set = {key: value for key, value in first.override_kv.items() if key not in second.remove_key}
    return KeyChanges(
        model_name=second.model_name or first.model_name,
        metadata=first.metadata | second.metadata,
        chat_template=second.chat_template or first.chat_template,
        override_kv=still_set | second.override_kv,
        remove_key=list(dict.fromkeys(first.remove_key + second.remove_key)),
    )


def keys_of_release(manifest: Manifest, folder: Path) -> KeyChanges:
    """Release 0.1.0 recorded only the paths of a template and of metadata, so those are read from a GGUF file."""
    if manifest.keys:
        return manifest.keys
    present = [record for record in manifest.types.values() if not absent_files(record.files[:1], folder)]
    options = present[-1].options if present else manifest.options
    metadata, template = (Path(str(options.get(key) or "")) for key in ("metadata", "chat_template"))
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
