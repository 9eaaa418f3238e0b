"""The checks of a model's files that need no runtime."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from arch.projectors import is_projector, projector_type
from arch.runtimes.architectures import is_supported, runtime_of
from arch.runtimes.gguf_keys import key_problems
from convert.chat.problems import stop_problems, template_problems
from convert.checks.architecture import architecture_problems
from convert.checks.source import match_tensors, metadata_problems, tokenizer_problems
from convert.checks.values import ValueChecker, ValueProblems
from convert.containers.gguf_file import GgufFile, read_gguf
from convert.containers.gguf_model import ModelFiles, inventory_problems, loading_problem, place_problem
from convert.containers.gguf_packing import aligned
from convert.errors import InputError
from convert.model.model import Model
from convert.remarks import doing
from convert.tensor_types import ACTIVATION_TYPES
from convert.threads import OnProgress

_GGML_MAX_NAME = 64  # bytes, with the closing zero


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["pass", "fail", "skip"]
    details: tuple[str, ...] = ()  # each problem, the reason for a skip, or a figure


def verdict(name: str, problems: Iterable[str]) -> Check:
    details = tuple(dict.fromkeys(problems))
    return Check(name, "fail" if details else "pass", details)


@doing("verifying")
def failed_checks(paths: Sequence[Path], threads: int) -> list[Check]:
    """What `verify` finds without a source, for a model's files under any names."""
    files, problems = open_model(paths)
    checks = [verdict("structure", problems)] if problems else content_checks(files, None, threads, None)
    return [check for check in checks if check.status == "fail"]


def content_checks(
    files: ModelFiles, model: Model | None, threads: int, progress: OnProgress | None
) -> Iterator[Check]:
    if files.keys.get("general.type") == "adapter":
        raise InputError(f"{files.files[0].file.name} is an adapter, and only models can be verified.")
    if is_projector(files.keys):
        yield from _projector_checks(files, model, threads, progress)
        return
    if "general.architecture" not in files.keys:
        yield verdict("architecture", ["the key general.architecture is missing"])
    elif runtime_of(files.architecture).is_ollama_dialect or is_supported(files.architecture):
        yield verdict("architecture", architecture_problems(files))
    else:
        yield Check("architecture", "skip", (f"what {files.architecture} needs is not known",))
    yield verdict("stop tokens", stop_problems(files.keys))
    if "tokenizer.chat_template" in files.keys:
        yield verdict("chat template", template_problems(files.keys))
    else:
        yield Check("chat template", "skip", ("the file has none",))
    expected, mismatches = match_tensors(files, model) if model else ({}, [])
    values = ValueChecker(files, expected, model.weights if model else {}).run(threads, progress)
    yield from _value_checks(values)
    if model:
        yield verdict("metadata", metadata_problems(files, model))
        yield verdict("tokenizer", tokenizer_problems(files.keys, model.tokenizer))
        yield verdict("tensors", [*mismatches, *values.different.values()])


def _projector_checks(
    files: ModelFiles, model: Model | None, threads: int, progress: OnProgress | None
) -> Iterator[Check]:
    from arch.towers import tower_of_projector
    from convert.checks.projector import comparable, projector_key_problems, projector_problems

    kind = projector_type(files.keys)
    if tower := tower_of_projector(kind):
        yield verdict("architecture", projector_problems(files, tower))
    elif kind or files.own_keys.get("has_audio_encoder"):
        yield Check("architecture", "skip", (f"what a projector of the type {kind or 'audio'} needs is not known",))
    else:
        yield verdict("architecture", [f"the key {files.architecture}.projector_type is missing"])
    expected, mismatches = match_tensors(comparable(files, model), model) if model else ({}, [])
    values = ValueChecker(files, expected, model.weights if model else {}).run(threads, progress)
    yield from _value_checks(values)
    if model:
        yield verdict("metadata", projector_key_problems(files, model))
        yield verdict("tensors", [*mismatches, *values.different.values()])


def _value_checks(values: ValueProblems) -> Iterator[Check]:
    yield verdict("finite values", values.not_finite.values())
    if values.undecoded:
        yield Check("other values", "skip", tuple(values.undecoded.values()))
    yield verdict("unwritten regions", values.unwritten.values())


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
        if len(tensor.name.encode(errors="replace")) >= _GGML_MAX_NAME:
            yield f"{tensor.name} is too long a name for llama.cpp"
        end = tensor.offset + tensor.size
        position = aligned(end, file.alignment)
    if file.tensors and file.file.size < end:
        yield f"{file.file.name} is truncated: it has {file.file.size:,} bytes and needs {end:,}"
