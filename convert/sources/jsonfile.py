"""JSON from a checkpoint, read within limits that keep time and memory bounded."""

import json
from pathlib import Path
from typing import Any

from convert.errors import InputError

MAX_DEPTH = 64
MAX_CONFIG_BYTES = 16_000_000
MAX_CONFIG_VALUES = 1_000_000


def refuse_lfs_pointer(name: str, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download it again.")


def require_file(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a link to a missing file. Download it again, or copy the folder with `cp -L`.")
    if not path.exists():
        raise InputError(f"{path} is missing. Download it, or check the path.")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Put the real file there.")


def read_object(path: Path, max_bytes: int = MAX_CONFIG_BYTES, max_values: int = MAX_CONFIG_VALUES) -> dict[str, Any]:
    require_file(path)
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes. Check that it is the right file.")
    value = parse_object(path.read_bytes(), str(path), max_values)
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise _too_deep(str(path))
    return value


def parse_object(data: bytes, name: str, max_values: int) -> dict[str, Any]:
    refuse_lfs_pointer(name, data)
    # Counted on the bytes: parsing is what takes the memory.
    if sum(map(data.count, b",[{")) > max_values:
        raise InputError(f"{name} is past the limit of {max_values:,} JSON values. Check that it is the right file.")
    try:
        value = json.loads(data)
    except RecursionError:
        raise _too_deep(name) from None
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON ({error}). Correct it, or download it again.") from None
    if not isinstance(value, dict):
        raise InputError(f"{name} must hold a JSON object. Correct it, or download it again.")
    return value


def _too_deep(name: str) -> InputError:
    return InputError(f"{name} is nested past the depth limit of {MAX_DEPTH}. Check that it is the right file.")
