"""The `calibrate` and `evaluate` commands."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import convert
from convert.cli.console import print_json, printable, reporting, require_output
from convert.cli.options import AsJson, Keywords, with_options
from convert.containers.imatrix import FEW_TOKENS
from convert.jobs.calibrate import CALIBRATE_OPTIONS, CALIBRATE_SPECS
from convert.jobs.evaluate import EVALUATE_OPTIONS, EVALUATE_SPECS
from convert.units import format_size

Texts = Annotated[list[str], Option(metavar="FILE", help="Plain text, or a data set of conversations. Repeatable.")]
AllThreads = Annotated[int | None, Option(metavar="N", help="Default: one per core.")]


@with_options(*CALIBRATE_SPECS, only=CALIBRATE_OPTIONS)
def calibrate(
    options: Keywords,
    model: Annotated[str, Argument(help="A checkpoint's folder, or a Hub id.")],
    text: Texts,
    outfile: Annotated[str | None, Option(metavar="PATH", help="A file or folder. Default: beside the model.")] = None,
    sensitivity: Annotated[
        bool, Option("--sensitivity", help="Also measure what each tensor's error costs, for --target-size.")
    ] = False,
    threads: AllThreads = None,
    as_json: AsJson = False,
) -> None:
    """Measure an importance matrix on a checkpoint, one layer at a time."""
    with reporting(activity="calibrating", in_bytes=False) as progress:
        result = convert.calibrate(
            model, text, outfile, sensitivity=sensitivity, threads=threads, progress=progress, **options
        )
    if as_json:
        print_json(result)
        return
    facts = [f"{result.entries:,} entries", f"{result.tokens:,} tokens in {result.chunks:,} chunks"]
    if result.experts:
        covered = result.experts - len(result.rare_experts)
        facts.append(f"{covered:,} of {result.experts:,} experts saw at least {FEW_TOKENS} tokens")
    print(f"wrote {printable(result.path)}\n{'; '.join(facts)}")


@with_options(*EVALUATE_SPECS, only=EVALUATE_OPTIONS)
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
    """Measure how far GGUF files are from their source, in real llama.cpp."""
    with reporting(activity="evaluating", in_bytes=False) as progress:
        result = convert.evaluate(
            files, source, text, plot=plot, scratch=scratch, threads=threads, progress=progress, **options
        )
    if as_json:
        print_json(result)
    else:
        names = [each.path.name for each in result.files]
        by_name = {
            each.path.name if names.count(each.path.name) == 1 else str(each.path): each for each in result.files
        }
        print_qualities(by_name, f"{result.source_perplexity:.3f} ± {result.source_perplexity_error:.3f}")
        print(f"{result.scored_tokens:,} tokens scored in {result.chunks:,} chunks; ± is one standard error")
        if result.plot:
            print(f"wrote {printable(result.plot)}")
        require_output()
    if result.failed:
        raise Exit(convert.InputError.exit_code)


def print_qualities(by_name: Mapping[str, convert.Quality], source_perplexity: str) -> None:
    rows: list[tuple[str, ...]] = [
        ("file", "size", "bits/weight", "mean KL", "99th percentile KL", "top-1 agreement", "perplexity"),
        ("source", *[""] * 5, source_perplexity),
    ]
    for name, each in by_name.items():
        rows.append(
            (
                printable(name),
                format_size(each.size),
                f"{each.bits_per_weight:.2f}",
                f"{each.kl_mean:.3g} ± {each.kl_mean_error:.2g}",
                f"{each.kl_p99:.3g} ± {each.kl_p99_error:.2g}",
                f"{each.top1_agreement:.1%} ± {each.top1_agreement_error:.1%}",
                f"{each.perplexity:.3f} ± {each.perplexity_error:.3f}",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures in rows:
        print(name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), sep="  ")
