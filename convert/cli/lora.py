"""The `lora2gguf` and `lora-merge` commands."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import convert
from convert.cli.console import print_json, print_written, printable, reporting, require_output
from convert.cli.options import AsJson, Keywords, Threads, Verbose, with_options
from convert.errors import UsageError
from convert.result import Result
from convert.specs import KeySpec
from convert.units import format_size


@with_options(KeySpec, only=["override_kv"])
def lora2gguf(
    options: Keywords,
    adapter: Annotated[Path, Argument(help="A PEFT adapter's folder.")],
    base: Annotated[str | None, Option(help="The base model's folder or Hub id. Default: the adapter's own.")] = None,
    base_model_id: Annotated[str | None, Option(metavar="ID", help="A Hub id, which overrides --base.")] = None,
    outfile: Annotated[
        str | None,
        Option(metavar="PATH", help="A file or folder. {ftype} stands for the type. Default: in the adapter's folder."),
    ] = None,
    outtype: Annotated[str, Option(metavar="TYPE", help="f32, f16, bf16, q8_0 or auto.")] = "f32",
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan; write nothing.")] = False,
    threads: Threads = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
    # The other flags of llama.cpp's convert_lora_to_gguf.py. --no-lazy changes nothing in its output.
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", hidden=True)] = False,
    no_lazy: Annotated[bool, Option("--no-lazy", hidden=True)] = False,
    bigendian: Annotated[bool, Option("--bigendian", hidden=True)] = False,
) -> None:
    """Convert a LoRA adapter to a GGUF adapter."""
    if bigendian:
        raise UsageError(
            "--bigendian is not supported: files are little-endian; gguf-convert-endian can swap one afterwards. "
            "Leave it out."
        )
    with reporting(verbose=verbose) as progress:
        result = convert.lora2gguf(
            adapter,
            base,
            outfile,
            base_model_id=base_model_id,
            outtype=outtype,
            dry_run=dry_run,
            trust_remote_code=trust_remote_code,
            threads=threads,
            progress=progress,
            **options,
        )
    if as_json:
        print_json(result)
    else:
        (_print_plan if dry_run else print_written)(result)


def _print_plan(result: Result) -> None:
    width = max(len(tensor.name) for tensor in result.tensors)
    for tensor in result.tensors:
        print(f"{tensor.name:{width}}  {tensor.type:5} {' x '.join(map(str, tensor.shape))}")
    print(f"would write {printable(result.paths[0])}\n{format_size(result.size)} in all")
    require_output()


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
