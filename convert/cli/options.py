"""Options that several commands have."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from convert.errors import UsageError
from convert.plan.options import ConversionOptions

Threads = Annotated[int | None, Option(metavar="N", help="Default: one per core, up to 16.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Verbose = Annotated[bool, Option("--verbose", help="Show each key and tensor.")]
Revision = Annotated[str | None, Option(metavar="REV", help="A branch, tag or commit of the Hub model.")]
TensorParallel = Annotated[bool, Option("--tensor-parallel", help="Join shards that each hold a slice of a tensor.")]


def _conversion_options(
    fp8_as_q8: Annotated[bool, Option("--fp8-as-q8", help="Write the weights that are FP8 as Q8_0.")] = False,
    imatrix: Annotated[Path | None, Option(metavar="FILE", help="An importance matrix from llama-imatrix.")] = None,
    recipe: Annotated[
        str | None, Option(metavar="NAME", help="moe: routed experts at --outtype, and all else at Q8_0.")
    ] = None,
    pure: Annotated[bool, Option("--pure", help="Give every matrix the same type, not the preset's mix.")] = False,
    tensor_type: Annotated[
        list[str] | None,
        Option(metavar="PATTERN=TYPE", help="The type of tensors that a regular expression finds. Repeatable."),
    ] = None,
    output_tensor_type: Annotated[str | None, Option(metavar="TYPE", help="The type of output.weight.")] = None,
    token_embedding_type: Annotated[str | None, Option(metavar="TYPE", help="The type of token_embd.weight.")] = None,
    no_mtp: Annotated[
        bool, Option("--no-mtp", "--no-nextn", help="Leave out multi-token prediction, as by default.")
    ] = False,
    keep_mtp: Annotated[bool, Option("--keep-mtp", help="Embed the multi-token-prediction layers.")] = False,
    mtp: Annotated[bool, Option("--mtp", help="Write only those layers, as a draft model.")] = False,
    lora: Annotated[list[str] | None, Option(metavar="DIR[=SCALE]", help="Merge a PEFT adapter. Repeatable.")] = None,
    tensor_parallel: TensorParallel = False,
    mistral_format: Annotated[
        bool, Option("--mistral-format", help="Read Mistral's own files, though those for transformers are there too.")
    ] = False,
    remote: Annotated[bool, Option("--remote", help="Read a Hub model by ranges, without storing it.")] = False,
    revision: Revision = None,
    target: Annotated[str, Option(metavar="NAME", help="The runtime: llama.cpp, compat or ollama.")] = "llama.cpp",
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    strict: Annotated[bool, Option("--strict", help="Refuse where there would be a warning.")] = False,
    model_name: Annotated[str | None, Option(metavar="NAME", help="The value of general.name.")] = None,
    metadata: Annotated[Path | None, Option(metavar="FILE", help="A JSON object of general.* keys.")] = None,
    tokenizer_pre: Annotated[str | None, Option(metavar="NAME", help="llama.cpp's name for the split rules.")] = None,
    chat_template: Annotated[Path | None, Option(metavar="FILE", help="A Jinja chat template to use instead.")] = None,
    split_max_size: Annotated[
        str | None, Option(metavar="SIZE", help="The largest file, such as 48G; 0 is no limit.")
    ] = None,
    split_max_tensors: Annotated[int, Option(metavar="N", help="The most tensors in a file; 0 is no limit.")] = 0,
    no_tensor_first_split: Annotated[
        bool, Option("--no-tensor-first-split", help="Put only metadata in the first file.")
    ] = False,
) -> ConversionOptions:
    if no_mtp + keep_mtp + mtp > 1:
        raise UsageError("--no-mtp, --keep-mtp and --mtp exclude each other. Give one of them.")
    options = ConversionOptions(
        fp8_as_q8=fp8_as_q8,
        imatrix=imatrix,
        recipe=recipe,
        pure=pure,
        tensor_type=tensor_type or (),
        output_tensor_type=output_tensor_type,
        token_embedding_type=token_embedding_type,
        mtp="keep" if keep_mtp else "only" if mtp else "omit",
        lora=lora or (),
        tensor_parallel=tensor_parallel,
        mistral_format=mistral_format,
        remote=remote,
        revision=revision,
        target=target,
        scheduler=scheduler,
        strict=strict,
        model_name=model_name,
        metadata=metadata,
        tokenizer_pre=tokenizer_pre,
        chat_template=chat_template,
        split_max_tensors=split_max_tensors,
        no_tensor_first_split=no_tensor_first_split,
    )
    if split_max_size is not None:  # the commands have different defaults
        options["split_max_size"] = split_max_size
    return options


def with_conversion_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options above, which it receives together as its first argument."""
    shared = inspect.signature(_conversion_options).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def extended(**given: Any) -> None:
        command(_conversion_options(**{name: given.pop(name) for name in shared}), **given)

    extended.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    extended.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared.values())}
    return extended
