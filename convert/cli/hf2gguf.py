"""The `hf2gguf` command."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Argument, Exit, Option

from arch.registry.choice import supported_architectures
from convert.cli.console import print_json, printable, progress_of, reporting, require_output
from convert.cli.options import AsJson, DryRun, GroupedCommand, Keywords, Threads, Verbose, with_options
from convert.errors import UsageError
from convert.jobs.hf2gguf import hf2gguf
from convert.result import Result, TensorInfo, bits_per_weight
from convert.specs import HF2GGUF_SPECS
from convert.tensor_types import OUTTYPES
from convert.units import format_size

# Flags of llama.cpp's convert_hf_to_gguf.py. The first ask for what happens anyway.
_UNNEEDED = ("--use-temp-file", "--no-lazy", "--disable-mistral-community-chat-template")
_LACKING = {
    "--bigendian": "files are little-endian; gguf-convert-endian can swap one afterwards",
    "--dspark": "draft models are not converted",
    "--target-model-dir": "draft models are not converted",
    "--sentence-transformers-dense-modules": "of an embedding model's modules, only the pooling is converted",
    "--fuse-gate-up-exps": "gate and up are written as two tensors",
    "--fuse-qkv": "Q, K and V are written as three tensors",
    "--ple-only": "all tensors go into one model",
    "--no-ple": "all tensors go into one model",
}


class Command(GroupedCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for flag in (argument.partition("=")[0] for argument in args):
            if flag in _LACKING:
                raise UsageError(f"{flag} is not supported: {_LACKING[flag]}. Leave it out.")
        return super().parse_args(ctx, [argument for argument in args if argument not in _UNNEEDED])


def _print_supported_models(wanted: bool) -> None:
    if wanted:
        print("\n".join(sorted(supported_architectures())))
        raise Exit


@with_options(*HF2GGUF_SPECS)
def run(
    options: Keywords,
    model: Annotated[str, Argument(help="A checkpoint's folder, or a Hub id.")],
    outfile: Annotated[
        str | None,
        Option(metavar="PATH", help="A file or folder. {ftype} stands for the type. Default: beside the model."),
    ] = None,
    outtype: Annotated[str, Option(metavar="TYPE", help=f"One of {', '.join(OUTTYPES)}.")] = "auto",
    vocab_only: Annotated[bool, Option("--vocab-only", help="Write the metadata and tokenizer alone.")] = False,
    mmproj: Annotated[bool, Option("--mmproj", help="Write the vision tower's projector alone.")] = False,
    dry_run: DryRun = False,
    threads: Threads = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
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
    started = time.monotonic()
    with reporting(verbose=verbose) as progress, progress_of("calibrating", in_bytes=False) as calibration_progress:
        result = hf2gguf(
            model,
            outfile,
            outtype=outtype,
            vocab_only=vocab_only,
            mmproj=mmproj,
            dry_run=dry_run,
            threads=threads,
            progress=progress,
            calibration_progress=calibration_progress,
            **options,
        )
    if as_json:
        print_json(result)
    else:
        print_result(result, time.monotonic() - started, verbose=verbose)


def print_result(result: Result, seconds: float, *, verbose: bool) -> None:
    if result.dry_run and verbose:
        _print_tensors(result)
    elif result.dry_run or result.tensor_type_file:
        print_kinds(result.tensors)
    _print_summary(result, seconds)
    if result.dry_run:
        require_output()


def _print_tensors(result: Result) -> None:
    width = max((len(tensor.name) for tensor in result.tensors), default=0)
    for tensor in result.tensors:
        shape = " x ".join(map(str, tensor.shape))
        bits = f"{bits_per_weight([tensor]):.2f} bpw"
        print(
            f"{printable(tensor.name):{width}}  {tensor.type:7} {shape:>22}  {bits:>9}  {format_size(tensor.size):>10}"
        )


def _print_summary(result: Result, seconds: float) -> None:
    for path in filter(None, (*result.paths, result.modelfile, result.imatrix, result.tensor_type_file)):
        print(f"{'would write' if result.dry_run else 'wrote'} {printable(path)}")
    counts = Counter(tensor.type for tensor in result.tensors)
    types = ", ".join(f"{count} {type_}" for type_, count in counts.most_common()) or "no"
    facts = [printable(result.architecture), f"{types} tensors", f"{format_size(result.size)} ({result.size:,} bytes)"]
    if result.tensors:
        facts.append(f"{result.bits_per_weight:.2f} bits per weight")
    if not result.dry_run:
        facts.append(f"{seconds:.1f} s")
    if result.warnings:
        facts.append(f"{len(result.warnings)} warning{'s' * (len(result.warnings) > 1)} above")
    print("; ".join(facts))


# Tensors as a table with a row for each kind, which is the same tensor of every layer.


def print_kinds(tensors: Sequence[TensorInfo]) -> None:
    kinds: dict[str, list[TensorInfo]] = {}
    for tensor in tensors:
        kinds.setdefault(printable(re.sub(r"\bblk\.\d+\.", "blk.*.", tensor.name)), []).append(tensor)
    width = max(map(len, kinds), default=0)
    for kind, members in kinds.items():
        counts = Counter(tensor.type for tensor in members).most_common()
        types = ", ".join(f"{count} {type_}" for type_, count in counts)
        size = format_size(sum(tensor.size for tensor in members))
        print(f"{kind:{width}}  {bits_per_weight(members):5.2f} bpw  {size:>10}  {types}")
