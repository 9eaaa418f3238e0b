"""A change of a GGUF file's keys, which leaves its tensors as they are."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGUFValue

from convert.containers.gguf_file import GgufFile
from convert.containers.gguf_model import read_file_with_keys
from convert.containers.gguf_packing import pack_entries
from convert.containers.gguf_values import json_value, type_name
from convert.errors import InputError, UsageError, public_errors
from convert.fileio import user_path
from convert.jobs.converting import Conversion
from convert.model.edits import TypedKeys, changed_keys, edited_keys
from convert.model.gguf_weights import weights_of
from convert.plan.plan import Plan
from convert.plan.retyping import copied
from convert.plan.splits import planned_file
from convert.remarks import Remarks
from convert.specs import KeySpec, RunSpec
from convert.write.writer import OnProgress

# The Hub's cache, Ollama and git-annex name a file after the hash of its contents.
_HASH_NAME = re.compile(r"(sha256[-:]|SHA256E?-s\d+--)?[0-9a-f]{40,}")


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
    path: Path  # the file that holds the keys
    changes: tuple[KeyChange, ...]
    written: bool  # false in a dry run, and if nothing changes
    dry_run: bool
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


def edit(
    path: str | Path,
    *,
    dry_run: bool = False,
    threads: int | None = None,
    progress: OnProgress | None = None,
    **options: Any,
) -> Edit:
    """Change the keys of a GGUF model, given any one of its files. The old file stays until the new one is whole.

    `options` are the command's other flags, with underscores for dashes.
    """
    conversion = Conversion.of(options, threads, progress, (KeySpec, RunSpec))
    spec, remarks = conversion.request.keys, conversion.remarks
    if spec == KeySpec():
        raise UsageError(
            "no change is asked for. Give --chat-template, --model-name, --metadata, --override-kv or --remove-key."
        )
    with public_errors():
        file = read_file_with_keys(user_path(path))
        old, new = file.typed_keys, edited_keys(file.typed_keys, spec, remarks)
        changes = tuple(_change(key, old.get(key), new.get(key)) for key in changed_keys(old, new))
        remarks.refuse_if_strict()
        if changes:
            plan = _plan(file, new, remarks)
            if not dry_run:
                with conversion.writing([plan]) as (staging,):
                    _copy_permissions(file.file.path, staging.finish()[0])
    written = bool(changes) and not dry_run
    return Edit(file.file.path, changes, written, dry_run, tuple(remarks.warnings), tuple(remarks.notes))


def _change(key: str, old: GGUFValue | None, new: GGUFValue | None) -> KeyChange:
    old_type, new_type = (type_name(each) if each else None for each in (old, new))
    return KeyChange(key, json_value(old), json_value(new), old_type, new_type)


def _plan(file: GgufFile, keys: TypedKeys, remarks: Remarks) -> Plan:
    if file.trailing_size:
        raise InputError(
            f"{file.file.name} has {file.trailing_size:,} bytes after its tensors, which an edit would lose. "
            "Write a new file with gguf2gguf, which takes the same options."
        )
    path = _file_to_replace(file.file.path, remarks)
    weights = weights_of({tensor.name: tensor for tensor in file.tensors}, own_scales=())
    tensors = [copied(weight) for weight in weights.values()]
    planned = planned_file(path, pack_entries(keys), tensors, file.alignment)
    return Plan(path, (planned,), weights, (file.file,), file.file.stamp)


def _file_to_replace(path: Path, remarks: Remarks) -> Path:
    """A link's target, unless that is shared through a cache, where its name vouches for its contents."""
    target = path.resolve()
    if not _HASH_NAME.match(target.name):
        if target.stat().st_nlink > 1:
            remarks.note(f"the other hard links to {path} keep the old keys")
        return target
    if not path.is_symlink():
        raise UsageError(f"{path} is a cache's file, named after its contents. Write a new one with gguf2gguf.")
    remarks.note(f"{path} is a link into a cache, so a file takes the link's place and the cache's own is left alone")
    return path


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    with suppress(AttributeError, OSError):  # only root may give a file away, and Windows has no such call
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    with suppress(PermissionError):  # as on FAT and some network mounts, where all files have one mode
        shutil.copymode(old, new)
