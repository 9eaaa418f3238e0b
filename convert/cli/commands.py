"""The commands: their arguments, and the call that each makes. The options that several share come from `specs`."""

import sys
import time
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option, Typer

import convert
from arch.drafts import DRAFT_CLASSES
from arch.registry.choice import supported_architectures
from convert import specs
from convert.cli import reports
from convert.cli.console import print_json, printable, reporting, require_output
from convert.cli.options import LACKING_FLAGS, MACHINE_FLAGS, CommandList, Keywords, command_class, with_options
from convert.errors import InputError, UsageError
from convert.tensor_types import OUTTYPES
from convert.version import __version__

Checkpoint = Annotated[str, Argument(help="A checkpoint's folder, or a Hub id.")]
Texts = Annotated[list[str], Option(metavar="FILE", help="Plain text, a data set, or `builtin`. Repeatable.")]
Threads = Annotated[
    int | None, Option(metavar="N", help="Default: one per core; up to 16 for copying, 4 for --remote.")
]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Verbose = Annotated[bool, Option("--verbose", help="Show each key and tensor, in a dry run too.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the plan; write nothing.")]
AllThreads = Annotated[int | None, Option(metavar="N", help="Default: one per core.")]

_FAILED = 1
# Flags of llama.cpp's convert_hf_to_gguf.py. The first ask for what happens anyway.
_UNNEEDED = ("--use-temp-file", "--no-lazy", "--disable-mistral-community-chat-template")

