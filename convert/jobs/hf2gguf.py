"""The conversion of a checkpoint as one call."""

from pathlib import Path
from typing import Any

from convert.errors import public_errors
from convert.jobs.converting import Conversion
from convert.result import Result
from convert.write.writer import OnProgress


def hf2gguf(
    source: str | Path,
    outfile: str | Path | None = None,
    *,
    outtype: str = "auto",
    vocab_only: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    progress: OnProgress | None = None,
    **options: Any,
) -> Result:
    """Convert the checkpoint in a folder, or the one that a Hub id names, to GGUF.

    `options` are the command's other flags, with underscores for dashes.
    `progress` is called with the bytes of tensor data written so far and their total.
    Warnings and notes go to the logger "moe2gguf" as they arise, and are in the result.

    Raises UsageError, InputError or StorageError.
    """
    conversion = Conversion.of(options, threads, progress)
    output = conversion.request.output(outtype, outfile)
    with public_errors():
        imatrix = conversion.read_imatrix()
        loaded = conversion.load_checkpoint(source, vocab_only=vocab_only, headers_only=dry_run)
        return conversion.convert(loaded, output, imatrix, dry_run=dry_run)
