"""From a checkpoint or a GGUF file to a folder of verified GGUF files that is ready to upload."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Unpack

from convert.containers.imatrix import Imatrix
from convert.errors import UsageError, public_errors
from convert.extras import Extra
from convert.fileio import user_path
from convert.jobs.calibrate import check_calibration_options
from convert.jobs.converting import Conversion
from convert.jobs.releasing import matrix
from convert.jobs.releasing.plans import Planner, recorded_options
from convert.jobs.releasing.quality import check_evaluation, measure_quality
from convert.jobs.releasing.source import ReleaseSource, open_source
from convert.jobs.releasing.writing import Work, complete
from convert.model.model import Origin
from convert.plan.destination import check_replaceable
from convert.plan.type_file import type_file_contents, type_file_path
from convert.publishing import manifest as manifests
from convert.publishing.card import PLOT
from convert.publishing.earlier import EarlierTypes
from convert.publishing.manifest import Manifest, absent_files
from convert.publishing.side_files import CARD, SUMS, write_plot, write_side_files
from convert.publishing.upload import leftovers, upload_command
from convert.result import bits_per_weight
from convert.specs import RELEASE_SPECS
from convert.specs.keywords import ReleaseKeywords, shows_keywords
from convert.specs.variants import Variant, variants_of
from convert.targets import target_of
from convert.targets.modelfile import modelfile_for
from convert.version import __version__
from convert.write.partial_folder import exclusive, write_if_changed
from convert.write.staging import space_to_finish
from convert.write.writer import OnProgress, thread_count

_HUB_FILE_LIMIT = 50 * 10**9
_WITNESSES = ("f32", "bf16", "f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0")  # the most telling first
_IDENTITY = {"source", "source_revision", "source_digest", "model_digest", "run_flags"}  # of a manifest


@dataclass(frozen=True)
class ReleaseType:
    name: str  # as in the manifest
    paths: tuple[Path, ...]
    size: int
    bits_per_weight: float
    action: Literal["make", "keep"]
    reason: str  # why it replaces an earlier file; empty if it does not


@dataclass(frozen=True)
class Release:
    folder: Path
    paths: tuple[Path, ...]  # the GGUF files of the types that were asked for
    written: tuple[Path, ...]  # those of them that this run made
    upload_command: str
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    projector: Path | None = None  # if the model has a vision tower
    imatrix: Path | None = None
    types: tuple[ReleaseType, ...] = ()  # those that were asked for
    disk_needed: int = 0  # bytes, beyond what the folder held at the start
    dry_run: bool = False


@shows_keywords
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
    variants of `config`, or else bf16, q8_0 and q4_k_m.
    """
    conversion, folder = Conversion.of(options, threads, progress, RELEASE_SPECS), user_path(outdir).absolute()
    request = conversion.request
    variants = variants_of(types, request, _HUB_FILE_LIMIT if target_of(request).loads_splits else 0)
    check_calibration_options(request, has_other_text=bool(request.release.evaluate))
    with public_errors():
        previous = manifests.read_manifest(folder)
        with open_source(conversion, source, folder, previous) as given:
            _check_folder(folder, given.loaded.origin, request.types.files)
            if request.release.evaluate:
                check_evaluation(given)
            run = _Run(given, conversion, previous, folder)
            conversion.remarks.refuse_if_strict()
            with nullcontext() if dry_run else exclusive(folder, conversion.remarks):
                run.decide(variants, calibration_progress, dry_run=dry_run)
                if not dry_run:
                    run.write()
                if request.release.evaluate and not dry_run:
                    run.evaluate(source, evaluation_progress)
        return run.result(dry_run=dry_run)