app = Typer(
    cls=CommandList,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_given: bool) -> None:
    if is_given:
        print(f"moe2gguf {__version__}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Convert Hugging Face MLA and MoE checkpoints to GGUF."""


def _print_supported_models(is_given: bool) -> None:
    if is_given:
        print("\n".join(sorted([*supported_architectures(), *DRAFT_CLASSES])))
        raise Exit


@app.command(cls=command_class("hf2gguf path/to/model --outtype q4_k_m", _UNNEEDED, LACKING_FLAGS))
@with_options(specs.Hf2ggufKeywords.__annotations__)
def hf2gguf(
    options: Keywords,
    model: Checkpoint,
    outfile: Annotated[
        str | None,
        Option(metavar="PATH", help="A file or folder. {ftype} stands for the type. Default: beside the model."),
    ] = None,
    outtype: Annotated[str, Option(metavar="TYPE", help=f"One of {', '.join(OUTTYPES)}.")] = "auto",
    vocab_only: Annotated[bool, Option("--vocab-only", help="Write the metadata and tokenizer alone.")] = False,
    mmproj: Annotated[bool, Option("--mmproj", help="Write the vision tower's projector alone.")] = False,
    dry_run: DryRun = False,
    threads: Threads = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
    print_supported_models: Annotated[
        bool,
        Option("--print-supported-models", callback=_print_supported_models, is_eager=True, help="List them and exit."),
    ] = False,
) -> None:
    """Convert a Hugging Face checkpoint to GGUF."""
    started = time.monotonic()
    with reporting(verbose=verbose) as display:
        result = convert.hf2gguf(
            model,
            outfile,
            outtype=outtype,
            vocab_only=vocab_only,
            mmproj=mmproj,
            dry_run=dry_run,
            threads=threads,
            progress=display.progress(),
            calibration_progress=display.progress("calibrating", in_bytes=False),
            **options,
        )
    if as_json:
        print_json(result)
    else:
        reports.print_result(result, time.monotonic() - started, verbose=verbose)


@app.command(cls=command_class("gguf2gguf model-BF16.gguf --outtype q4_k_m"))
@with_options(specs.Gguf2ggufKeywords.__annotations__)
def gguf2gguf(
    options: Keywords,
    file: Annotated[Path, Argument(help="A GGUF file, or any one file of a split.")],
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
    with reporting(verbose=verbose) as display:
        result = convert.gguf2gguf(
            file, outfile, outtype=outtype, dry_run=dry_run, threads=threads, progress=display.progress(), **options
        )
    if as_json:
        print_json(result)
    else:
        reports.print_result(result, time.monotonic() - started, verbose=verbose)


@app.command(cls=command_class("edit model.gguf --chat-template template.jinja"))
@with_options(specs.EditKeywords.__annotations__.keys() - {"scheduler"})
def edit(
    options: Keywords,
    file: Annotated[Path, Argument(help="A GGUF file, any one file of a split, or the folder of a release.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Show the changes; write nothing.")] = False,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Change the metadata of a GGUF model, and no tensor."""
    with reporting() as display:
        result = convert.edit(file, dry_run=dry_run, threads=threads, progress=display.progress("copying"), **options)
    (print_json if as_json else reports.print_edit)(result)


@app.command(cls=command_class("calibrate path/to/model --text calibration.txt"))
@with_options(specs.CalibrateKeywords.__annotations__)
def calibrate(
    options: Keywords,
    model: Checkpoint,
    text: Texts,
    outfile: Annotated[str | None, Option(metavar="PATH", help="A file or folder. Default: beside the model.")] = None,
    sensitivity: Annotated[
        bool, Option("--sensitivity", help="Also measure what each tensor's error costs, for --target-size.")
    ] = False,
    threads: AllThreads = None,
    as_json: AsJson = False,
) -> None:
    """Measure an importance matrix on a checkpoint."""
    with reporting() as display:
        result = convert.calibrate(
            model,
            text,
            outfile,
            sensitivity=sensitivity,
            threads=threads,
            progress=display.progress("calibrating", in_bytes=False),
            **options,
        )
    (print_json if as_json else reports.print_calibration)(result)


@app.command(cls=command_class("evaluate model.gguf --source path/to/model --text heldout.txt"))
@with_options(specs.EvaluateKeywords.__annotations__)
def evaluate(
    options: Keywords,
    files: Annotated[list[Path], Argument(help="GGUF files of one model.")],
    source: Annotated[str, Option(metavar="MODEL", help="The checkpoint or GGUF file to compare them with.")],
    text: Texts,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw divergence against size: PNG, SVG or PDF.")] = None,
    scratch: Annotated[Path | None, Option(metavar="DIR", help="For the source's logits. Default: TMPDIR.")] = None,
    threads: AllThreads = None,
    as_json: AsJson = False,
) -> None:
    """Measure how far GGUF files are from their source."""
    with reporting() as display:
        result = convert.evaluate(
            files,
            source,
            text,
            plot=plot,
            scratch=scratch,
            threads=threads,
            progress=display.progress("evaluating", in_bytes=False),
            **options,
        )
    (print_json if as_json else reports.print_evaluation)(result)
    if result.failed:
        raise Exit(InputError.exit_code)
    _require_within_limit([path.name for path in result.over_limit])


def _require_within_limit(over_limit: list[str]) -> None:
    if over_limit:
        print(f"FAILED: not within --max-kl: {printable(', '.join(over_limit))}", file=sys.stderr)
        raise Exit(_FAILED)


@app.command(cls=command_class("verify model.gguf --source path/to/model"))
def verify(
    file: Annotated[Path, Argument(help="A GGUF file, one file of a split, an imatrix, or a release's folder.")],
    source: Annotated[str | None, Option(metavar="DIR", help="The checkpoint to compare it with.")] = None,
    lora: Annotated[
        list[str] | None, Option(metavar="DIR[=SCALE]", help="An adapter that was merged into the file. Repeatable.")
    ] = None,
    mistral_format: Annotated[bool, Option("--mistral-format", help="Compare with Mistral's own files.")] = False,
    target_model_dir: Annotated[str | None, Option(metavar="DIR", help="The target, if the source is a draft.")] = None,
    logits: Annotated[bool, Option("--logits", help="Also run both, in llama.cpp and transformers.")] = False,
    layers: Annotated[int | None, Option(metavar="N", help="Run only the first N layers.")] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Check a GGUF model before publishing it."""
    with reporting() as display:
        result = convert.verify(
            file,
            source,
            lora=lora or (),
            mistral_format=mistral_format,
            target_model_dir=target_model_dir,
            logits=logits,
            layers=layers,
            threads=threads,
            progress=display.progress("checking"),
        )
    (print_json if as_json else reports.print_verification)(result)
    if not result.ok:
        raise Exit(_FAILED)


@app.command(cls=command_class("release path/to/model --types q8_0,q4_k_m --outdir release", lacking=MACHINE_FLAGS))
@with_options(specs.ReleaseKeywords.__annotations__)
def release(
    options: Keywords,
    source: Annotated[str, Argument(help="A checkpoint's folder, a Hub id or a GGUF file.")],
    outdir: Annotated[Path, Option(metavar="DIR", help="The folder to fill, or to complete.")],
    types: Annotated[
        list[str] | None,
        Option(
            metavar="LIST",
            help="Types, sizes and variants, as in q8_0,24G,q4_k_m:moe. Default: the release's, or bf16,q8_0,q4_k_m.",
        ),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be made or kept; write nothing.")] = False,
    threads: Threads = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Make verified GGUF files, checksums and a model card."""
    with reporting(verbose=verbose) as display:
        result = convert.release(
            source,
            outdir,
            types=",".join(types) if types else None,
            dry_run=dry_run,
            threads=threads,
            progress=display.progress(),
            calibration_progress=display.progress("calibrating", in_bytes=False),
            evaluation_progress=display.progress("evaluating", in_bytes=False),
            **options,
        )
    if as_json:
        print_json(result)
    else:
        (reports.print_release_plan if dry_run else reports.print_release)(result)
    _require_within_limit([name.upper() for name in result.over_limit])


@app.command(cls=command_class("info path/to/model"))
@with_options(["revision", *specs.MachineKeywords.__annotations__])
def info(
    options: Keywords,
    source: Annotated[str, Argument(help="A checkpoint's folder, a Hub id, a GGUF file or an importance matrix.")],
    key: Annotated[
        list[str] | None,
        Option(
            "--key", metavar="KEY", help="Print only this key of a GGUF file, in full; * is a wildcard. Repeatable."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what a model is, without reading its weights."""
    with reporting():
        found = convert.model_info(source, key=key or (), **options)
    if as_json:
        print_json(found)
        return
    if key:
        reports.print_keys(found.keys, is_bare=list(found.keys) == key and len(key) == 1)
    else:
        reports.print_overview(found)
    require_output()


@app.command(cls=command_class("lora2gguf path/to/adapter --base path/to/model", ["--no-lazy"], ["--bigendian"]))
@with_options(["override_kv"])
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
    dry_run: DryRun = False,
    threads: Threads = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", hidden=True)] = False,
) -> None:
    """Convert a LoRA adapter to a GGUF adapter."""
    with reporting(verbose=verbose) as display:
        result = convert.lora2gguf(
            adapter,
            base,
            outfile,
            base_model_id=base_model_id,
            outtype=outtype,
            dry_run=dry_run,
            trust_remote_code=trust_remote_code,
            threads=threads,
            progress=display.progress(),
            **options,
        )
    if as_json:
        print_json(result)
    else:
        (reports.print_adapter_plan if dry_run else reports.print_written)(result)


@app.command(cls=command_class("lora-merge --adapter first=0.7 --adapter second=0.3 --output merged"))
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
    with reporting() as display:
        result = convert.merge_loras(
            adapter,
            output,
            method=method,
            reference_index=reference_index,
            base_model=base_model,
            threads=threads,
            progress=display.progress(),
        )
    (print_json if as_json else reports.print_written)(result)


@app.command(cls=command_class("experts fuse path/to/model fused"))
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
    """Split, stack or fuse a checkpoint's experts."""
    if (merge_hf_path or split_hf_path) and (layout != "split" or source):
        raise UsageError("--merge_hf_path and --split_hf_path are for `split`, in place of SOURCE and OUTPUT.")
    source, output = source or merge_hf_path, output or split_hf_path
    if not source or not output:
        raise UsageError(f"give the source and the output: experts {layout} SOURCE OUTPUT.")
    with reporting() as display:
        result = convert.rewrite_experts(
            layout, source, output, max_shard_size=max_shard_size, threads=threads, progress=display.progress()
        )
    (print_json if as_json else reports.print_written)(result)


@app.command(cls=command_class("hf2npz path/to/model --outfile model.npz"))
@with_options(["tensor_parallel"])
def hf2npz(
    options: Keywords,
    source: Checkpoint,
    outfile: Annotated[Path, Option(metavar="FILE", help="The .npz file to write.")],
    dtype: Annotated[Literal["float16", "float32"], Option(help="The type of the arrays.")] = "float16",
    as_json: AsJson = False,
) -> None:
    """Export a checkpoint's tensors to one NumPy file."""
    with reporting() as display:
        result = convert.hf2npz(source, outfile, dtype=dtype, progress=display.progress(), **options)
    (print_json if as_json else reports.print_written)(result)
