"""The quality of GGUF files in real llama.cpp, against their source."""

import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import IO, Any, Unpack

from gguf import Keys, TokenType

from convert.arrays import Array
from convert.chat.problems import tokens_of
from convert.checks import divergence, llama
from convert.checks.divergence import Predictions
from convert.containers.gguf_model import ModelFiles, read_model
from convert.containers.imatrix import is_imatrix
from convert.errors import InputError, UsageError, public_errors
from convert.extras import Extra, require_extras
from convert.fileio import user_path
from convert.jobs.converting import Conversion
from convert.model.checkpoint import Runnable, load_runnable
from convert.plan.destination import check_replaceable
from convert.publishing.plot import check_plot_format, draw_plot
from convert.remarks import Remarks
from convert.specs import KeySpec, ModelSpec, SourceSpec, TextSpec, values
from convert.specs.keywords import EvaluateKeywords, Paths, shows_keywords
from convert.specs.option import require_known
from convert.specs.texts import Text, local_files, texts
from convert.texts.chunks import read_chunks
from convert.write.partial_folder import write_if_changed
from convert.write.staging import require_space
from convert.write.writer import OnProgress, thread_count
from tokenizer.chat_templates import read_template_override, template_keys

EVALUATE_SPECS = (TextSpec, ModelSpec, SourceSpec, KeySpec)
EVALUATE_OPTIONS = (
    *("context", "tokens", "device", "lora", "chat_template"),
    *("revision", "mistral_format", "tensor_parallel"),
)
_ADVICE = "lower --tokens, or give another folder with --scratch"


@dataclass(frozen=True)
class Quality:
    """Each `_error` is a standard error."""

    path: Path
    size: int
    bits_per_weight: float
    kl_mean: float
    kl_mean_error: float
    kl_p99: float
    kl_p99_error: float
    top1_agreement: float  # the share of tokens at which the file and the source favour the same next one
    top1_agreement_error: float
    perplexity: float
    perplexity_error: float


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


@shows_keywords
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
    require_known(options, EVALUATE_OPTIONS)
    conversion = Conversion.of(options, threads, progress, EVALUATE_SPECS)
    given, plot_path = texts(text, "--text"), user_path(plot) if plot else None
    if not given:
        raise UsageError("evaluating needs text. Give --text FILE.")
    if scratch and not user_path(scratch).is_dir():
        raise UsageError(f"--scratch {scratch}: no such folder. Check the path.")
    is_gguf = user_path(source).suffix.lower() == ".gguf"
    require_extras(
        "evaluate", *(() if is_gguf else (Extra.TRANSFORMERS,)), Extra.LLAMA, *((Extra.PLOT,) if plot else ())
    )
    with public_errors():
        models = _models(files, conversion.remarks)
        if plot_path:
            check_plot_format(plot_path)
            check_replaceable([plot_path], [*local_files(given), *map(_path_of, models)])
            if not os.access(next(each for each in plot_path.absolute().parents if each.exists()), os.W_OK):
                raise UsageError(f"--plot {plot_path}: its folder cannot be written to. Choose another.")
        reference = _gguf_source(source, options) if is_gguf else _checkpoint_source(source, conversion, models[0])
        run = _Run(conversion, reference, models, given)
        of_source, qualities, failed = run.measure(user_path(scratch or tempfile.gettempdir()))
        if plot_path:
            points = [(each.path.name, each.size, each.kl_mean, each.kl_mean_error, each.kl_p99) for each in qualities]
            write_if_changed(plot_path, draw_plot(points, plot_path.suffix))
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
    )


class _Run:
    def __init__(
        self, conversion: Conversion, source: ModelFiles | Runnable, models: list[ModelFiles], given: tuple[Text, ...]
    ) -> None:
        self._conversion, self._source, self._models = conversion, source, models
        self._threads, self._spec = thread_count(conversion.threads, limit=None), conversion.request.text
        described = source.model if isinstance(source, Runnable) else source
        self._spec.check_context(described.own_keys.get("context_length"))
        for model in models:
            _require_same_tokens(model, described.keys)
            with _running(model, 0):
                pass
        self._flags = (
            conversion.remarks.run_flags if isinstance(source, Runnable) else llama.flags_in_keys(source.own_keys)
        )
        if self._flags:
            conversion.remarks.note(f"llama.cpp runs with {shlex.join(self._flags)}, which this model needs")
        keys = dict(described.keys)
        if template := conversion.request.keys.chat_template:
            keys |= template_keys(read_template_override(template))
        with _running(source if isinstance(source, ModelFiles) else models[0], 0) as runtime:
            keys |= {Keys.Tokenizer.ADD_BOS: runtime.bos is not None}  # a file need not say so
            keys |= {} if runtime.bos is None else {Keys.Tokenizer.BOS_ID: runtime.bos}
            self.chunks = read_chunks(given, runtime.tokenize, keys, self._spec, conversion.remarks)
        self._reference_size = divergence.reference_size(self.chunks, len(tokens_of(keys)))

    def measure(self, folder: Path) -> tuple[Predictions, list[Quality], list[Path]]:
        """A file that fails does not cost the others their results."""
        require_space(folder, f"the source's logits in {folder}", self._reference_size, _ADVICE)
        qualities, failures = [], {}
        with tempfile.TemporaryFile(dir=folder) as reference:
            of_source = divergence.save_reference(reference, self.chunks, self._source_logits(folder))
            if not of_source.are_finite:
                raise InputError("the source's logits hold NaN or infinity. Check it with `verify`.")
            for stage, model in enumerate(self._models, 1):
                try:
                    qualities.append(_quality(model, self._predictions(model, stage, reference), of_source))
                except InputError as error:
                    failures[_path_of(model).absolute()] = error
        if not qualities:
            raise next(iter(failures.values()))
        for failure in failures.values():
            self._conversion.remarks.warn(str(failure))
        return of_source, qualities, list(failures)

    def _predictions(self, model: ModelFiles, stage: int, reference: IO[bytes]) -> Predictions:
        predictions = divergence.compare(reference, self.chunks, self._logits(model, stage))
        if not predictions.are_finite:
            raise InputError(f"{_path_of(model)} gives logits that hold NaN or infinity. Check it with `verify`.")
        return predictions

    def _source_logits(self, folder: Path) -> Iterator[Array]:
        if isinstance(self._source, ModelFiles):
            return self._logits(self._source, 0)
        from convert.streaming.logits import streamed_logits

        return streamed_logits(
            self._source,
            self.chunks,
            divergence.scored_positions(self._spec.context),
            threads=self._threads,
            device=self._spec.device,
            scratch=folder,
            reserved=self._reference_size,
            advice=_ADVICE,
            progress=lambda done, total: self._report(0, done / total),
        )

    def _logits(self, model: ModelFiles, stage: int) -> Iterator[Array]:
        first = divergence.scored_positions(self._spec.context).start
        with _running(model, self._spec.context, self._threads, self._flags) as runtime:
            for number, ids in enumerate(self.chunks):
                self._report(stage, number / len(self.chunks))
                yield runtime.logits(ids.tolist(), first)
        self._report(stage, 1)

    def _report(self, stage: int, share: float) -> None:
        """The source and each file count alike."""
        if progress := self._conversion.progress:
            progress(int((stage + share) * self.chunks.size), (len(self._models) + 1) * self.chunks.size)


