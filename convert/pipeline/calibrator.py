"""An importance matrix for a job: measured now, or found finished."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gguf import Keys

from convert.arrays import Array
from convert.checks.imatrix import RareExpert, tokens_by_expert
from convert.collector import collector_paused
from convert.containers.gguf_file import read_gguf
from convert.containers.imatrix import (
    CALIBRATION_PREFIX,
    FEW_TOKENS,
    Imatrix,
    is_gguf_imatrix,
    read_imatrix,
    text_digest,
)
from convert.errors import InputError, UsageError
from convert.model.checkpoint import Runnable, load_runnable
from convert.partial import discard_partial
from convert.pipeline.conversion import Conversion
from convert.plan import destination
from convert.plan.imatrix import blank_entries, tensors_with_other_weights
from convert.plan.rounding import LayerError
from convert.remarks import Remarks, first_few, logger
from convert.sources.checkpoint import Checkpoint
from convert.specs import Request, TextSpec
from convert.texts.chunks import read_chunks
from convert.threads import OnProgress, thread_count
from convert.write.staging import Staging

if TYPE_CHECKING:
    from convert.layerwise.calibration import Calibration
    from convert.layerwise.model import LayerwiseModel


def check_calibration_options(
    request: Request, flags: Mapping[str, bool] | None = None, *, has_other_text: bool = False
) -> None:
    """`flags` are those of the command's own that exclude --calibrate, and whether each is given."""
    if not request.calibration.calibrate:
        if request.calibration.rounding == "feedback":
            raise UsageError(
                "--rounding feedback needs the text itself, and not only its imatrix. Add --calibrate FILE."
            )
        if request.text != TextSpec() and not has_other_text:
            advice = " The model's own context is --ctx-size." if request.machine else ""
            raise UsageError(f"--context, --tokens and --device are for calibrating. Add --calibrate FILE.{advice}")
        return
    excluded = {"--imatrix": request.types.imatrix, **(flags or {})}
    for flag, is_given in excluded.items():
        if is_given:
            raise UsageError(f"--calibrate and {flag} exclude each other. Give one of them.")


