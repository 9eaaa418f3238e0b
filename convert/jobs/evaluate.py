"""The quality of GGUF files in real llama.cpp, against their source."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from gguf import Keys

from convert.checks.plot import Point, check_plot_format, draw_plot, short_labels
from convert.containers.gguf_model import ModelFiles, read_model
from convert.containers.imatrix import is_imatrix
from convert.errors import UsageError, public_errors
from convert.extras import Extra, require_extras
from convert.fileio import user_path
from convert.model.checkpoint import Runnable
from convert.partial import write_if_changed
from convert.pipeline.conversion import Conversion
from convert.pipeline.evaluator import Evaluator, Quality, runnable_source, warn_of_damage
from convert.plan.destination import check_replaceable
from convert.remarks import Remarks
from convert.specs import EvaluateKeywords, takes_options, values
from convert.specs.declaration import flag_of
from convert.specs.values import Paths, local_files, texts
from convert.threads import OnProgress

_ADVICE = "lower --tokens, or give another folder with --scratch"


@dataclass(frozen=True)
class Evaluation:
    files: tuple[Quality, ...]
    failed: tuple[Path, ...]  # those that could not be run; a warning says why
    source_perplexity: float
    source_perplexity_error: float
    chunks: int
    scored_tokens: int
    plot: Path | None
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    over_limit: tuple[Path, ...] = ()  # those whose mean KL divergence is above the option `max_kl`


@takes_options
def evaluate(
    files: Paths,
    source: str | Path,
    text: Paths,
    *,
    plot: str | Path | None = None,
    scratch: str | Path | None = None,
    threads: int | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[EvaluateKeywords],
) -> Evaluation:
    """Run GGUF files in llama.cpp on files of text, and compare their predictions with those of their source.

    `source` is a checkpoint or a GGUF file. `progress` is called with the units of work done and their total.
    """
    conversion = Conversion.of(options, threads, progress)
    given = texts(text, "--text")
    plot_path = user_path(plot) if plot else None
    if not given:
        raise UsageError("evaluating needs text. Give --text FILE, or --text builtin.")
    if scratch and not user_path(scratch).is_dir():
        raise UsageError(f"--scratch {scratch}: no such folder. Check the path.")
    is_gguf = user_path(source).suffix.lower() == ".gguf"
    runtimes = [Extra.LLAMA] if is_gguf else [Extra.TRANSFORMERS, Extra.LLAMA]
    require_extras({"evaluate": runtimes, "--plot": [Extra.PLOT] if plot else []})
    with public_errors():
        models = _models(files, conversion.remarks)
        if plot_path:
            check_plot_format(plot_path)
            check_replaceable([plot_path], [*local_files(given), *(each.path for each in models)])
            if not os.access(next(each for each in plot_path.absolute().parents if each.exists()), os.W_OK):
                raise UsageError(f"--plot {plot_path}: its folder cannot be written to. Choose another.")
        reference: ModelFiles | Runnable
        if is_gguf:
            reference = _gguf_source(source, options)
        else:
            split_rules = models[0].keys.get(Keys.Tokenizer.PRE)
            reference = runnable_source(conversion.open_checkpoint(source), conversion, split_rules)
        run = Evaluator(conversion, reference, models, given)
        of_source, qualities, failed = run.measure(models, user_path(scratch or tempfile.gettempdir()), _ADVICE)
        warn_of_damage(qualities, of_source.perplexity.value, conversion.remarks)
        if plot_path:
            title, labels = short_labels([each.path for each in qualities])
            points = [
                Point(label, each.size, each.bits_per_weight, each.kl_mean, each.kl_mean_error)
                for label, each in zip(labels, qualities, strict=True)
            ]
            write_if_changed(plot_path, draw_plot(title, points, plot_path.suffix))
    return Evaluation(
        files=tuple(qualities),
        failed=tuple(failed),
        source_perplexity=of_source.perplexity.value,
        source_perplexity_error=of_source.perplexity.error,
        chunks=len(run.chunks),
        scored_tokens=len(of_source.losses),
        plot=plot_path and plot_path.absolute(),
        warnings=tuple(conversion.remarks.warnings),
        notes=tuple(conversion.remarks.notes),
        over_limit=tuple(each.path for each in qualities if conversion.request.gate.refuses(each.kl_mean)),
    )


def _models(files: Paths, remarks: Remarks) -> list[ModelFiles]:
    """A pattern such as *.gguf also finds the other files of a split, projectors and importance matrices."""
    models: dict[Path, ModelFiles] = {}
    for path in values.existing_files(files, "the file"):
        if is_imatrix(path):
            remarks.note(f"left out {path}, which is no model but an importance matrix")
            continue
        model = read_model(path)
        if (kind := model.keys.get("general.type", "model")) == "model":
            models.setdefault(model.path.resolve(), model)
        else:
            remarks.note(f"left out {path}, which is no model: its general.type is {kind!s:.40}")
    if not models:
        raise UsageError("there is no model to evaluate. Give at least one GGUF file of a model.")
    return list(models.values())


def _gguf_source(source: str | Path, options: Mapping[str, Any]) -> ModelFiles:
    for keyword in ("lora", "remote", "revision", "mistral_format", "tensor_parallel"):
        if options.get(keyword):
            raise UsageError(f"{flag_of(keyword)} is for a checkpoint, and --source is a GGUF file.")
    return read_model(values.existing_file(source, "--source"))