def _models(files: Paths, remarks: Remarks) -> list[ModelFiles]:
    """A pattern such as *.gguf also finds the other files of a split, projectors and importance matrices."""
    models: dict[Path, ModelFiles] = {}
    for path in values.existing_files(files, "the file"):
        if is_imatrix(path):
            remarks.note(f"left out {path}, which is no model but an importance matrix")
            continue
        model = read_model(path)
        if (kind := model.keys.get("general.type", "model")) == "model":
            models.setdefault(_path_of(model).resolve(), model)
        else:
            remarks.note(f"left out {path}, which is no model: its general.type is {kind!s:.40}")
    if not models:
        raise UsageError("there is no model to evaluate. Give at least one GGUF file of a model.")
    return list(models.values())


def _gguf_source(source: str | Path, options: Mapping[str, Any]) -> ModelFiles:
    for keyword in ("lora", "revision", "mistral_format", "tensor_parallel"):
        if options.get(keyword):
            raise UsageError(f"--{keyword.replace('_', '-')} is for a checkpoint, and --source is a GGUF file.")
    return read_model(values.existing_file(source, "--source"))


def _checkpoint_source(source: str | Path, conversion: Conversion, model: ModelFiles) -> Runnable:
    from convert.streaming.skeleton import require_class, usable_device

    usable_device(conversion.request.text.device)
    of_the_source = Remarks(quiet=True)
    split_rules = model.keys.get(Keys.Tokenizer.PRE)
    runnable = load_runnable(conversion.open_checkpoint(source), conversion.request, of_the_source, split_rules)
    require_class(runnable.family)
    for warning in of_the_source.warnings:
        conversion.remarks.warn(warning)
    conversion.remarks.run_flags = of_the_source.run_flags
    return runnable


def _path_of(model: ModelFiles) -> Path:
    return model.files[0].file.path


@contextmanager
def _running(model: ModelFiles, context: int, threads: int = 1, flags: Sequence[str] = ()) -> Iterator[llama.Llama]:
    try:
        with llama.running(_path_of(model), context, threads, flags) as runtime:
            yield runtime
    except llama.LoadError as error:
        raise InputError(f"llama.cpp cannot run {_path_of(model)}: {error}. Check it with `verify`.") from None


def _require_same_tokens(model: ModelFiles, source_keys: Mapping[str, Any]) -> None:
    """Converters name padding and added tokens differently, so only ordinary ones are compared."""
    tokens, expected = tokens_of(model.keys), tokens_of(source_keys)
    rows = zip(tokens, expected, source_keys.get(Keys.Tokenizer.TOKEN_TYPE, ()), strict=False)
    if len(tokens) != len(expected) or any(ours != theirs for ours, theirs, kind in rows if kind == TokenType.NORMAL):
        raise InputError(
            f"{_path_of(model)} has another vocabulary than --source ({len(tokens):,} and {len(expected):,} tokens). "
            "Give the model that it was made from."
        )


def _quality(model: ModelFiles, predictions: Predictions, of_source: Predictions) -> Quality:
    tensors = model.tensors.values()
    kl, tail = divergence.mean(predictions.divergences), divergence.percentile(predictions.divergences, 0.99)
    agreement = divergence.mean(predictions.favourites == of_source.favourites)
    return Quality(
        path=_path_of(model).absolute(),
        size=sum(file.file.size for file in model.files),
        bits_per_weight=8 * sum(each.size for each in tensors) / max(1, sum(prod(each.shape) for each in tensors)),
        kl_mean=kl.value,
        kl_mean_error=kl.error,
        kl_p99=tail.value,
        kl_p99_error=tail.error,
        top1_agreement=agreement.value,
        top1_agreement_error=agreement.error,
        perplexity=predictions.perplexity.value,
        perplexity_error=predictions.perplexity.error,
    )
