"""An importance matrix straight from a checkpoint."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, Unpack

from gguf import Keys

from arch.binding import Mtp
from arch.output import Role
from convert.arrays import Array
from convert.collector import collector_paused
from convert.containers.imatrix import FEW_TOKENS, Entry, Imatrix, read_imatrix
from convert.errors import UsageError, public_errors
from convert.extras import Extra, require_extras
from convert.jobs.converting import Conversion
from convert.model.checkpoint import Runnable, load_runnable
from convert.plan import destination
from convert.remarks import Remarks
from convert.sources.checkpoint import Checkpoint
from convert.specs import CalibrationSpec, KeySpec, ModelSpec, Request, RunSpec, SourceSpec, TextSpec
from convert.specs.keywords import CalibrateKeywords, shows_keywords
from convert.specs.option import require_known
from convert.specs.texts import texts
from convert.texts.chunks import read_chunks
from convert.write.writer import OnProgress, thread_count

CALIBRATE_SPECS = (CalibrationSpec, TextSpec, ModelSpec, SourceSpec, KeySpec, RunSpec)
CALIBRATE_OPTIONS = (
    *("context", "tokens", "device", "lora", "chat_template", "tokenizer_pre"),
    *("revision", "mistral_format", "tensor_parallel", "strict"),
)
_NOT_MULTIPLIED = (Role.NORM, Role.BIAS, Role.CONSTANT, Role.INDEX)
_EXPERTS = re.compile(r"blk\.(\d+)\.ffn_down_exps\.weight")


@dataclass(frozen=True)
class RareExpert:
    layer: int
    expert: int
    tokens: int


@dataclass(frozen=True)
class Calibration:
    path: Path
    chunks: int
    tokens: int
    entries: int  # one for each matrix, or stack of matrices
    experts: int  # in all layers together
    rare_experts: tuple[RareExpert, ...]  # those that saw few tokens or none
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


@shows_keywords
def calibrate(
    source: str | Path,
    text: str | Path | Iterable[str | Path],
    outfile: str | Path | None = None,
    *,
    sensitivity: bool = False,
    threads: int | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[CalibrateKeywords],
) -> Calibration:
    """Run a checkpoint on files of text, one layer at a time, and write the importance matrix that llama.cpp reads.

    With `sensitivity`, the file also says how much each tensor's error costs, for the option `target_size`.
    `progress` is called with the units of work done and their total.
    """
    require_known(options, CALIBRATE_OPTIONS)
    given = [text] if isinstance(text, str | Path) else list(text)
    if not texts(given, "--text"):
        raise UsageError("calibrating needs text. Give --text FILE.")
    conversion = Conversion.of({**options, "calibrate": given}, threads, progress, CALIBRATE_SPECS)
    require_extras("calibrate", Extra.TRANSFORMERS)
    with public_errors():
        calibrator = Calibrator(conversion, conversion.open_checkpoint(source))
        origin, remarks = calibrator.runnable.origin, conversion.remarks
        path = destination.output_path(outfile, origin.output_folder, calibrator.default_name, "imatrix", remarks)
        imatrix = calibrator.run(path, progress, with_sensitivities=sensitivity)
    counts = _tokens_by_expert(imatrix)
    return Calibration(
        path=path.absolute(),
        chunks=len(calibrator.chunks),
        tokens=calibrator.chunks.size,
        entries=len(imatrix.entries),
        experts=len(counts),
        rare_experts=tuple(each for each in counts if each.tokens < FEW_TOKENS),
        warnings=tuple(remarks.warnings),
        notes=tuple(remarks.notes),
    )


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
    def __init__(self, conversion: Conversion, checkpoint: Checkpoint) -> None:
        from convert.streaming.skeleton import require_class

        self._conversion, self._request = conversion, conversion.request
        of_the_source = Remarks(quiet=True)
        self.runnable: Runnable = load_runnable(checkpoint, self._request, of_the_source)
        require_class(self.runnable.family)
        for warning in of_the_source.warnings:
            conversion.remarks.warn(warning)
        conversion.remarks.refuse_if_strict()

    @property
    def default_name(self) -> str:
        return destination.harmless_name(f"{self.runnable.origin.stem}-imatrix")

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

    @property
    def _datasets(self) -> list[str]:
        return [text.name for text in self._request.calibration.calibrate]

    def expected(self, path: Path) -> Imatrix:
        """A matrix with the entries that `run` will give and no values, to plan with."""
        entries = {
            output.name: Entry(None, 0, prod(shape[:-2]) * shape[-1], (float(self.chunks.size),))
            for output in self.runnable.model.outputs
            if len(shape := output.repacker.shape) > 1 and output.name.startswith("blk.")
            if output.role not in _NOT_MULTIPLIED
        }
        return Imatrix(path, entries, self._datasets[0], len(self.chunks), digest="")

    def path_beside(self, folder: Path, outputs: Collection[Path] = ()) -> Path:
        """The default name, with a suffix if a matrix of other text has it: hours may have gone into that."""
        from convert.streaming.calibration import is_made_from, text_digest

        path = folder / self.default_name
        if path in outputs or (path.exists() and not is_made_from(path, self.chunks)):
            return path.with_stem(f"{path.stem}-{text_digest(self.chunks)[:8]}")
        return path

    def stand_in(self, path: Path, *, has_sizes: bool) -> Imatrix:
        """For a dry run: the matrix of this text if it is there already, and else the expected one."""
        from convert.streaming.calibration import is_made_from

        imatrix = read_imatrix(path) if is_made_from(path, self.chunks) else self.expected(path)
        if has_sizes and not imatrix.sensitivities:
            self._conversion.remarks.note("a dry run does not calibrate, so the real run will choose other types")
        return imatrix

    def run(self, path: Path, progress: OnProgress | None, *, with_sensitivities: bool) -> Imatrix:
        from convert.streaming.calibration import SENSITIVITY_TOKENS, add_sensitivities, is_another_gguf_file, measure

        remarks = self._conversion.remarks
        destination.check_replaceable([path], [*self.runnable.origin.inputs, *self._request.calibration.files])
        if is_another_gguf_file(path):
            raise UsageError(
                f"the output {path} would overwrite a file that is no importance matrix. Choose another --outfile."
            )
        threads, device = thread_count(self._conversion.threads, limit=None), self._request.text.device
        settings: dict[str, Any] = {"device": device, "threads": threads, "remarks": remarks}
        # The way there and back takes about four times as long for each token, and has fewer of them.
        backward_units = 4 * min(self.chunks.size, SENSITIVITY_TOKENS) if with_sensitivities else 0
        units = (self.chunks.size, backward_units)
        measure(self.runnable, self.chunks, self._datasets, path, progress=_stage(progress, units, 0), **settings)
        imatrix = read_imatrix(path)
        if with_sensitivities and not imatrix.sensitivities:
            add_sensitivities(self.runnable, self.chunks, imatrix, progress=_stage(progress, units, 1), **settings)
            imatrix = read_imatrix(path)
        _report_coverage(_tokens_by_expert(imatrix), remarks)
        return imatrix


def _stage(progress: OnProgress | None, units: tuple[int, int], number: int) -> OnProgress | None:
    """The progress of one of two stages, as a part of the whole."""
    if not progress or not units[1]:
        return progress
    return lambda done, total: progress(sum(units[:number]) + units[number] * done // total, sum(units))


def _tokens_by_expert(imatrix: Imatrix) -> list[RareExpert]:
    return [
        RareExpert(int(match[1]), expert, int(count))
        for name, entry in imatrix.entries.items()
        if (match := _EXPERTS.fullmatch(name))
        for expert, count in enumerate(entry.counts)
    ]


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
