"""The checks of a model's files that need no runtime."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from arch.architectures import is_supported, runtime_of
from arch.projectors import is_projector, projector_type
from convert.chat.problems import stop_problems, template_problems
from convert.checks.architecture import architecture_problems
from convert.checks.model_files import open_model
from convert.checks.source import key_problems, match_tensors, tokenizer_problems
from convert.checks.values import ValueChecker, ValueProblems
from convert.containers.gguf_model import ModelFiles
from convert.errors import InputError
from convert.model.model import Model
from convert.write.writer import OnProgress


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["pass", "fail", "skip"]
    details: tuple[str, ...] = ()  # each problem, the reason for a skip, or a figure


def verdict(name: str, problems: Iterable[str]) -> Check:
    details = tuple(dict.fromkeys(problems))
    return Check(name, "fail" if details else "pass", details)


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
        yield verdict("metadata", key_problems(files, model))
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
