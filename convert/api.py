"""The conversion as one call."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Literal

from convert.errors import UsageError, public_errors
from convert.plan.build import build_plan
from convert.plan.choice import TypeChoice, parse_outtype, parse_patterns, parse_type
from convert.plan.options import Options
from convert.plan.splits import SplitLimits
from convert.remarks import Remarks
from convert.result import Result, TensorInfo, bits_per_weight
from convert.sources.checkpoint import open_checkpoint
from convert.units import parse_size
from convert.write.writer import write

_MAX_DEFAULT_THREADS = 16


def hf2gguf(
    source: str | Path,
    outfile: str | Path | None = None,
    *,
    outtype: str = "auto",
    fp8_as_q8: bool = False,
    imatrix: str | Path | None = None,
    recipe: str | None = None,
    pure: bool = False,
    tensor_type: str | Iterable[str] | Mapping[str, str] = (),
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    mtp: Literal["omit", "keep", "only"] = "omit",
    remote: bool = False,
    revision: str | None = None,
    vocab_only: bool = False,
    dry_run: bool = False,
    strict: bool = False,
    model_name: str | None = None,
    metadata: str | Path | None = None,
    tokenizer_pre: str | None = None,
    chat_template: str | Path | None = None,
    split_max_size: int | str = 0,
    split_max_tensors: int = 0,
    no_tensor_first_split: bool = False,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Result:
    """Convert the checkpoint in a folder, or the one that a Hub id names, to GGUF.

    The keywords are the command's options; `mtp` is "keep" for --keep-mtp and "only" for --mtp.
    `tensor_type` takes "PATTERN=TYPE" strings, or a mapping from pattern to type.
    `progress` is called with the bytes of tensor data written so far and their total.
    Warnings and notes go to the logger "moe2gguf" as they arise, and are in the result.

    Raises UsageError, InputError or StorageError.
    """
    if threads is not None and threads < 1:
        raise UsageError("--threads must be at least 1.")
    types = TypeChoice(
        outtype=parse_outtype(outtype),
        fp8_as_q8=fp8_as_q8,
        recipe=recipe and recipe.lower(),
        pure=pure,
        patterns=parse_patterns(tensor_type),
        output_type=parse_type(output_tensor_type, "--output-tensor-type") if output_tensor_type else None,
        embedding_type=parse_type(token_embedding_type, "--token-embedding-type") if token_embedding_type else None,
    )
    options = Options(
        outfile=outfile,
        types=types,
        imatrix=Path(imatrix) if imatrix else None,
        vocab_only=vocab_only,
        model_name=model_name,
        metadata=Path(metadata) if metadata else None,
        tokenizer_pre=tokenizer_pre,
        chat_template=Path(chat_template) if chat_template else None,
        strict=strict,
        mtp=mtp,
        split=SplitLimits(parse_size(split_max_size, "--split-max-size"), split_max_tensors, no_tensor_first_split),
    )
    remarks = Remarks()
    with public_errors():
        checkpoint = open_checkpoint(source, revision=revision, remote=remote, headers_only=dry_run)
        plan = build_plan(checkpoint, options, remarks)
        if not dry_run:
            threads = threads or max(_default_threads(), checkpoint.store.parallel_reads)
            write(plan, threads, progress or (lambda done, total: None), remarks)
    tensors = tuple(TensorInfo(each.name, each.type.name, each.shape, each.size) for each in plan.tensors)
    return Result(
        paths=tuple(file.path.absolute() for file in plan.files),
        size=plan.size,
        architecture=plan.architecture,
        outtype=plan.outtype,
        bits_per_weight=bits_per_weight(tensors),
        dry_run=dry_run,
        tensors=tensors,
        warnings=tuple(remarks.warnings),
        notes=tuple(remarks.notes),
    )


def _default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_DEFAULT_THREADS)
