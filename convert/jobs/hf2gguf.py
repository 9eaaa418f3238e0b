"""The conversion of a checkpoint as one call."""

from pathlib import Path
from typing import Any

from convert.errors import public_errors
from convert.jobs.converting import Conversion
from convert.result import Result
from convert.specs.projector import check_projector_options
from convert.write.writer import OnProgress


def hf2gguf(
    source: str | Path,
    outfile: str | Path | None = None,
    *,
    outtype: str = "auto",
    vocab_only: bool = False,
    mmproj: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    progress: OnProgress | None = None,
    **options: Any,
) -> Result:
    """Convert the checkpoint in a folder, or the one that a Hub id names, to GGUF.

    With `mmproj`, the projector of its vision tower is written in place of the text model.
    `options` are the command's other flags, with underscores for dashes.
    `progress` is called with the bytes of tensor data written so far and their total.
    Warnings and notes go to the logger "moe2gguf" as they arise, and are in the result.

    Raises UsageError, InputError or StorageError.
    """
    conversion = Conversion.of(options, threads, progress)
    output = conversion.request.output(outtype, outfile)
    if mmproj:
        check_projector_options(conversion.request, output, vocab_only=vocab_only)
    with public_errors():
        imatrix = conversion.read_imatrix()
        # A tower is a small part of a model on the Hub, so only its bytes are fetched.
        is_read_by_ranges = dry_run or (mmproj and not conversion.request.run.scheduler)
        checkpoint = conversion.open_checkpoint(source, headers_only=is_read_by_ranges)
        if mmproj:
            loaded = conversion.load_projector(checkpoint)
        else:
            advice = "the same command with --mmproj writes the projector" if checkpoint.has_supported_tower else ""
            loaded = conversion.load_checkpoint(checkpoint, vocab_only=vocab_only, tower_advice=advice)
        return conversion.convert(loaded, output, imatrix, dry_run=dry_run)
