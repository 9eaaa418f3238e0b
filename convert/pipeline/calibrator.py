"""An importance matrix for a job: measured now, or found finished."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from gguf import Keys

from arch.matching.binding import Mtp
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
from convert.extras import Extra, require_extras
from convert.model.checkpoint import Runnable, load_runnable
from convert.partial import discard_partial
from convert.pipeline.conversion import Conversion
from convert.plan import destination
from convert.plan.imatrix import blank_entries, tensors_with_other_weights
from convert.remarks import Remarks
from convert.sources.checkpoint import Checkpoint
from convert.specs import Request, TextSpec
from convert.texts.chunks import read_chunks
from convert.threads import OnProgress, thread_count


def check_calibration_options(
    request: Request, flags: Mapping[str, bool] | None = None, *, has_other_text: bool = False
) -> None:
    """`flags` are those of the command's own that exclude --calibrate, and whether each is given."""
    if not request.calibration.calibrate:
        if request.text != TextSpec() and not has_other_text:
            raise UsageError("--context, --tokens and --device are for calibrating. Add --calibrate FILE.")
        return
    excluded = {
        "--imatrix": request.types.imatrix,
        "--remote": request.source.remote,
        "--mtp": request.model.mtp is Mtp.ONLY,
        **(flags or {}),
    }
    for flag, is_given in excluded.items():
        if is_given:
            raise UsageError(f"--calibrate and {flag} exclude each other. Give one of them.")
    require_extras("--calibrate", Extra.TRANSFORMERS)


class Calibrator:
    """Everything that can be refused is refused before `run` starts on the layers."""

    @collector_paused()
    def __init__(self, conversion: Conversion, checkpoint: Checkpoint, stem: str = "") -> None:
        from convert.layerwise.skeleton import require_class

        self._conversion, self._request = conversion, conversion.request
        self._threads = thread_count(conversion.threads, limit=None)
        self._verdicts: dict[Path, bool] = {}  # whether a matrix is this very one, which takes a reading to tell
        of_the_source = Remarks(quiet=True)
        self.runnable: Runnable = load_runnable(checkpoint, self._request, of_the_source)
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
        """A matrix with the entries that `run` will give and no values, to plan with."""
        entries = blank_entries(self.runnable.model)
        return Imatrix(path, entries, self._datasets, len(self.chunks), digest="unmeasured", tokens=self.chunks.size)

    def path_in(self, folder: Path, outputs: Collection[Path] = (), *, dry_run: bool = False) -> Path:
        """Where the matrix of this text and these weights lies already, or else a name that no file has."""
        usual = folder / self.default_name
        for path in sorted(folder.glob(f"{usual.stem}*.gguf"), reverse=True):
            if path not in outputs and (self._likely_match(path) if dry_run else self._is_finished(path)):
                return path
        if usual.exists() or usual in outputs:
            return destination.free_path(usual.with_stem(f"{usual.stem}-{text_digest(self.chunks)[:8]}"), outputs)
        return usual

    def stand_in(self, path: Path, *, has_sizes: bool) -> Imatrix:
        """For a dry run: the matrix of this text if it is there already, and else the expected one."""
        imatrix = self._likely_match(path) or self.expected(path)
        if has_sizes and not imatrix.sensitivities:
            self._conversion.remarks.note("a dry run does not calibrate, so the real run will choose other types")
        return imatrix

    def run(self, path: Path, progress: OnProgress | None, *, with_sensitivities: bool) -> Imatrix:
        from convert.layerwise.calibration import SENSITIVITY_TOKENS, add_sensitivities, measure, sensitivity_work

        remarks = self._conversion.remarks
        destination.check_replaceable([path], [*self.runnable.origin.inputs, *self._request.calibration.files])
        if _is_another_gguf_file(path):
            raise UsageError(
                f"the output {path} would overwrite a file that is no importance matrix. Choose another --outfile."
            )
        settings: dict[str, Any] = {"device": self._request.text.device, "threads": self._threads, "remarks": remarks}
        # The way there and back takes about four times as long for each token, and has fewer of them.
        backward_units = 4 * min(self.chunks.size, SENSITIVITY_TOKENS) if with_sensitivities else 0
        units = (self.chunks.size, backward_units)
        if self._is_finished(path):
            remarks.note(f"kept {path}, which was made from the same weights and text")
            discard_partial(path)
        else:
            measure(self.runnable, self.chunks, self._datasets, path, progress=_stage(progress, units, 0), **settings)
        imatrix = read_imatrix(path)
        if imatrix.sensitivities:
            discard_partial(sensitivity_work(path))
        elif with_sensitivities:
            add_sensitivities(self.runnable, self.chunks, imatrix, progress=_stage(progress, units, 1), **settings)
            imatrix = read_imatrix(path)
        _report_coverage(tokens_by_expert(imatrix), remarks)
        return imatrix

    @property
    def _datasets(self) -> tuple[str, ...]:
        return tuple(text.name for text in self._request.calibration.calibrate)

    def _likely_match(self, path: Path) -> Imatrix | None:
        """The matrix at `path`, if it has these tokens and a sample of these weights."""
        with suppress(InputError):
            if path.is_file() and read_gguf(path).keys.get(f"{CALIBRATION_PREFIX}text") == text_digest(self.chunks):
                imatrix = read_imatrix(path)
                return None if tensors_with_other_weights(imatrix, self.runnable.model) else imatrix
        return None

    def _is_finished(self, path: Path) -> bool:
        from convert.layerwise.calibration import was_measured_on

        if path not in self._verdicts and (imatrix := self._likely_match(path)):
            self._verdicts[path] = was_measured_on(imatrix, self.runnable, self.chunks, self._threads)
        return self._verdicts.get(path, False)


def _is_another_gguf_file(path: Path) -> bool:
    with suppress(InputError):
        return path.is_file() and not is_gguf_imatrix(read_gguf(path))
    return False


def _stage(progress: OnProgress | None, units: tuple[int, int], number: int) -> OnProgress | None:
    """The progress of one of two stages, as a part of the whole."""
    if not progress or not units[1]:
        return progress
    return lambda done, total: progress(sum(units[:number]) + units[number] * done // total, sum(units))


def _report_coverage(experts: list[RareExpert], remarks: Remarks) -> None:
    rare = sorted((each for each in experts if each.tokens < FEW_TOKENS), key=lambda each: each.tokens)
    if rare:
        unseen = sum(not each.tokens for each in rare)
        named = ", ".join(f"expert {each.expert} of layer {each.layer} ({each.tokens})" for each in rare[:5])
        if len(rare) > 5:
            named += ", ..."
        remarks.note(
            f"{len(rare):,} of {len(experts):,} experts saw fewer than {FEW_TOKENS} tokens, and {unseen:,} of those "
            f"saw none: {named}. More text, or more varied text, would reach them."
        )
