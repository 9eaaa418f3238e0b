"""The conversion as one call."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from convert.errors import public_errors
from convert.plan.build import build_plan
from convert.plan.model import Plan
from convert.plan.modelfile import modelfile_for
from convert.plan.options import ConversionOptions, Options
from convert.plan.reading import read_model
from convert.remarks import Remarks
from convert.result import Result
from convert.sources.checkpoint import Checkpoint, open_checkpoint
from convert.write.partial_folder import write_if_changed
from convert.write.staging import Staging
from convert.write.writer import OnProgress, finished, thread_count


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
    parsed, remarks = Options.parse(options, outfile, outtype, vocab_only=vocab_only), Remarks()
    thread_count(threads)
    with public_errors():
        model = read_model(open_source(source, options, headers_only=dry_run), parsed, remarks)
        plan = build_plan(model, parsed, remarks)
        modelfile = None if model.ollama_settings is None else modelfile_for(plan.path, model.ollama_settings)
        if not dry_run:
            with writing([plan], threads, options, progress, remarks):
                pass
        if modelfile and not dry_run:
            write_if_changed(*modelfile)
    return replace(Result.of(plan, remarks, dry_run=dry_run), modelfile=modelfile[0].absolute() if modelfile else None)


def open_source(source: str | Path, options: ConversionOptions, *, headers_only: bool = False) -> Checkpoint:
    return open_checkpoint(
        source,
        revision=options.get("revision"),
        remote=options.get("remote", False),
        headers_only=headers_only,
        mistral_format=options.get("mistral_format", False),
    )


def writing(
    plans: Sequence[Plan],
    threads: int | None,
    options: ConversionOptions,
    progress: OnProgress | None,
    remarks: Remarks,
) -> AbstractContextManager[list[Staging]]:
    """Write plans of one model, here or on the cluster that the options name. The block may still refuse them."""
    if plans and (address := options.get("scheduler")):
        from convert.write.cluster import finished_on_cluster

        return finished_on_cluster(plans, address, threads, progress, remarks)
    return finished(plans, thread_count(threads, remote=options.get("remote", False)), progress, remarks)
