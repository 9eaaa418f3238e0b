"""The `hf2gguf` command."""

import json
import sys
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option
from typer.core import TyperCommand

from arch.registry import supported_architectures
from convert.api import hf2gguf
from convert.cli.console import reporting
from convert.errors import UsageError
from convert.plan.choice import OUTTYPES
from convert.result import Result, bits_per_weight
from convert.units import format_size

_INTERRUPTED = 130

# Flags of llama.cpp's convert_hf_to_gguf.py. The first ask for what happens anyway.
_UNNEEDED = ("--use-temp-file", "--no-lazy")
_LACKING = {
    "--bigendian": "files are little-endian; gguf-convert-endian can swap one afterwards",
    "--mmproj": "only text models are converted",
    "--dspark": "draft models are not converted",
    "--target-model-dir": "draft models are not converted",
    "--mistral-format": "only the Hugging Face format is read",
    "--disable-mistral-community-chat-template": "the checkpoint's own template is used",
    "--sentence-transformers-dense-modules": "embedding models are not converted",
    "--fuse-gate-up-exps": "gate and up are written as two tensors",
    "--fuse-qkv": "Q, K and V are written as three tensors",
    "--ple-only": "all tensors go into one model",
    "--no-ple": "all tensors go into one model",
}


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for flag in (argument.partition("=")[0] for argument in args):
            if flag in _LACKING:
                raise UsageError(f"{flag} is not supported: {_LACKING[flag]}. Leave it out.")
        return super().parse_args(ctx, [argument for argument in args if argument not in _UNNEEDED])


def _print_supported_models(wanted: bool) -> None:
    if wanted:
        print("\n".join(sorted(supported_architectures())))
        raise Exit


def run(
    model: Annotated[str, Argument(help="A checkpoint's folder, or a Hub id.")],
    outfile: Annotated[
        str | None,
        Option(metavar="PATH", help="A file or folder. {ftype} stands for the type. Default: beside the model."),
    ] = None,
    outtype: Annotated[str, Option(metavar="TYPE", help=f"One of {', '.join(OUTTYPES)}.")] = "auto",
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
    remote: Annotated[bool, Option("--remote", help="Read a Hub model by ranges, without storing it.")] = False,
    revision: Annotated[str | None, Option(metavar="REV", help="A branch, tag or commit of the Hub model.")] = None,
    vocab_only: Annotated[bool, Option("--vocab-only", help="Write the metadata and tokenizer alone.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan; read no weights, write nothing.")] = False,
    strict: Annotated[bool, Option("--strict", help="Refuse where there would be a warning.")] = False,
    model_name: Annotated[str | None, Option(metavar="NAME", help="The value of general.name.")] = None,
    metadata: Annotated[Path | None, Option(metavar="FILE", help="A JSON object of general.* keys.")] = None,
    tokenizer_pre: Annotated[str | None, Option(metavar="NAME", help="llama.cpp's name for the split rules.")] = None,
    chat_template: Annotated[Path | None, Option(metavar="FILE", help="A Jinja chat template to use instead.")] = None,
    split_max_size: Annotated[str, Option(metavar="SIZE", help="The largest file, such as 48G; 0 is no limit.")] = "0",
    split_max_tensors: Annotated[int, Option(metavar="N", help="The most tensors in a file; 0 is no limit.")] = 0,
    no_tensor_first_split: Annotated[
        bool, Option("--no-tensor-first-split", help="Put only metadata in the first file.")
    ] = False,
    threads: Annotated[int | None, Option(metavar="N", help="Default: one per core, up to 16.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as one JSON object.")] = False,
    verbose: Annotated[bool, Option("--verbose", help="Show each key and tensor.")] = False,
    print_supported_models: Annotated[
        bool,
        Option(
            "--print-supported-models",
            callback=_print_supported_models,
            is_eager=True,
            help="List them and exit.",
        ),
    ] = False,
) -> None:
    """Convert a Hugging Face checkpoint to GGUF."""
    if no_mtp + keep_mtp + mtp > 1:
        raise UsageError("--no-mtp, --keep-mtp and --mtp exclude each other. Give one of them.")
    started = time.monotonic()
    try:
        with reporting(verbose=verbose) as progress:
            result = hf2gguf(
                model,
                outfile,
                outtype=outtype,
                fp8_as_q8=fp8_as_q8,
                imatrix=imatrix,
                recipe=recipe,
                pure=pure,
                tensor_type=tensor_type or (),
                output_tensor_type=output_tensor_type,
                token_embedding_type=token_embedding_type,
                mtp="keep" if keep_mtp else "only" if mtp else "omit",
                remote=remote,
                revision=revision,
                vocab_only=vocab_only,
                dry_run=dry_run,
                strict=strict,
                model_name=model_name,
                metadata=metadata,
                tokenizer_pre=tokenizer_pre,
                chat_template=chat_template,
                split_max_size=split_max_size,
                split_max_tensors=split_max_tensors,
                no_tensor_first_split=no_tensor_first_split,
                threads=threads,
                progress=progress,
            )
    except KeyboardInterrupt:
        print("interrupted: run the same command again to continue", file=sys.stderr)
        raise Exit(_INTERRUPTED) from None
    if as_json:
        print(json.dumps(asdict(result), default=str))
        return
    if dry_run:
        _print_tensors(result)
    _print_summary(result, time.monotonic() - started)


def _print_tensors(result: Result) -> None:
    width = max((len(tensor.name) for tensor in result.tensors), default=0)
    for tensor in result.tensors:
        shape = " x ".join(map(str, tensor.shape))
        bits = f"{bits_per_weight([tensor]):.2f} bpw"
        print(f"{tensor.name:{width}}  {tensor.type:7} {shape:>22}  {bits:>9}  {format_size(tensor.size):>10}")


def _print_summary(result: Result, seconds: float) -> None:
    for path in result.paths:
        print(f"{'would write' if result.dry_run else 'wrote'} {path}")
    counts = Counter(tensor.type for tensor in result.tensors)
    types = ", ".join(f"{count} {type_}" for type_, count in counts.most_common()) or "no"
    facts = [result.architecture, f"{types} tensors", f"{format_size(result.size)} ({result.size:,} bytes)"]
    if result.tensors:
        facts.append(f"{result.bits_per_weight:.2f} bits per weight")
    if not result.dry_run:
        facts.append(f"{seconds:.1f} s")
    if result.warnings:
        facts.append(f"{len(result.warnings)} warning{'s' * (len(result.warnings) > 1)} above")
    print("; ".join(facts))
