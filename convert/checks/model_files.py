"""The file or files of one GGUF model, and the check of their structure."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type

from convert.arrays import Array, as_bytes
from convert.containers.gguf_file import GgufFile, GgufTensor, read_gguf
from convert.errors import InputError

_ACTIVATION_TYPES = (Type.Q8_1, Type.Q8_K)


@dataclass(frozen=True)
class ModelFiles:
    files: tuple[GgufFile, ...]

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


def read_raw_rows(tensor: GgufTensor, rows: range) -> Array:
    out = np.empty((len(rows), tensor.row_size), np.uint8)
    tensor.file.read_into(as_bytes(out), tensor.offset + rows.start * tensor.row_size)
    return out


def open_model(paths: Sequence[Path]) -> tuple[ModelFiles, list[str]]:
    """Those of a model's files that can be read, and what is wrong with their structure."""
    files, problems = [], []
    for number, each in enumerate(paths):
        try:
            files.append(read_gguf(each))
        except InputError as error:
            problems.append(str(error))
            continue
        problems += _layout_problems(files[-1])
        stated = files[-1].keys.get("split.no", 0), files[-1].keys.get("split.count") or 1
        if stated != (number, len(paths)):
            problems.append(
                f"{each.name} has split.no {stated[0]} and split.count {stated[1]}, which its name does not match: "
                "a split file is missing or renamed"
            )
    names = Counter(tensor.name for file in files for tensor in file.tensors)
    problems += (f"{name} is there {count} times" for name, count in names.items() if count > 1)
    if not problems and files[0].keys.get("split.tensors.count", len(names)) != len(names):
        problems.append(f"split.tensors.count is {files[0].keys['split.tensors.count']}, but {len(names)} are there")
    return ModelFiles(tuple(files)), problems


def _layout_problems(file: GgufFile) -> Iterator[str]:
    """llama.cpp needs the tensors in order and without gaps."""
    position = end = file.data_start
    for tensor in file.tensors:
        if tensor.type in _ACTIVATION_TYPES:
            yield f"{tensor.name} is {tensor.type.name}, which llama.cpp uses for activations and cannot run as weights"
            return
        if tensor.offset != position:
            yield f"{tensor.name} in {file.file.name} does not start where the tensor before it ends"
            return
        if len(tensor.name.encode(errors="replace")) >= 64:
            yield f"{tensor.name} is too long a name for llama.cpp"
        end = tensor.offset + tensor.size
        position = end + -end % file.alignment
    if file.tensors and file.file.size < end:
        yield f"{file.file.name} is truncated: it has {file.file.size:,} bytes and needs {end:,}"
