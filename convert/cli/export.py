"""The `experts` and `hf2npz` commands."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import convert
from convert.cli.console import print_json, print_written, reporting
from convert.cli.options import AsJson, Keywords, Threads, with_options
from convert.specs import SourceSpec


def experts(
    layout: Annotated[Literal["split", "stack", "fuse"], Argument(help="The layout to write.")],
    source: Annotated[str | None, Argument(help="A checkpoint's folder, or a Hub id.")] = None,
    output: Annotated[Path | None, Argument(help="A new folder for the result.")] = None,
    max_shard_size: Annotated[str, Option(metavar="SIZE", help="The largest shard; 0 is no limit.")] = "5G",
    merge_hf_path: Annotated[str | None, Option("--merge_hf_path", help="VeOmni's name for SOURCE.")] = None,
    split_hf_path: Annotated[Path | None, Option("--split_hf_path", help="VeOmni's name for OUTPUT.")] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Rewrite a checkpoint with its experts one by one, stacked or fused."""
    if (merge_hf_path or split_hf_path) and (layout != "split" or source):
        raise convert.UsageError("--merge_hf_path and --split_hf_path are for `split`, in place of SOURCE and OUTPUT.")
    source, output = source or merge_hf_path, output or split_hf_path
    if not source or not output:
        raise convert.UsageError(f"give the source and the output: experts {layout} SOURCE OUTPUT.")
    with reporting() as progress:
        result = convert.rewrite_experts(
            layout, source, output, max_shard_size=max_shard_size, threads=threads, progress=progress
        )
    (print_json if as_json else print_written)(result)


@with_options(SourceSpec, only=["tensor_parallel"])
def hf2npz(
    options: Keywords,
    source: Annotated[str, Argument(help="A checkpoint's folder, or a Hub id.")],
    outfile: Annotated[Path, Option(metavar="FILE", help="The .npz file to write.")],
    dtype: Annotated[Literal["float16", "float32"], Option(help="The type of the arrays.")] = "float16",
    as_json: AsJson = False,
) -> None:
    """Export a checkpoint's tensors to one NumPy file."""
    with reporting() as progress:
        result = convert.hf2npz(source, outfile, dtype=dtype, progress=progress, **options)
    (print_json if as_json else print_written)(result)
