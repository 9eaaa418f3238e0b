"""The options as Python keywords, with the types that they take, for editors and for `help()`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, get_args

from convert.specs.option import options_of
from convert.specs.request import EVERY_SPEC
from convert.specs.values import Scalar, WeightedPath

CallT = TypeVar("CallT", bound=Callable[..., Any])
Paths = str | Path | Iterable[str | Path]


class _Running(TypedDict, total=False):
    """What all that run a checkpoint take."""

    revision: str | None
    mistral_format: bool
    tensor_parallel: bool
    lora: str | Path | Iterable[WeightedPath]


class _Text(TypedDict, total=False):
    context: int
    tokens: int | None
    device: str


class EvaluateKeywords(_Running, _Text, total=False):
    chat_template: str | Path | None


class CalibrateKeywords(EvaluateKeywords, total=False):
    tokenizer_pre: str | None
    strict: bool


class EditKeywords(TypedDict, total=False):
    model_name: str | None
    metadata: str | Path | Mapping[str, Any] | None
    chat_template: str | Path | None
    override_kv: str | Iterable[str] | Mapping[str, Scalar]
    remove_key: str | Iterable[str]
    scheduler: str | None
    strict: bool


class _Output(EditKeywords, total=False):
    fp8_as_q8: bool
    imatrix: Paths | None
    recipe: str | None
    pure: bool
    tensor_type: str | Iterable[str] | Mapping[str, str]
    tensor_type_file: Paths | None
    output_tensor_type: str | None
    token_embedding_type: str | None
    split_max_size: int | str
    split_max_tensors: int
    no_tensor_first_split: bool


class _OfCheckpoint(_Output, _Running, _Text, total=False):
    remote: bool
    mtp: Literal["omit", "keep", "only"]
    target: str
    tokenizer_pre: str | None
    calibrate: Paths


class Hf2ggufKeywords(_OfCheckpoint, total=False):
    target_size: int | str | None


class Gguf2ggufKeywords(_Output, total=False):
    target_size: int | str | None
    allow_requantize: bool


class ReleaseKeywords(_OfCheckpoint, total=False):
    allow_requantize: bool
    config: str | Path | None
    evaluate: Paths
    base_model: str | None
    repo: str | None
    unset: str | Iterable[str]
    replace_source: bool
    overwrite: bool


def shows_keywords(call: CallT) -> CallT:
    """Spell out `**options` in the signature, and add each option's help to the docstring."""
    signature = inspect.signature(call)
    *own, options = signature.parameters.values()
    (keywords,) = get_args(options.annotation)
    declared = {keyword: option for spec in EVERY_SPEC for keyword, option in options_of(spec).items()}
    added, lines = [], []
    for keyword, annotation in keywords.__annotations__.items():
        option = declared[keyword]
        default = option.switches[0].value if option.switches else option.default
        added.append(inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation))
        help_ = option.help or " ".join(f'"{switch.value}": {switch.help}' for switch in option.switches)
        lines.append(f"    {keyword}: {help_}")
    call.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
    call.__doc__ = "\n".join([inspect.cleandoc(call.__doc__ or ""), "", "The options are the command's flags:", *lines])
    return call