class Calibrator:
    """Everything that can be refused is refused before `run` starts on the layers."""

    @collector_paused()
    def __init__(self, conversion: Conversion, checkpoint: Checkpoint, stem: str = "") -> None:
        from convert.layerwise.skeleton import require_class

        self._conversion, self._request = conversion, conversion.request
        self._threads = thread_count(conversion.threads, limit=None)
        self._finished: dict[Path, bool] = {}  # kept, since telling takes a reading of the weights
        of_the_source = Remarks(quiet=True)
        self.runnable: Runnable = load_runnable(checkpoint, self._request, of_the_source, with_mtp=True)
        self._measured = (self.runnable.mtp or self.runnable).model
        require_class(self.runnable.family)
        for warning in of_the_source.warnings:
            conversion.remarks.warn(warning)
        conversion.remarks.refuse_if_strict()
        self.default_name = destination.harmless_name(f"{stem or self.runnable.origin.stem}-imatrix")

    @cached_property
    def chunks(self) -> Array:
        from tokenizer.encoding import Encoder

        keys, text = self.runnable.model.keys, self._request.text
        text.check_context(self.runnable.model.own_keys.get("context_length"))
        with collector_paused():
            encoder = Encoder(keys)
        if not encoder.knows_split_rules:
            self._conversion.remarks.note(
                f"the text is split by Llama 3's rules, since only llama.cpp knows those of {keys[Keys.Tokenizer.PRE]}"
            )
        given = self._request.calibration.calibrate
        return read_chunks(given, encoder, keys, text, self._conversion.remarks, for_calibrating=True)

    def expected(self, path: Path) -> Imatrix:
        """To plan with: the matrix at `path` if it looks like this one, or else its entries without their values."""
        found = self._likely_match(path)
        if not found:
            entries, chunks = blank_entries(self._measured), self.chunks
            found = Imatrix(path, entries, self._datasets, len(chunks), digest="unmeasured", tokens=chunks.size)
        return replace(found, is_stand_in=True)

    def path_in(self, folder: Path, outputs: Collection[Path] = (), *, dry_run: bool = False) -> Path:
        """Where the matrix of this text and these weights lies already, or else a name that no file has."""
        usual = folder / self.default_name
        for path in sorted(folder.glob(f"{usual.stem}*.gguf"), reverse=True):
            if path not in outputs and (self._likely_match(path) if dry_run else self._is_finished(path)):
                return path
        if usual.exists() or usual in outputs:
            return destination.free_path(usual.with_stem(f"{usual.stem}-{text_digest(self.chunks)[:8]}"), outputs)
        return usual

    def stand_in(self, path: Path, *, has_sizes: bool, has_small_types: bool, output_size: int = 0) -> Imatrix:
        """For a dry run: the matrix of this text if it is there already, and else the expected one."""
        found = self._likely_match(path)
        with self._missing_work(path, found, with_sensitivities=has_sizes) as work:
            if work:
                self._conversion.remarks.note(self._costs(work, output_size))
        if self._request.calibration.has_feedback and has_small_types:
            self._conversion.remarks.note(self._rounding_costs(path))
        if has_sizes and not (found and found.sensitivities):
            self._conversion.remarks.note("a dry run does not calibrate, so the real run will choose other types")
        return self.expected(path)

    def run(
        self, path: Path, progress: OnProgress | None, *, with_sensitivities: bool, output_size: int | None = 0
    ) -> Imatrix:
        """`output_size` is that of the model that is written afterwards: 0 if it is unknown, and None without one."""
        from convert.layerwise.calibration import gain_work, sensitivity_work

        remarks = self._conversion.remarks
        destination.check_replaceable([path], [*self.runnable.origin.inputs, *self._request.calibration.files])
        if _is_another_gguf_file(path):
            raise UsageError(
                f"the output {path} would overwrite a file that is no importance matrix. Choose another --outfile."
            )
        finished = read_imatrix(path) if self._is_finished(path) else None
        if finished:
            remarks.note(f"kept {path}, which was made from the same weights and text")
            discard_partial(path)
        with self._missing_work(path, finished, with_sensitivities=with_sensitivities) as work:
            if work:
                logger.info("%s", self._costs(work, output_size))
                # Rounding needs the scratch space again, beside the output.
                reserved = (output_size or 0) if self._request.calibration.has_feedback else 0
                work.run(self._datasets, progress, remarks, reserved)
        imatrix = read_imatrix(path)
        if imatrix.sensitivities:
            discard_partial(sensitivity_work(path))
        if imatrix.gains:
            discard_partial(gain_work(path))
        _report_coverage(tokens_by_expert(imatrix), remarks)
        return imatrix

    def round(self, stagings: Sequence[Staging], progress: OnProgress | None) -> None:
        """The writer's `Rounder`. Each staging gets its errors."""
        from convert.layerwise.model import named_errors
        from convert.layerwise.rounding.rounder import RoundingPass
        from convert.layerwise.rounding.sink import Sink
        from convert.write.cluster import client_of

        address, remarks = self._request.run.scheduler, self._conversion.remarks
        with (
            self._opened() as model,
            named_errors(self.runnable, has_run=True),
            client_of(address, remarks) if address else nullcontext() as client,
        ):
            sink = Sink(stagings, progress)
            run = RoundingPass(model, self.chunks, sink.states_folder)
            logger.info("%s", run.costs())
            errors = run.run(sink, self._threads, client, remarks)
        for staging in stagings:
            staging.layer_errors = errors.get(staging.plan.fingerprint.plan, [])
            _report_errors(staging.plan.path.name, staging.layer_errors, remarks)

    def _opened(self) -> AbstractContextManager["LayerwiseModel"]:
        from convert.layerwise.model import opened

        return opened(self.runnable, self._request.text.device, self._threads, is_exact=False)

    def _costs(self, work: "Calibration", output_size: int | None) -> str:
        return work.costs(output_size, self._request.model.mtp, has_feedback=self._request.calibration.has_feedback)

    def _rounding_costs(self, folder: Path) -> str:
        from convert.layerwise.rounding.rounder import RoundingPass

        with self._opened() as model:
            return RoundingPass(model, self.chunks, folder).costs()

    @contextmanager
    def _missing_work(
        self, path: Path, finished: Imatrix | None, *, with_sensitivities: bool
    ) -> Iterator["Calibration | None"]:
        """The passes for what `finished` lacks, or None if it lacks nothing."""
        from convert.layerwise.calibration import Calibration

        has_feedback = with_sensitivities and self._request.calibration.has_feedback
        missing = {
            "with_entries": not finished,
            "with_sensitivities": with_sensitivities and not (finished and finished.sensitivities),
            "with_gains": has_feedback and not (finished and finished.gains),
            "with_directions": has_feedback and not (finished and finished.directions is not None),
        }
        if not any(missing.values()):
            yield None
            return
        chunks, remarks = self.chunks, self._conversion.remarks
        with self._opened() as model:
            yield Calibration(model, chunks, path, remarks, **missing)

    @property
    def _datasets(self) -> tuple[str, ...]:
        return tuple(text.name for text in self._request.calibration.calibrate)

    def _likely_match(self, path: Path) -> Imatrix | None:
        """The matrix at `path`, if it has these tokens and a sample of these weights."""
        with suppress(InputError):
            if path.is_file() and read_gguf(path).keys.get(f"{CALIBRATION_PREFIX}text") == text_digest(self.chunks):
                imatrix = read_imatrix(path)
                if self._is_of_this_commit(imatrix) or not tensors_with_other_weights(imatrix, self._measured):
                    return imatrix
        return None

    def _is_finished(self, path: Path) -> bool:
        """Whether `path` holds the matrix of this very text and these very weights."""
        from convert.layerwise.calibration import was_measured_on

        if path not in self._finished and (imatrix := self._likely_match(path)):
            is_known = self._is_of_this_commit(imatrix)
            self._finished[path] = is_known or was_measured_on(imatrix, self.runnable, self.chunks, self._threads)
        return self._finished.get(path, False)

    def _is_of_this_commit(self, imatrix: Imatrix) -> bool:
        """A commit on the Hub does not change, so its weights need not be fetched to be known again."""
        return imatrix.calibration.get("commit") == self.runnable.origin.stamp


def _is_another_gguf_file(path: Path) -> bool:
    with suppress(InputError):
        return path.is_file() and not is_gguf_imatrix(read_gguf(path))
    return False


def _report_errors(name: str, errors: Sequence[LayerError], remarks: Remarks) -> None:
    if before := sum(each.nearest**2 for each in errors):
        left = sum(each.feedback**2 for each in errors) / before
        remarks.note(f"in {name}, error feedback leaves {left:.0%} of the squared error, on tokens that it did not use")


def _report_coverage(experts: list[RareExpert], remarks: Remarks) -> None:
    rare = sorted((each for each in experts if each.tokens < FEW_TOKENS), key=lambda each: each.tokens)
    if rare:
        unseen = sum(not each.tokens for each in rare)
        named = first_few(f"expert {each.expert} of layer {each.layer} ({each.tokens})" for each in rare)
        remarks.note(
            f"{len(rare):,} of {len(experts):,} experts saw fewer than {FEW_TOKENS} tokens, and {unseen:,} of those "
            f"saw none: {named}. More text, or more varied text, would reach them."
        )
