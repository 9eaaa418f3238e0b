"""The check of the structure of a model's files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from arch.gguf_keys import key_problems
from convert.containers.gguf_file import GgufFile, read_gguf
from convert.containers.gguf_model import ModelFiles, inventory_problems, loading_problem, place_problem
from convert.containers.gguf_packing import aligned
from convert.errors import InputError
from convert.tensor_types import ACTIVATION_TYPES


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
        if problem := place_problem(files[-1], number, len(paths)):
            problems.append(problem)
    model = ModelFiles(tuple(files))
    problems = problems or list(inventory_problems(files))
    if not problems and (problem := loading_problem(model)):
        problems.append(problem)
    return model, problems or list(key_problems(model.files[0].typed_keys))


def _layout_problems(file: GgufFile) -> Iterator[str]:
    """llama.cpp needs the tensors in order and without gaps."""
    position = end = file.data_start
    for tensor in file.tensors:
        if tensor.type in ACTIVATION_TYPES:
            yield f"{tensor.name} is {tensor.type.name}, which llama.cpp uses for activations and cannot run as weights"
            return
        if tensor.offset != position:
            yield f"{tensor.name} in {file.file.name} does not start where the tensor before it ends"
            return
        if len(tensor.name.encode(errors="replace")) >= 64:
            yield f"{tensor.name} is too long a name for llama.cpp"
        end = tensor.offset + tensor.size
        position = aligned(end, file.alignment)
    if file.tensors and file.file.size < end:
        yield f"{file.file.name} is truncated: it has {file.file.size:,} bytes and needs {end:,}"
