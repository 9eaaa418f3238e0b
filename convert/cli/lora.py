"""The `lora2gguf` and `lora-merge` commands."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import convert
from convert.cli.console import print_json, print_written, reporting
from convert.cli.options import AsJson, Threads


def lora2gguf(
    adapter: Annotated[Path, Argument(help="A PEFT adapter's folder.")],
    base: Annotated[str | None, Option(help="The base model's folder or Hub id. Default: the adapter's own.")] = None,
    outfile: Annotated[str | None, Option(metavar="PATH", help="Default: in the adapter's folder.")] = None,
    outtype: Annotated[str, Option(metavar="TYPE", help="f32, f16 or bf16.")] = "f32",
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Convert a LoRA adapter to a GGUF adapter."""
    with reporting() as progress:
        result = convert.lora2gguf(adapter, base, outfile, outtype=outtype, threads=threads, progress=progress)
    (print_json if as_json else print_written)(result)


def lora_merge(
    adapter: Annotated[list[str], Option(metavar="PATH[=WEIGHT]", help="An adapter's folder. Repeatable.")],
    output: Annotated[Path, Option(metavar="DIR", help="A new folder for the result.")],
    method: Annotated[Literal["linear", "slerp", "cat"], Option(help="How to merge.")] = "linear",
    reference_index: Annotated[int, Option(metavar="N", help="The adapter whose config and tokenizer are kept.")] = 0,
    base_model: Annotated[str | None, Option(metavar="NAME", help="Default: the reference adapter's own.")] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Merge LoRA adapters of one base model into one adapter."""
    with reporting() as progress:
        result = convert.merge_loras(
            adapter,
            output,
            method=method,
            reference_index=reference_index,
            base_model=base_model,
            threads=threads,
            progress=progress,
        )
    (print_json if as_json else print_written)(result)
