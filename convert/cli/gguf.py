"""The `gguf2gguf` and `edit` commands."""

import json
import time
from difflib import unified_diff
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import convert
from convert.cli.console import print_json, printable, reporting, require_output
from convert.cli.hf2gguf import print_result
from convert.cli.options import AsJson, DryRun, Keywords, Threads, Verbose, with_options
from convert.specs import GGUF_SPECS, KeySpec, RunSpec
from convert.specs.option import options_of
from convert.tensor_types import OUTTYPES

GgufPath = Annotated[Path, Argument(help="A GGUF file, or any one file of a split.")]

_CHARACTERS_SHOWN = 100
_LINES_SHOWN = 40
_LINES_COMPARED = 2000  # comparing takes quadratic time


@with_options(*GGUF_SPECS)
def gguf2gguf(
    options: Keywords,
    file: GgufPath,
    outfile: Annotated[
        str | None,
        Option(metavar="PATH", help="A file or folder. {ftype} stands for the type. Default: beside the input."),
    ] = None,
    outtype: Annotated[
        str, Option(metavar="TYPE", help=f"One of {', '.join(OUTTYPES)}. auto keeps each tensor's bytes.")
    ] = "auto",
    dry_run: DryRun = False,
    threads: Threads = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Split, merge, quantise or dequantise a GGUF model."""
    started = time.monotonic()
    with reporting(verbose=verbose) as progress:
        result = convert.gguf2gguf(
            file, outfile, outtype=outtype, dry_run=dry_run, threads=threads, progress=progress, **options
        )
    if as_json:
        print_json(result)
    else:
        print_result(result, time.monotonic() - started, verbose=verbose)


@with_options(KeySpec, RunSpec, only=[*options_of(KeySpec), "strict"])
def edit(
    options: Keywords,
    file: Annotated[Path, Argument(help="A GGUF file, any one file of a split, or the folder of a release.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Show the changes; write nothing.")] = False,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Change the metadata of a GGUF model, and no tensor."""
    with reporting(activity="copying") as progress:
        result = convert.edit(file, dry_run=dry_run, threads=threads, progress=progress, **options)
    if as_json:
        print_json(result)
        return
    for change in result.changes:
        print(*map(printable, _lines(change)), sep="\n")
    for path in result.paths:
        print(f"{'would write' if dry_run else 'wrote'} {printable(path)}")
    if not result.paths:
        print(f"nothing changes, so {printable(result.path)} is left as it is")
    if dry_run:
        require_output()


def _lines(change: convert.KeyChange) -> list[str]:
    old, new = _shown(change.old), _shown(change.new)
    if change.old_type is None:
        return [f"added {change.key}: {new} ({change.new_type})"]
    if change.new_type is None:
        return [f"removed {change.key}: {old}"]
    if change.old_type != change.new_type:
        return [f"changed {change.key}: {old} ({change.old_type}) -> {new} ({change.new_type})"]
    if change.new_type != "STRING" or max(len(change.old), len(change.new)) < _CHARACTERS_SHOWN:
        return [f"changed {change.key}: {old} -> {new}"]
    before, after = (text.split("\n")[:_LINES_COMPARED] for text in (change.old, change.new))
    differences = [f"  {line}" for line in unified_diff(before, after, n=0, lineterm="")][2:]
    if len(differences) > _LINES_SHOWN:
        differences[_LINES_SHOWN:] = [f"  and {len(differences) - _LINES_SHOWN} more lines; --json has both texts"]
    return [f"changed {change.key}:", *differences]


def _shown(value: Any) -> str:
    text = f"{value:.7g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}... ({len(text):,} characters)"
