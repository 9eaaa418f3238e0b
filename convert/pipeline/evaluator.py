"""GGUF files run in llama.cpp on a text, against their source's predictions."""

import shlex
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from gguf import Keys, TokenType

from convert.arrays import Array
from convert.chat.problems import tokens_of
from convert.checks import divergence, llama
from convert.checks.divergence import Predictions
from convert.checks.grades import DAMAGED, grade_of
from convert.containers.gguf_model import ModelFiles
from convert.errors import InputError
from convert.model.checkpoint import Runnable, load_runnable
from convert.partial import require_space
from convert.pipeline.conversion import Conversion
from convert.plan.running import flags_in_keys
from convert.remarks import Remarks, doing
from convert.result import bits_per_weight
from convert.sources.checkpoint import Checkpoint
from convert.specs.values import Text
from convert.texts.chunks import read_chunks
from convert.threads import thread_count
from tokenizer.chat_templates import read_template_override, template_keys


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
    grade: str = ""  # excellent, good, fair, poor or damaged


class Evaluator:
    def __init__(
        self, conversion: Conversion, source: ModelFiles | Runnable, models: list[ModelFiles], given: tuple[Text, ...]
    ) -> None:
        self._conversion, self._source = conversion, source
        self._stages = 1  # the source, and each file
        self._threads = thread_count(conversion.threads, limit=None)
        self._spec = conversion.request.text
        described = source.model if isinstance(source, Runnable) else source
        self._spec.check_context(described.own_keys.get("context_length"))
        tokenizer = source if isinstance(source, ModelFiles) else models[0]
        for model in models:
            _require_same_tokens(model, described.keys)
            if model is not tokenizer:
                with _running(model, 0):  # so that it is refused before the source runs
                    pass
        in_keys = flags_in_keys(described.architecture, described.own_keys)
        self.flags = conversion.remarks.run_flags if isinstance(source, Runnable) else in_keys
        if self.flags:
            conversion.remarks.note(f"llama.cpp runs with {shlex.join(self.flags)}, which this model needs")
        keys = dict(described.keys)
        if template := conversion.request.keys.chat_template:
            keys |= template_keys(read_template_override(template))
        with _running(tokenizer, 0) as runtime:
            keys[Keys.Tokenizer.ADD_BOS] = runtime.bos is not None  # a file need not say so
            if runtime.bos is not None:
                keys[Keys.Tokenizer.BOS_ID] = runtime.bos
            self.chunks = read_chunks(given, runtime.tokenize, keys, self._spec, conversion.remarks)
        self._reference_size = divergence.reference_size(self.chunks, len(tokens_of(keys)))

    def measure(
        self, models: Sequence[ModelFiles], folder: Path, advice: str
    ) -> tuple[Predictions, list[Quality], list[Path]]:
        """A file that fails does not cost the others their results. `advice` is for when the folder lacks space."""
        require_space(folder, f"the source's logits in {folder}", self._reference_size, advice)
        self._stages = len(models) + 1
        qualities, failures = [], {}
        with tempfile.TemporaryFile(dir=folder) as reference:
            logits = self._source_logits(folder, advice)
            of_source = divergence.save_reference(reference, self.chunks, logits, self._threads)
            if not of_source.are_finite:
                raise InputError("the source's logits hold NaN or infinity. Check it with `verify`.")
            for stage, model in enumerate(models, 1):
                try:
                    qualities.append(_quality(model, self._predictions(model, stage, reference), of_source))
                except InputError as error:
                    failures[model.path.absolute()] = error
        if not qualities:
            raise next(iter(failures.values()))
        for failure in failures.values():
            self._conversion.remarks.warn(str(failure))
        return of_source, qualities, list(failures)

    def _predictions(self, model: ModelFiles, stage: int, reference: IO[bytes]) -> Predictions:
        predictions = divergence.compare(reference, self.chunks, self._logits(model, stage), self._threads)
        if not predictions.are_finite:
            raise InputError(f"{model.path} gives logits that hold NaN or infinity. Check it with `verify`.")
        return predictions

    def _source_logits(self, folder: Path, advice: str) -> Iterator[Array]:
        if isinstance(self._source, ModelFiles):
            return self._logits(self._source, 0)
        from convert.layerwise.logits import streamed_logits

        return streamed_logits(
            self._source,
            self.chunks,
            divergence.scored_positions(self._spec.context),
            threads=self._threads,
            device=self._spec.device,
            scratch=folder,
            reserved=self._reference_size,
            advice=advice,
            progress=lambda done, total: self._report(0, done / total),
        )

    def _logits(self, model: ModelFiles, stage: int) -> Iterator[Array]:
        first = divergence.scored_positions(self._spec.context).start
        activity = doing(f"evaluating, file {stage} of {self._stages - 1}" if stage else "running the source")
        with activity, _running(model, self._spec.context, self._threads, self.flags) as runtime:
            for number, ids in enumerate(self.chunks):
                self._report(stage, number / len(self.chunks))
                yield runtime.logits(ids.tolist(), first)
        self._report(stage, 1)

    def _report(self, stage: int, share: float) -> None:
        """The source and each file count alike."""
        if progress := self._conversion.progress:
            progress(int((stage + share) * self.chunks.size), self._stages * self.chunks.size)


