"""The file or files of one GGUF model."""

import glob
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from arch.repack import Shape
from arch.runtimes.gguf_tensors import layout_problem
from convert.arrays import Array, Scratch, as_bytes
from convert.containers.gguf_file import MAGIC, GgufFile, GgufTensor, paths_by_name, read_gguf, refuse_byte_part
from convert.containers.gguf_packing import aligned
from convert.containers.stored import read_bytes
from convert.errors import InputError
from convert.tensor_types import ACTIVATION_TYPES


@dataclass(frozen=True)
class ModelFiles:
    files: tuple[GgufFile, ...]

    @property
    def path(self) -> Path:
        """Of the first file."""
        return self.files[0].file.path

    @property
    def keys(self) -> dict[str, Any]:
        return self.files[0].keys

    @property
    def architecture(self) -> str:
        return str(self.keys.get("general.architecture"))

    @cached_property
    def own_keys(self) -> dict[str, Any]:
        """The architecture's keys, without their prefix."""
        prefix = f"{self.architecture}."
        return {key.removeprefix(prefix): value for key, value in self.keys.items() if key.startswith(prefix)}

    @cached_property
    def tensors(self) -> dict[str, GgufTensor]:
        return {tensor.name: tensor for file in self.files for tensor in file.tensors}

    @property
    def layout_problem(self) -> str | None:
        """Why llama.cpp does not load tensors that can all be read, and what to do about it."""
        return layout_problem(self.architecture, self.own_keys, self.tensors)

    @property
    def has_stale_split_keys(self) -> bool:
        return len(self.files) == 1 and self.files[0].has_stale_split_keys

    def layers(self, prefix: str) -> dict[int, dict[str, Shape]]:
        """The shapes under a prefix such as `blk.`, by layer and by the name within the layer."""
        layers: dict[int, dict[str, Shape]] = {}
        for name, tensor in self.tensors.items():
            number, _, within = name.removeprefix(prefix).partition(".")
            if name.startswith(prefix) and number.isdecimal():
                layers.setdefault(int(number), {})[within] = tensor.shape
        return layers


def read_raw_rows(tensor: GgufTensor, rows: range, scratch: Scratch | None = None) -> Array:
    out = (scratch or Scratch()).empty((len(rows), tensor.row_size), np.uint8)
    tensor.file.read_into(as_bytes(out), tensor.offset + rows.start * tensor.row_size)
    return out


def read_model(path: Path) -> ModelFiles:
    """Like `read_any_layout`, for a model that is to run in llama.cpp as it is."""
    model = read_any_layout(path)
    if problem := loading_problem(model):
        raise InputError(f"{path}: {problem}.")
    return model


def loading_problem(model: ModelFiles) -> str | None:
    if model.has_stale_split_keys:
        return (
            f"the file is whole, but split.count is {model.keys['split.count']}, so llama.cpp looks for more files; "
            "`edit` with --remove-key split.count mends that"
        )
    return model.layout_problem


def read_any_layout(path: Path) -> ModelFiles:
    """All files of the model that this one belongs to. Raise InputError unless every tensor can be read."""
    given = _read_given(path)
    paths = _paths_of_model(path, given)
    files = [given if each == path else _read_sibling(each, path) for each in paths]
    for file in files:
        _require_readable(file)
    for number, file in enumerate(files):
        _require_place(file, number, len(files))
    for problem in inventory_problems(files):
        raise InputError(f"{paths[0]}: {problem}. Check that all files are of one model, or download them again.")
    return ModelFiles(tuple(files))


def read_file_with_keys(path: Path) -> GgufFile:
    """The first file of the model that this one belongs to. The others need not be there."""
    given = _read_given(path)
    paths = _paths_of_model(path, given)
    first = given if paths[0] == path else _read_sibling(paths[0], path)
    _require_readable(first)
    _require_place(first, 0, len(paths))
    return first


def place_problem(file: GgufFile, number: int, count: int) -> str | None:
    stated = file.keys.get("split.no", 0), file.keys.get("split.count") or 1
    if stated == (number, count) or (count == 1 and (file.has_stale_split_keys or not file.claims_to_be_split)):
        return None
    if count == 1 and file.trailing_size > len(MAGIC) and _is_followed_by_a_file(file):
        return (
            f"{file.file.path.name} holds the files of a split one after another, as cat leaves them, but each has a "
            "header of its own. Give the first of those files, and gguf2gguf merges them"
        )
    return (
        f"{file.file.path.name} has split.no {stated[0]} and split.count {stated[1]}, which its name does not match: "
        "a split file is missing or renamed. Put all files of the split in one folder, named like "
        "NAME-00001-of-00003.gguf, where the first has split.no 0"
    )


def _is_followed_by_a_file(file: GgufFile) -> bool:
    return read_bytes(file.file, aligned(file.end, file.alignment), len(MAGIC)) == MAGIC


def inventory_problems(files: Sequence[GgufFile]) -> Iterator[str]:
    names = Counter(tensor.name for file in files for tensor in file.tensors)
    yield from (f"{name} is there {count} times" for name, count in names.items() if count > 1)
    if len(files) > 1 and files[0].keys.get("split.tensors.count", names.total()) != names.total():
        yield f"split.tensors.count is {files[0].keys['split.tensors.count']}, but {names.total()} are there"


def _read_given(path: Path) -> GgufFile:
    if path.is_dir():
        raise InputError(
            f"{path} is a folder. Give a GGUF file, or any one file of a split. hf2gguf converts a checkpoint's folder."
        )
    if not path.exists():
        for part in sorted(path.parent.glob(f"{glob.escape(path.name)}?*"))[:1]:
            refuse_byte_part(part)
        raise InputError(f"{path}: no such file. Give a GGUF file, or any one file of a split.")
    return read_gguf(path)


def _paths_of_model(path: Path, given: GgufFile) -> list[Path]:
    """A file without split keys is whole, whatever its name says."""
    paths = paths_by_name(path)
    is_merged = given.has_stale_split_keys and not all(each.exists() for each in paths)
    if is_merged or not given.claims_to_be_split or path not in paths:
        paths = [path]
    _require_place(given, paths.index(path), len(paths))
    return paths


def _read_sibling(path: Path, given: Path) -> GgufFile:
    if not path.exists():
        raise InputError(f"{path} is missing, and {given.name} is of the same split. Put them in one folder.")
    return read_gguf(path)


def _require_place(file: GgufFile, number: int, count: int) -> None:
    if problem := place_problem(file, number, count):
        raise InputError(f"{problem}.")


def _require_readable(file: GgufFile) -> None:
    for tensor in file.tensors:
        if tensor.size and tensor.type in ACTIVATION_TYPES:
            raise InputError(
                f"{file.file.name}: {tensor.name} is {tensor.type.name}, which ggml uses only for activations. Get the "
                "model in another type, or convert its checkpoint with hf2gguf."
            )
    for problem in _reading_problems(file):
        raise InputError(f"{file.file.name} is damaged: {problem}. Convert or download it again.")


def _reading_problems(file: GgufFile) -> Iterator[str]:
    filled = sorted((tensor for tensor in file.tensors if tensor.size), key=lambda tensor: tensor.offset)
    for tensor, following in pairwise(filled):
        if tensor.offset + tensor.size > following.offset:
            yield f"{tensor.name} overlaps {following.name}"
    if filled and (end := filled[-1].offset + filled[-1].size) > file.file.size:
        yield f"it is truncated, with {file.file.size:,} bytes of {end:,}"
