"""The conversion as one call."""

from pathlib import Path
from typing import Unpack

from convert.errors import public_errors
from convert.plan.build import build_plan
from convert.plan.options import ConversionOptions, Options
from convert.plan.reading import read_model
from convert.remarks import Remarks
from convert.result import Result
from convert.sources.checkpoint import open_checkpoint
from convert.write.writer import OnProgress, thread_count, write


def hf2gguf(
    source: str | Path,
    outfile: str | Path | None = None,
    *,
    outtype: str = "auto",
    vocab_only: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[ConversionOptions],
) -> Result:
    """Convert the checkpoint in a folder, or the one that a Hub id names, to GGUF.

    `progress` is called with the bytes of tensor data written so far and their total.
    Warnings and notes go to the logger "moe2gguf" as they arise, and are in the result.

    Raises UsageError, InputError or StorageError.
    """
    remote, remarks = options.get("remote", False), Remarks()
    threads = thread_count(threads, remote=remote)
    parsed = Options.parse(options, outfile, outtype, vocab_only=vocab_only)
    with public_errors():
        checkpoint = open_checkpoint(source, revision=options.get("revision"), remote=remote, headers_only=dry_run)
        plan = build_plan(read_model(checkpoint, parsed, remarks), parsed, remarks)
        if not dry_run:
            write(plan, threads, progress, remarks)
    return Result.of(plan, remarks, dry_run=dry_run)
