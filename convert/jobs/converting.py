"""The calls that write a GGUF model: from a checkpoint, and from another GGUF file."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from arch.matching.binding import Mtp
from convert.containers.imatrix import Imatrix
from convert.errors import InputError, UsageError, public_errors
from convert.model.model import LoadedModel
from convert.partial import partial_folder, require_space
from convert.pipeline.calibrator import Calibrator, check_calibration_options
from convert.pipeline.conversion import Conversion
from convert.plan.build import build_plan
from convert.plan.destination import check_replaceable
from convert.plan.placement import completed, note_needless_bits, runs_by_itself
from convert.plan.types import named_types
from convert.remarks import Remarks
from convert.result import Result
from convert.sources.checkpoint import Checkpoint
from convert.specs import (
    PROJECTOR_OUTTYPES,
    Gguf2ggufKeywords,
    Hf2ggufKeywords,
    OutputSpec,
    Request,
    SplitSpec,
    takes_options,
)
from convert.threads import OnProgress


@takes_options
def hf2gguf(
    source: str | Path,
    outfile: str | Path | None = None,
    *,
    outtype: str = "auto",
    vocab_only: bool = False,
    mmproj: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    progress: OnProgress | None = None,
    calibration_progress: OnProgress | None = None,
    **options: Unpack[Hf2ggufKeywords],
) -> Result:
    """Convert the checkpoint in a folder, or the one that a Hub id names, to GGUF.

    With `mmproj`, the projector of its vision tower is written in place of the text model.
    `progress` is called with the bytes of tensor data written so far and their total, and `calibration_progress`
    likewise with units of work, for the option `calibrate`.
    Warnings and notes go to the logger "moe2gguf" as they arise, and are in the result.

    Raises UsageError, InputError or StorageError.
    """
    conversion = Conversion.of(options, threads, progress)
    output = conversion.request.output(outtype, outfile)
    if mmproj:
        _check_projector_options(conversion.request, output, vocab_only=vocab_only)
    if output.limit and (vocab_only or mmproj):
        raise UsageError(
            f"{output.limit_flag} is for a text model, so it excludes --vocab-only and --mmproj. Leave one out."
        )
    check_calibration_options(conversion.request, {"--vocab-only": vocab_only, "--mmproj": mmproj})
    conversion.require_extras()
    with public_errors():
        imatrix = conversion.read_imatrix()
        # A tower or a DSpark module is a small part of a model on the Hub, so only its bytes are fetched.
        is_small_part = mmproj or conversion.request.model.dspark
        is_read_by_ranges = dry_run or (is_small_part and not conversion.request.run.scheduler)
        checkpoint = conversion.open_checkpoint(source, headers_only=is_read_by_ranges)
        if mmproj:
            loaded = conversion.load_projector(checkpoint)
        else:
            advice = "the same command with --mmproj writes the projector" if checkpoint.has_supported_tower else ""
            loaded = conversion.load_checkpoint(checkpoint, vocab_only=vocab_only, tower_advice=advice)
        output = _for_machine(output, loaded, checkpoint, conversion)
        if not _needs_calibrating(conversion, loaded, output):
            return conversion.convert(loaded, output, imatrix, dry_run=dry_run, checkpoint=checkpoint)
        calibrator = Calibrator(conversion, checkpoint)
        imatrix = _calibrated(conversion, calibrator, loaded, output, calibration_progress, dry_run=dry_run)
        return replace(
            conversion.convert(loaded, output, imatrix, dry_run=dry_run, rounder=calibrator.round),
            imatrix=imatrix.path.absolute(),
        )


@takes_options
def gguf2gguf(
    source: str | Path,
    outfile: str | Path | None = None,
    *,
    outtype: str = "auto",
    dry_run: bool = False,
    threads: int | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[Gguf2ggufKeywords],
) -> Result:
    """Write a GGUF model again, given any one of its files. Under `auto` each tensor keeps its bytes.

    The rest is as for `hf2gguf`.
    """
    conversion = Conversion.of(options, threads, progress)
    output = conversion.request.output(outtype, outfile)
    conversion.require_extras()
    with public_errors():
        imatrix = conversion.read_imatrix()
        loaded = conversion.load_gguf(source)
        return conversion.convert(loaded, _for_machine(output, loaded, None, conversion), imatrix, dry_run=dry_run)


def _for_machine(
    output: OutputSpec, loaded: LoadedModel, checkpoint: Checkpoint | None, conversion: Conversion
) -> OutputSpec:
    """The output with its machine's context and the projector's memory filled in."""
    if not output.machine:
        return output
    remarks = conversion.remarks
    if not runs_by_itself(loaded.model.keys, (each.name for each in loaded.model.outputs)):
        raise UsageError(f"{output.limit_flag} is for a model that runs by itself. Give this one an --outtype.")
    projector_size = 0
    if checkpoint and checkpoint.has_supported_tower:
        quiet = replace(conversion, request=Request(), remarks=Remarks(quiet=True))
        with suppress(InputError):  # then there can be none
            projector_size = quiet.convert(quiet.load_projector(checkpoint), OutputSpec(), None, dry_run=True).size
            remarks.note(
                "there is room for the projector; to use it, add --mmproj and its file to the server's command"
            )
    return replace(output, machine=completed(output.machine, loaded.model.own_keys, projector_size, remarks))


def _needs_calibrating(conversion: Conversion, loaded: LoadedModel, output: OutputSpec) -> bool:
    """A user who names a machine cannot know that the model fits it without any quantising."""
    request, remarks = conversion.request, conversion.remarks
    if not request.calibration.calibrate or not output.machine:
        return bool(request.calibration.calibrate)
    has_named_types = bool(named_types(loaded.model, output.types, Remarks(quiet=True)))
    if not has_named_types and conversion.chooser(loaded, output, None).fits_as_it_is(output):
        remarks.note("the model fits as it is, so it is not calibrated")
        return False
    if output.machine.vram and not request.given.get("device"):
        remarks.note("calibrating runs on the CPU; with --device auto, a GPU of this machine does it far sooner")
    return True


def _calibrated(
    conversion: Conversion,
    calibrator: Calibrator,
    loaded: LoadedModel,
    output: OutputSpec,
    progress: OnProgress | None,
    *,
    dry_run: bool,
) -> Imatrix:
    """The matrix beside the output. That is planned first, so that no refusal comes after hours of work."""
    expected = calibrator.expected(Path(calibrator.default_name))
    if output.limit:
        plan, size = conversion.chooser(loaded, output, expected).size_range(output)
        conversion.check_type_file(plan, loaded)
        note_needless_bits(output.machine, size, plan.weight_count, conversion.remarks)
    else:
        plan = build_plan(loaded, output, expected, Remarks(quiet=True, strict=conversion.remarks.strict))
        size = plan.size
    outputs = [file.path for file in plan.files]
    check_replaceable(outputs, conversion.request.calibration.files)
    path = calibrator.path_in(plan.path.parent, outputs, dry_run=dry_run)
    if dry_run:
        return calibrator.stand_in(
            path, has_sizes=output.needs_sensitivities, has_small_types=bool(plan.feedback_digest), output_size=size
        )
    folder = next(folder for folder in path.absolute().parents if folder.is_dir())
    if not partial_folder(plan.path).exists():
        require_space(folder, plan.path, size)
    return calibrator.run(path, progress, with_sensitivities=output.needs_sensitivities, output_size=size)


def _check_projector_options(request: Request, output: OutputSpec, *, vocab_only: bool) -> None:
    if output.outtype not in PROJECTOR_OUTTYPES:
        raise UsageError(
            f"--outtype {output.outtype} is not for a projector. Choose from {', '.join(PROJECTOR_OUTTYPES)}."
        )
    conflicts = {
        "--vocab-only": vocab_only,
        "--mtp": request.model.mtp is Mtp.ONLY,
        "--dspark and --target-model-dir": request.model.dspark or request.model.target_model_dir,
        "--tensor-parallel": request.source.tensor_parallel,
        "--imatrix": request.types.imatrix,
        "the options that split, since libmtmd loads only one file": request.split != SplitSpec(),
    }
    for flag, is_given in conflicts.items():
        if is_given:
            raise UsageError(f"--mmproj cannot be used with {flag}. Leave out one of them.")
