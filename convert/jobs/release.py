"""From a checkpoint or a GGUF file to a folder of verified GGUF files that is ready to upload."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Literal, Unpack

from convert.checks.grades import grade_of
from convert.errors import UsageError, public_errors
from convert.fileio import user_path
from convert.pipeline.calibrator import check_calibration_options
from convert.pipeline.conversion import Conversion
from convert.pipeline.evaluator import Quality, warn_of_damage
from convert.plan.rounding import LayerError
from convert.releasing.build import Build
from convert.releasing.decide import Step
from convert.releasing.folder import leftovers, upload_command
from convert.releasing.manifest import DRAFT_PREFIX, PROJECTOR_PREFIX
from convert.specs import ReleaseKeywords, takes_options
from convert.specs.declaration import flag_of
from convert.threads import OnProgress


@dataclass(frozen=True)
class ReleaseType:
    name: str  # as in the manifest
    paths: tuple[Path, ...]
    size: int
    bits_per_weight: float
    action: Literal["make", "edit", "keep"]  # an edit changes its keys, and copies its tensors
    reason: str  # why it replaces an earlier file; empty if it does not
    quality: Quality | None = None  # if it has been measured
    layer_errors: tuple[LayerError, ...] = ()  # if this run has rounded it with error feedback


@dataclass(frozen=True)
class Release:
    folder: Path
    paths: tuple[Path, ...]  # the GGUF files of the types that were asked for
    written: tuple[Path, ...]  # those of them that this run made or edited
    upload_command: str
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    projector: Path | None = None  # if the model has a vision tower
    imatrix: Path | None = None
    types: tuple[ReleaseType, ...] = ()  # those that were asked for
    disk_needed: int = 0  # bytes, beyond what the folder held at the start
    dry_run: bool = False
    draft: Path | None = None  # if the model has multi-token prediction
    other_types: tuple[ReleaseType, ...] = ()  # the rest of the release, with its draft and projector
    source_perplexity: float | None = None  # beside the types' figures
    over_limit: tuple[str, ...] = ()  # the types whose mean KL divergence is above the option `max_kl`, or unknown


@takes_options
def release(
    source: str | Path,
    outdir: str | Path,
    *,
    types: str | Iterable[str] | None = None,
    dry_run: bool = False,
    threads: int | None = None,
    progress: OnProgress | None = None,
    calibration_progress: OnProgress | None = None,
    evaluation_progress: OnProgress | None = None,
    **options: Unpack[ReleaseKeywords],
) -> Release:
    """Make each type from one reading of the source, verify it, and describe it. Nothing is uploaded.

    `types` are values of `outtype`, sizes such as "24G", and variants such as "q4_k_m:moe". By default they are the
    variants of `config`, or else those that the release has, or else bf16, q8_0 and q4_k_m.
    """
    conversion = Conversion.of(options, threads, progress)
    folder, remarks = user_path(outdir).absolute(), conversion.remarks
    check_calibration_options(conversion.request, has_other_text=bool(conversion.request.release.evaluate))
    for keyword in ("max_kl", "evaluate_tokens"):
        if options.get(keyword) is not None and not conversion.request.release.evaluate:
            raise UsageError(f"{flag_of(keyword)} needs figures. Add --evaluate builtin, or a text of your own.")
    conversion.require_extras(has_checkpoint=not user_path(source).is_file())
    with public_errors():
        build = Build(conversion, folder, dry_run=dry_run)
        outcome = build.release(source, types, calibration_progress, evaluation_progress)
        for sentence in leftovers(build.manifest, folder):
            remarks.note(sentence)
        command = upload_command(build.manifest, folder)
    steps, evaluation = outcome.steps, build.manifest.evaluation
    asked = [step for step in steps if step.is_asked]
    # The plan of an edit has only the first file of a split.
    written = [path for step in asked if step.plan for path in step.record.paths(folder)[: len(step.plan.files)]]
    by_key = {step.key: _type_of(step, build) for step in steps}
    if evaluation:
        qualities = [each.quality for each in by_key.values() if each.quality]
        warn_of_damage(qualities, evaluation.source_perplexity, remarks)

    def first_file(prefix: str) -> Path | None:
        return next((step.record.paths(folder)[0] for step in steps if step.key.startswith(prefix)), None)

    return Release(
        folder=folder,
        paths=tuple(path for step in asked for path in step.record.paths(folder)),
        written=() if dry_run else tuple(written),
        upload_command=command,
        warnings=tuple(remarks.warnings),
        notes=tuple(remarks.notes),
        projector=first_file(PROJECTOR_PREFIX),
        imatrix=outcome.imatrix,
        types=tuple(by_key[step.key] for step in asked),
        disk_needed=outcome.disk_needed,
        dry_run=dry_run,
        draft=first_file(DRAFT_PREFIX),
        other_types=tuple(by_key[step.key] for step in steps if not step.is_asked),
        source_perplexity=evaluation.source_perplexity if evaluation else None,
        over_limit=() if dry_run else _over_limit(steps, build),
    )


def _over_limit(steps: Iterable[Step], build: Build) -> tuple[str, ...]:
    """The whole folder is uploaded, so earlier types count too."""
    over = []
    for step in steps:
        counts = step.is_asked or (build.folder / step.record.first_path).exists()
        kl_mean = step.record.quality.kl_mean if step.record.quality and build.manifest.evaluation else inf
        if counts and step.key in build.manifest.models and build.request.gate.refuses(kl_mean):
            over.append(step.key)
    return tuple(over)


def _type_of(step: Step, build: Build) -> ReleaseType:
    record = step.record
    paths = tuple(record.paths(build.folder))
    quality = None
    if (figures := record.quality) and (evaluation := build.manifest.evaluation):
        grade = grade_of(figures.kl_mean, figures.perplexity, evaluation.source_perplexity).name
        quality = Quality(paths[0], record.size, record.bits_per_weight, **figures.model_dump(), grade=grade)
    errors = tuple(build.layer_errors.get(step.key, ()))
    return ReleaseType(step.key, paths, record.size, record.bits_per_weight, step.action, step.reason, quality, errors)