class _Run:
    # Once it has decided.
    _types: Work
    _projectors: Work
    _own: list[ReleaseType]  # the source, if it is a type that was asked for
    _imatrix: tuple[Imatrix, Path] | None  # with its place in the folder
    _disk_needed: int

    def __init__(self, source: ReleaseSource, conversion: Conversion, previous: Manifest, folder: Path) -> None:
        self._source, self._previous, self._folder = source, previous, folder
        self._conversion, self._remarks = conversion, conversion.remarks
        self._planner = Planner(source, previous, folder, conversion.remarks)
        self._manifest = self._new_manifest()

    def decide(self, variants: Sequence[Variant], progress: OnProgress | None, *, dry_run: bool) -> None:
        """Find what is to be made and what is kept. Only calibrating writes anything."""
        source, previous, folder, remarks = self._source, self._previous, self._folder, self._remarks
        if manifests.read_manifest(folder) != previous:
            raise UsageError(f"another run has just changed {folder}. Run this one again.")
        asked = [each for each in variants if not source.is_already(each.name or each.output.outtype)]
        self._own = [self._own_type()] if len(asked) < len(variants) else []
        asked = [each for each in asked if not self._was_uploaded(each)]
        imatrix = matrix.matrix_for(
            source, asked, self._planner, previous, folder, remarks, dry_run=dry_run, progress=progress
        )
        wanted = dict(self._planner.wanted(variant, imatrix) for variant in asked)
        projectors = self._planner.projectors(self._conversion.request.given)
        remarks.refuse_if_strict()

        threads = thread_count(self._conversion.threads)
        earlier = EarlierTypes(previous.types, previous, self._manifest, folder, threads, remarks)
        self._types = Work.of(wanted, earlier)
        for outtype in _WITNESSES:
            if earlier.needs_a_witness and outtype in earlier.records and outtype not in wanted:
                earlier.compare_bytes(outtype, self._planner.witness(outtype, variants[0].output))
        uploaded = [key for key, record in previous.projectors.items() if absent_files(record.files, folder)]
        if previous.source_digest == self._manifest.source_digest:
            projectors = {key: each for key, each in projectors.items() if key not in uploaded}
        earlier = EarlierTypes(previous.projectors, previous, self._manifest, folder, threads, remarks)
        self._projectors = Work.of(projectors, earlier)

        plans = [work.wanted[key].plan for work in (self._types, self._projectors) for key in work.reasons]
        self._disk_needed, self._imatrix = sum(map(space_to_finish, plans)), None
        is_used = any(tensor.importance for each in wanted.values() for tensor in each.plan.tensors)
        if imatrix and (is_used or self._conversion.request.calibration.calibrate):
            outputs = [file.path for each in wanted.values() for file in each.plan.files]
            path = matrix.place_for(imatrix, previous, folder, [*outputs, *_side_files(folder)])
            self._imatrix = imatrix, path
            self._disk_needed += 0 if path.exists() else 4 * sum(entry.size for entry in imatrix.entries.values())

    def write(self) -> None:
        manifest, folder, edit_count = self._manifest, self._folder, len(self._manifest.edits)
        # New files are verified before they take their names, so a refusal leaves the folder as it was.
        with ExitStack() as unpublished:
            manifest.types = complete(self._types, self._conversion, edit_count, folder, unpublished)
            silent = replace(self._conversion, progress=None)  # the caller's progress has reached its end
            manifest.projectors = complete(self._projectors, silent, edit_count, folder, unpublished)
            if self._imatrix:
                manifest.imatrix = matrix.copy_into_place(*self._imatrix)
            # First: a file that is listed but not yet renamed is finished by the next run, at no cost.
            manifests.save_manifest(manifest, folder)
        edited = self._planner.edited
        for each in self._types.wanted.values():
            if edited.modelfile_settings is not None:
                write_if_changed(*modelfile_for(each.plan.path, edited.modelfile_settings))
            if each.choice_digest:
                write_if_changed(type_file_path(each.plan), type_file_contents(each.plan, edited.model))
        self._describe()

    def evaluate(self, source: str | Path, progress: OnProgress | None) -> None:
        measure_quality(self._source, source, self._manifest, self._folder, self._remarks, progress)
        self._describe()

    def result(self, *, dry_run: bool) -> Release:
        manifest, folder = self._previous if dry_run else self._manifest, self._folder
        types = [*self._own, *_types_of(self._types)]
        for sentence in leftovers(manifest, folder):
            self._remarks.note(sentence)
        projectors = [each.paths[0] for each in _types_of(self._projectors)]
        projectors += [folder / record.files[0].path for record in manifest.projectors.values()]
        earlier_imatrix = folder / manifest.imatrix.path if manifest.imatrix else None
        return Release(
            folder=folder,
            paths=tuple(path for each in types for path in each.paths),
            written=tuple(path for each in types for path in each.paths if each.action == "make" and not dry_run),
            upload_command=upload_command(self._manifest.name, folder),
            warnings=tuple(self._remarks.warnings),
            notes=tuple(self._remarks.notes),
            projector=next(iter(projectors), None),
            imatrix=self._imatrix[1] if self._imatrix else earlier_imatrix,
            types=tuple(types),
            disk_needed=self._disk_needed,
            dry_run=dry_run,
        )

    def _new_manifest(self) -> Manifest:
        """That of this run, as yet without types."""
        source, origin = self._source, self._source.loaded.origin
        inherited = self._previous if source.continues else Manifest()
        names = [changes.model_name or changes.metadata.get("general.name") for changes in source.edits]
        manifest = Manifest(
            tool_version=__version__,
            source=origin.model_id,
            source_revision=origin.revision,
            source_digest=source.digest(origin.stamp),
            model_digest=source.digest(origin.settings_digest),
            options=recorded_options(self._conversion.request.given),
            card_sha256=self._previous.card_sha256,
            front_matter=self._previous.front_matter,
            imatrix=inherited.imatrix,
            keys=source.keys,
            edits=source.edits,
            title=next(filter(None, reversed(names)), origin.title),
            base_model=self._conversion.request.release.base_model or inherited.base_model,
            run_flags=list(self._remarks.run_flags),
            text_digest=inherited.text_digest,
        )
        if source.is_member:
            return manifest.model_copy(update=inherited.model_dump(include=_IDENTITY) | {"title": inherited.name})
        return manifest

    def _was_uploaded(self, variant: Variant) -> bool:
        key = self._source.prefix + (variant.name or variant.output.outtype)
        record = self._previous.types.get(key) if self._source.continues and not variant.is_named else None
        is_gone = record is not None and bool(absent_files(record.files, self._folder))
        has_same_stamps = self._previous.source_digest == self._manifest.source_digest
        if is_gone and (has_same_stamps or self._previous.model_digest == self._manifest.model_digest):
            self._remarks.note(f"{key.upper()} is no longer in the folder; it is made again only if --types names it")
            return True
        return False

    def _own_type(self) -> ReleaseType:
        key = self._source.own_key or ""
        record = self._previous.types[key]
        size = sum(file.size for file in record.files)
        return ReleaseType(key, self._source.own_paths, size, record.bits_per_weight, "keep", "")

    def _describe(self) -> None:
        manifest, given_base = self._manifest, self._conversion.request.release.base_model
        front_matter: dict[str, Any] | None = None
        if not self._source.is_member or not (manifest.front_matter or (self._folder / CARD).exists()):
            front_matter = self._source.front_matter(manifest.base_model, self._remarks)
        elif given_base:
            front_matter = {
                "base_model_relation": "quantized",
                **(manifest.front_matter or {}),
                "base_model": given_base,
            }
        if manifest.text_digest and Extra.PLOT.is_installed:
            write_plot(manifest, self._folder)
        write_side_files(manifest, front_matter, self._folder, self._remarks)


def _types_of(work: Work) -> list[ReleaseType]:
    types = []
    for key, wanted in work.wanted.items():
        plan = wanted.plan
        paths, bits = tuple(file.path for file in plan.files), bits_per_weight(plan.tensors)
        types.append(
            ReleaseType(
                key, paths, plan.size, bits, "make" if key in work.reasons else "keep", work.reasons.get(key, "")
            )
        )
    return types


def _side_files(folder: Path) -> list[Path]:
    return [folder / name for name in (CARD, SUMS, PLOT, manifests.NAME)]


def _check_folder(folder: Path, origin: Origin, other_inputs: Iterable[Path]) -> None:
    if folder.resolve() == origin.folder.resolve() and not origin.file_name:
        raise UsageError(f"--outdir {folder} is the checkpoint's own folder. Choose another.")
    check_replaceable(_side_files(folder), [*origin.inputs, *other_inputs])
    if (folder / SUMS).exists() and not (folder / manifests.NAME).exists():
        raise UsageError(f"{folder / SUMS} is not from an earlier release. Move it, or choose another --outdir.")
