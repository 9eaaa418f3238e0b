"""The `verify` and `release` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import convert
from convert.cli.console import print_json, reporting
from convert.cli.options import AsJson, Keywords, Threads, Verbose, with_options
from convert.cli.streams import printable, printable_command, printable_lines
from convert.jobs.release import RELEASE_SPECS

_FAILED = 1
_DETAILS_SHOWN = 200


def verify(
    file: Annotated[Path, Argument(help="A GGUF file, or any one file of a split.")],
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
            print(f"{check.name:19}{status}  {(chr(10) + ' ' * 25).join(details)}".rstrip())
        print(
            *(f"warning: {printable_lines(warning)}" for warning in result.warnings),
            "passed" if result.ok else "FAILED",
            sep="\n",
        )
    if not result.ok:
        raise Exit(_FAILED)


@with_options(*RELEASE_SPECS)
def release(
    options: Keywords,
    source: Annotated[str, Argument(help="A checkpoint's folder, a Hub id or a GGUF file.")],
    outdir: Annotated[Path, Option(metavar="DIR", help="The folder to fill, or to complete.")],
    types: Annotated[str, Option(help="Values of --outtype, with commas between.")] = "bf16,q8_0,q4_k_m",
    threads: Threads = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Make a verified set of GGUF files, with checksums and a model card."""
    with reporting(verbose=verbose) as progress:
        result = convert.release(source, outdir, types=types, threads=threads, progress=progress, **options)
    if as_json:
        print_json(result)
        return
    for path in result.paths:
        print(f"{'wrote' if path in result.written else 'kept'} {printable(path)}")
    if result.projector:
        print(f"with the projector {printable(result.projector)}")
    print(f"Nothing was uploaded. To publish the release, run:\n  {printable_command(result.upload_command)}")
