"""A change of a GGUF file's keys, which leaves its tensors as they are."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from gguf import GGUFValue

from arch.runtimes.gguf_keys import type_name
from convert.containers.gguf_file import SPLIT_KEYS, GgufFile
from convert.containers.gguf_model import ModelFiles, read_file_with_keys
from convert.containers.gguf_packing import json_value
from convert.errors import UsageError, public_errors
from convert.fileio import user_path
from convert.model.edits import changed_keys, edited_keys
from convert.model.model import TypedKeys
from convert.partial import discard_partial, holds_work, partial_folder
from convert.pipeline.conversion import Conversion
from convert.plan.build import copy_permissions, plan_edit
from convert.releasing.build import Build
from convert.releasing.folder import release_that_lists, require_release
from convert.remarks import Remarks
from convert.specs import EditKeywords, KeySpec, takes_options
from convert.threads import OnProgress


@dataclass(frozen=True)
class KeyChange:
    """None stands for a key that is absent."""

    key: str
    old: Any
    new: Any
    old_type: str | None
    new_type: str | None


@dataclass(frozen=True)
class Edit:
    path: Path  # the file that holds the keys, or the folder of a release
    changes: tuple[KeyChange, ...]
    written: bool  # false in a dry run, and if nothing changes
    dry_run: bool
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    paths: tuple[Path, ...] = ()  # the files whose keys change


@takes_options
def edit(
    path: str | Path,
    *,
    dry_run: bool = False,
    threads: int | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[EditKeywords],
) -> Edit:
    """Change the keys of a GGUF model, given any one of its files, or of every model in the folder of a release.

    An old file stays until the new one is whole.
    """
    conversion = Conversion.of(options, threads, progress)
    spec, remarks = conversion.request.keys, conversion.remarks
    if spec == KeySpec():
        raise UsageError(
            "no change is asked for. Give --chat-template, --model-name, --metadata, --override-kv or --remove-key."
        )
    with public_errors():
        if user_path(path).is_dir():
            return _edit_folder(conversion, user_path(path).absolute(), dry_run=dry_run)
        file = read_file_with_keys(user_path(path))
        new = _new_keys(file, spec, remarks)
        changes = _changes(file.typed_keys, new)
        remarks.refuse_if_strict()
        if changes:
            plan = plan_edit(file, new, remarks)
            if folder := release_that_lists(file.file.path):
                remarks.note(
                    f"this file belongs to the release in {folder}, and will no longer match its checksum; "
                    "`edit` on the folder changes every type and keeps the checksums true"
                )
            if not dry_run:
                with conversion.writing([plan]) as (staging,):
                    copy_permissions(file.file.path, staging.finish()[0])
        elif not dry_run and not holds_work(partial_folder(file.file.path.resolve())):
            discard_partial(file.file.path.resolve())
    written = bool(changes) and not dry_run
    paths = (file.file.path,) if changes else ()
    return Edit(file.file.path, changes, written, dry_run, tuple(remarks.warnings), tuple(remarks.notes), paths)


def _new_keys(file: GgufFile, spec: KeySpec, remarks: Remarks) -> TypedKeys:
    if problem := ModelFiles((file,)).layout_problem:
        remarks.note(f"an edit leaves the tensors as they are: {problem}")
    stale = SPLIT_KEYS if file.has_stale_split_keys else ()
    keys = {key: typed for key, typed in file.typed_keys.items() if key not in stale}
    spec = replace(spec, remove_key=tuple(key for key in spec.remove_key if key not in stale))
    return edited_keys(keys, spec, remarks)


def _edit_folder(conversion: Conversion, folder: Path, *, dry_run: bool) -> Edit:
    remarks = conversion.remarks
    edits = Build(conversion, require_release(folder), dry_run=dry_run).edit()
    by_key: dict[str, KeyChange] = {}
    for old, new in edits:
        for change in _changes(old.typed_keys, new):
            by_key.setdefault(change.key, change)
    paths = tuple(old.file.path for old, _ in edits)
    written = bool(edits) and not dry_run
    return Edit(folder, tuple(by_key.values()), written, dry_run, tuple(remarks.warnings), tuple(remarks.notes), paths)


def _changes(old: TypedKeys, new: TypedKeys) -> tuple[KeyChange, ...]:
    return tuple(_change(key, old.get(key), new.get(key)) for key in changed_keys(old, new))


def _change(key: str, old: GGUFValue | None, new: GGUFValue | None) -> KeyChange:
    old_type, new_type = (type_name(each) if each else None for each in (old, new))
    return KeyChange(key, json_value(old), json_value(new), old_type, new_type)
