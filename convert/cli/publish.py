"""The `verify` and `release` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import convert
from convert.cli.console import (
    print_json,
    printable,
    printable_command,
    printable_lines,
    progress_of,
    reporting,
    require_output,
)
from convert.cli.options import AsJson, Keywords, Threads, Verbose, with_options
from convert.cli.quality import print_qualities
from convert.specs import RELEASE_SPECS
from convert.units import format_size

_FAILED = 1
_DETAILS_SHOWN = 200
_NEXT_DETAIL = "\n" + " " * 25  # below the first


def verify(
    file: Annotated[Path, Argument(help="A GGUF file, one file of a split, a matrix, or a release's folder.")],
    source: Annotated[str | None, Option(metavar="DIR", help="The checkpoint to compare it with.")] = None,
    lora: Annotated[
        list[str] | None, Option(metavar="DIR[=SCALE]", help="An adapter that was merged into the file. Repeatable.")
    ] = None,
    mistral_format: Annotated[bool, Option("--mistral-format", help="Compare with Mistral's own files.")] = False,
    logits: Annotated[bool, Option("--logits", help="Also run both, in llama.cpp and transformers.")] = False,
    layers: Annotated[int | None, Option(metavar="N", help="Run only the first N layers.")] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Check a GGUF model before publishing it."""
    with reporting(activity="checking") as progress:
        result = convert.verify(
            file,
            source,
            lora=lora or (),
            mistral_format=mistral_format,
            logits=logits,
            layers=layers,
            threads=threads,
            progress=progress,
        )
    if as_json:
        print_json(result)
    else:
        for check in result.checks:
            details = list(map(printable, check.details[:_DETAILS_SHOWN]))
            if len(check.details) > _DETAILS_SHOWN:
                details.append(f"and {len(check.details) - _DETAILS_SHOWN} more, which --json lists")
            status = "FAIL" if check.status == "fail" else check.status
            print(f"{printable(check.name):18} {status}  {_NEXT_DETAIL.join(details)}".rstrip())
        for warning in result.warnings:
            print(f"warning: {printable_lines(warning)}")
        print("passed" if result.ok else "FAILED")
    if not result.ok:
        raise Exit(_FAILED)


@with_options(*RELEASE_SPECS)
def release(
    options: Keywords,
    source: Annotated[str, Argument(help="A checkpoint's folder, a Hub id or a GGUF file.")],
    outdir: Annotated[Path, Option(metavar="DIR", help="The folder to fill, or to complete.")],
    types: Annotated[
        list[str] | None,
        Option(metavar="LIST", help="Types, sizes and variants, as in q8_0,24G,q4_k_m:moe. Default: bf16,q8_0,q4_k_m."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be made or kept; write nothing.")] = False,
    threads: Threads = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Make a verified set of GGUF files, with checksums and a model card."""
    with (
        reporting(verbose=verbose) as progress,
        progress_of("calibrating", in_bytes=False) as calibration_progress,
        progress_of("evaluating", in_bytes=False) as evaluation_progress,
    ):
        result = convert.release(
            source,
            outdir,
            types=",".join(types) if types else None,
            dry_run=dry_run,
            threads=threads,
            progress=progress,
            calibration_progress=calibration_progress,
            evaluation_progress=evaluation_progress,
            **options,
        )
    if as_json:
        print_json(result)
    elif dry_run:
        _print_plan(result)
        require_output()
    else:
        for path in result.paths:
            print(f"{'wrote' if path in result.written else 'kept'} {printable(path)}")
        for each in (each for each in result.other_types if each.action != "keep"):
            print(f"wrote {printable(each.paths[0])}")
        _print_companions(result)
        if measured := [each for each in (*result.types, *result.other_types) if each.quality]:
            figures = {each.name.upper(): each.quality for each in measured if each.quality}
            print_qualities(figures, f"{result.source_perplexity:.3f}")
        print(f"Nothing was uploaded. To publish the release, run:\n  {printable_command(result.upload_command)}")


def _print_plan(result: convert.Release) -> None:
    types = [*result.types, *(each for each in result.other_types if each.action != "keep")]
    width = max((len(each.name) for each in types), default=0)
    for each in types:
        files = printable(each.paths[0])
        if len(each.paths) > 1:
            files += f" and {len(each.paths) - 1} more"
        facts = f"{each.name.upper():{width}}  {format_size(each.size):>10}  {each.bits_per_weight:5.2f} bpw"
        reason = f", since {printable(each.reason)}" if each.reason else ""
        print(f"would {each.action} {facts}  {files}{reason}")
    _print_companions(result)
    print(f"That needs {format_size(result.disk_needed)} of free disk space ({result.disk_needed:,} bytes).")


def _print_companions(result: convert.Release) -> None:
    for name, path in (("projector", result.projector), ("draft", result.draft), ("importance matrix", result.imatrix)):
        if path:
            print(f"with the {name} {printable(path)}")
