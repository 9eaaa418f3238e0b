"""The plan for a GGUF file with other keys, and the same tensors."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from convert.containers.gguf_file import GgufFile
from convert.containers.gguf_packing import pack_entries
from convert.errors import InputError, UsageError
from convert.model.edits import TypedKeys
from convert.model.gguf import weights_of
from convert.plan.plan import Plan
from convert.plan.retyping import copied
from convert.plan.splits import planned_file
from convert.remarks import Remarks

# The Hub's cache, Ollama and git-annex name a file after the hash of its contents.
_HASH_NAME = re.compile(r"(sha256[-:]|SHA256E?-s\d+--)?[0-9a-f]{40,}")


def plan_edit(file: GgufFile, keys: TypedKeys, remarks: Remarks) -> Plan:
    if file.trailing_size:
        raise InputError(
            f"{file.file.name} has {file.trailing_size:,} bytes after its tensors, which an edit would lose. "
            "Write a new file with gguf2gguf and --outfile, which takes the same options."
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
        raise UsageError(
            f"{path} is a cache's file, named after its contents. Write a new one with gguf2gguf and --outfile."
        )
    remarks.note(f"{path} is a link into a cache, so a file takes the link's place and the cache's own is left alone")
    return path


def copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    with suppress(AttributeError, OSError):  # only root may give a file away, and Windows has no such call
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    with suppress(PermissionError):  # as on FAT and some network mounts, where all files have one mode
        shutil.copymode(old, new)
