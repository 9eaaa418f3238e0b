"""`edit` on a release's folder: the same change in every type, with the checksums kept true."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convert.containers.gguf_file import GgufFile
from convert.containers.gguf_model import read_file_with_keys
from convert.errors import InputError
from convert.jobs.converting import Conversion
from convert.model.edits import TypedKeys, changed_keys, edited_keys
from convert.plan.editing import copy_permissions, plan_edit
from convert.publishing.key_changes import as_spec, changes_of, chat_warnings, keys_of_release, part_for
from convert.publishing.manifest import (
    FileRecord,
    Manifest,
    TypeRecord,
    absent_files,
    damaged_files,
    read_release,
    save_manifest,
    sha256_of,
)
from convert.publishing.side_files import SUMS, checksums, write_side_files
from convert.remarks import Remarks
from convert.targets import TARGETS, Description
from convert.targets.modelfile import modelfile_for
from convert.write.partial_folder import write_if_changed
from convert.write.writer import thread_count


@dataclass(frozen=True)
class FileEdit:
    record: TypeRecord
    file: GgufFile  # the type's first, which holds its keys
    keys: TypedKeys
    warnings: list[str]  # the record's, afterwards

    @property
    def changes_keys(self) -> bool:
        return bool(changed_keys(self.file.typed_keys, self.keys))


def edit_release(conversion: Conversion, folder: Path, *, dry_run: bool) -> list[FileEdit]:
    """Every file is checked before any is written. A stopped edit is finished by the same command."""
    manifest = read_release(folder)
    remarks = conversion.remarks
    changes = changes_of(conversion.request.keys)
    manifest.keys = keys_of_release(manifest, folder)
    if manifest.edits[-1:] != [changes]:
        manifest.edits.append(changes)
    present = [record for record in manifest.records if not absent_files(record.files[:1], folder)]
    if not present:
        raise InputError(f"none of the files of {folder} is there, so the edit cannot be checked. Download one again.")
    edits = [_plan(record, manifest, folder, conversion) for record in present]
    for record in manifest.records:
        if record not in present:
            path = record.files[0].path
            remarks.note(f"{path} is not in the folder, so it keeps its keys until it is made or edited again")
    remarks.refuse_if_strict()
    if dry_run:
        return edits

    manifest.title = changes.new_name or manifest.name
    for edit in edits:
        if edit.changes_keys:
            _write(edit, manifest, folder, conversion)
        edit.record.edit_count, edit.record.warnings = len(manifest.edits), edit.warnings
        _write_modelfile(edit, remarks)
    write_side_files(manifest, None, folder, remarks)
    return edits


def _plan(record: TypeRecord, manifest: Manifest, folder: Path, conversion: Conversion) -> FileEdit:
    if damaged_files(record.files[:1], folder, thread_count(conversion.threads)):
        raise InputError(
            f"{folder / record.files[0].path} has changed since it was made, and a new checksum would hide that. "
            "Make it again with `release`."
        )
    file = read_file_with_keys(folder / record.files[0].path)
    is_projector = any(record is each for each in manifest.projectors.values())
    keys, own = dict(file.typed_keys), Remarks(quiet=True)
    for changes in manifest.edits[record.edit_count :]:
        with as_spec(part_for(changes, is_projector=is_projector)) as spec:
            keys = edited_keys(keys, spec, own)
    conversion.remarks.take_over(own)
    if is_projector:  # its record has the text model's warnings too
        ended = set(chat_warnings(read_file_with_keys(_text_file(manifest, folder) or file.file.path).keys))
    else:
        ended = set(chat_warnings(file.keys)) - set(chat_warnings(_values(keys)))
    warnings = [warning for warning in dict.fromkeys(record.warnings + own.warnings) if warning not in ended]
    return FileEdit(record, file, keys, warnings)


def _text_file(manifest: Manifest, folder: Path) -> Path | None:
    paths = (folder / record.files[0].path for record in manifest.types.values())
    return next(filter(Path.exists, paths), None)


def _write(edit: FileEdit, manifest: Manifest, folder: Path, conversion: Conversion) -> None:
    record, plan = edit.record, plan_edit(edit.file, edit.keys, conversion.remarks)
    with conversion.writing([plan]) as (staging,):
        (part,) = staging.finish()
        copy_permissions(edit.file.file.path, part)
        record.edited_file = FileRecord(path=record.files[0].path, size=plan.size, sha256=sha256_of(part))
        save_manifest(manifest, folder)
    record.files[0], record.edited_file = record.edited_file, None
    record.edit_count, record.warnings = len(manifest.edits), edit.warnings
    save_manifest(manifest, folder)
    write_if_changed(folder / SUMS, checksums(manifest))


def _write_modelfile(edit: FileEdit, remarks: Remarks) -> None:
    keys, target = _values(edit.keys), TARGETS.get(str(edit.record.options.get("target")))
    tokenizer = {key: value for key, value in keys.items() if key.startswith("tokenizer.")}
    description = Description(str(keys.get("general.architecture")), keys, tokenizer)
    if target and (settings := target.modelfile_settings(description, remarks)) is not None:
        write_if_changed(*modelfile_for(edit.file.file.path, settings))


def _values(keys: TypedKeys) -> dict[str, Any]:
    return {key: typed.value for key, typed in keys.items()}