def warn_of_damage(qualities: Iterable[Quality], source_perplexity: float, remarks: Remarks) -> None:
    for each in (each for each in qualities if each.grade == DAMAGED.name):
        remarks.warn(
            f"{each.path.name} is badly damaged, with a mean KL divergence of {each.kl_mean:.2g} and "
            f"{each.perplexity / source_perplexity:.1f} times the source's perplexity: {DAMAGED.meaning}. Choose a "
            "larger size, or calibrate"
        )


def runnable_source(checkpoint: Checkpoint, conversion: Conversion, split_rules: str | None) -> Runnable:
    from convert.layerwise.device import usable_device
    from convert.layerwise.skeleton import require_class

    usable_device(conversion.request.text.device)
    of_the_source = Remarks(quiet=True)
    runnable = load_runnable(checkpoint, conversion.request, of_the_source, split_rules)
    require_class(runnable.family)
    for warning in of_the_source.warnings:
        conversion.remarks.warn(warning)
    conversion.remarks.run_flags = of_the_source.run_flags
    return runnable


@contextmanager
def _running(model: ModelFiles, context: int, threads: int = 1, flags: Sequence[str] = ()) -> Iterator[llama.Llama]:
    try:
        with llama.running(model.path, context, threads, flags) as runtime:
            yield runtime
    except llama.LoadError as error:
        raise InputError(f"llama.cpp cannot run {model.path}: {error}. Check it with `verify`.") from None


def _require_same_tokens(model: ModelFiles, source_keys: Mapping[str, Any]) -> None:
    """Converters name padding and added tokens differently, so only ordinary ones are compared."""
    tokens, expected = tokens_of(model.keys), tokens_of(source_keys)
    rows = zip(tokens, expected, source_keys.get(Keys.Tokenizer.TOKEN_TYPE, ()), strict=False)
    if len(tokens) != len(expected) or any(ours != theirs for ours, theirs, kind in rows if kind == TokenType.NORMAL):
        raise InputError(
            f"{model.path} has another vocabulary than --source ({len(tokens):,} and {len(expected):,} tokens). "
            "Give the model that it was made from."
        )


def _quality(model: ModelFiles, predictions: Predictions, of_source: Predictions) -> Quality:
    kl, tail = divergence.mean(predictions.divergences), divergence.percentile(predictions.divergences, 0.99)
    agreement = divergence.mean(predictions.favourites == of_source.favourites)
    return Quality(
        path=model.path.absolute(),
        size=sum(file.file.size for file in model.files),
        bits_per_weight=bits_per_weight(list(model.tensors.values())),
        kl_mean=kl.value,
        kl_mean_error=kl.error,
        kl_p99=tail.value,
        kl_p99_error=tail.error,
        top1_agreement=agreement.value,
        top1_agreement_error=agreement.error,
        perplexity=predictions.perplexity.value,
        perplexity_error=predictions.perplexity.error,
        grade=grade_of(kl.value, predictions.perplexity.value, of_source.perplexity.value).name,
    )
