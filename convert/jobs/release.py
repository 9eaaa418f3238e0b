"""From a checkpoint or a GGUF file to a folder of verified GGUF files that is ready to upload."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Unpack

from convert.errors import UsageError, public_errors
from convert.fileio import user_path
from convert.jobs.calibrate import check_calibration_options
from convert.jobs.converting import Conversion
from convert.jobs.releasing.choosing import variants_to_plan
from convert.jobs.releasing.matrix import ReleaseMatrix, check_unchanged, matrix_for
from convert.jobs.releasing.plans import Planner, recorded_options
from convert.jobs.releasing.quality import check_evaluation, measure_quality
from convert.jobs.releasing.source import ReleaseSource, open_source
from convert.jobs.releasing.writing import Work, complete
from convert.model.model import Origin
from convert.plan.destination import check_replaceable
from convert.plan.type_file import type_file_contents, type_file_path
from convert.publishing import manifest as manifests
from convert.publishing.earlier import EarlierTypes
from convert.publishing.key_changes import keys_of_release
from convert.publishing.manifest import Manifest, TypeRecord, absent_files
from convert.publishing.side_files import CARD, SIDE_FILES, SUMS, update_plot, write_side_files
from convert.publishing.upload import leftovers, upload_command
from convert.result import bits_per_weight
from convert.specs import RELEASE_SPECS
from convert.specs.keywords import ReleaseKeywords, shows_keywords
from convert.specs.variants import Variant, split_options, variants_of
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
    conversion = Conversion.of(options, threads, progress, RELEASE_SPECS)
    folder = user_path(outdir).absolute()
    request = conversion.request
    variants = variants_of(types, request, _HUB_FILE_LIMIT if target_of(request).loads_splits else 0)
    check_calibration_options(request, has_other_text=bool(request.release.evaluate))
    with public_errors():
        previous = manifests.read_manifest(folder)
        with open_source(conversion, source, folder, previous, dry_run=dry_run) as given:
            _check_folder(folder, given.loaded.origin, request.types.files)
            if request.release.evaluate:
                check_evaluation(given, previous, folder)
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
    _matrix: ReleaseMatrix | None  # if this run uses or makes one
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
        is_own_type_asked = any(source.is_already(variant.label) for variant in variants)
        self._own = [self._own_type()] if is_own_type_asked else []
        asked = variants_to_plan(variants, source, previous, self._manifest, folder, remarks)
        matrix = matrix_for(source, asked, self._planner, previous, folder, remarks, dry_run=dry_run, progress=progress)
        wanted = dict(self._planner.wanted(variant, matrix.imatrix if matrix else None) for variant in asked)
        projectors = self._planner.projectors(self._conversion.request.given)
        remarks.refuse_if_strict()

        is_guided = any(each.plan.imatrix_digest for each in wanted.values())
        self._matrix = matrix if is_guided or self._conversion.request.calibration.calibrate else None
        if self._manifest.imatrix and not self._matrix:
            check_unchanged(self._manifest.imatrix, folder)

        earlier = self._earlier(previous.types)
        self._types = Work.of(wanted, earlier, self._planner.plain_plans)
        for outtype in _WITNESSES:
            if earlier.needs_a_witness and outtype in earlier.records and outtype not in wanted:
                like = variants[0].split_like(earlier.records[outtype].options)
                earlier.compare_bytes(outtype, self._planner.witness(outtype, like.output))
        if previous.source_digest == self._manifest.source_digest:
            uploaded = [key for key, record in previous.projectors.items() if absent_files(record.files, folder)]
            projectors = {key: each for key, each in projectors.items() if key not in uploaded}
        self._projectors = Work.of(projectors, self._earlier(previous.projectors))
        self._check_outputs()
        self._disk_needed = sum(map(space_to_finish, [*self._types.plans, *self._projectors.plans]))
        if self._matrix:
            self._disk_needed += self._matrix.disk_needed

    def write(self) -> None:
        manifest, folder, edit_count = self._manifest, self._folder, len(self._manifest.edits)
        # Read now: release 0.1.0 kept them only in files that may be about to go.
        has_new_keys = bool(self._previous.types) and keys_of_release(self._previous, folder) != manifest.keys
        # New files are verified before they take their names, so a refusal leaves the folder as it was.
        with ExitStack() as unpublished:
            manifest.types = complete(self._types, self._conversion, edit_count, folder, unpublished)
            silent = replace(self._conversion, progress=None)  # the caller's progress has reached its end
            manifest.projectors = complete(self._projectors, silent, edit_count, folder, unpublished)
            if self._matrix:
                manifest.imatrix = self._matrix.copy_into_place()
            # First: a file that is listed but not yet renamed is finished by the next run, at no cost.
            manifests.save_manifest(manifest, folder)
        self._note_types_left_behind(has_new_keys=has_new_keys)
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
        imatrix = folder / self._manifest.imatrix.path if self._manifest.imatrix else None
        if self._matrix:
            imatrix = self._matrix.path
        return Release(
            folder=folder,
            paths=tuple(path for each in types for path in each.paths),
            written=tuple(path for each in types for path in each.paths if each.action == "make" and not dry_run),
            upload_command=upload_command(self._manifest.name, folder),
            warnings=tuple(self._remarks.warnings),
            notes=tuple(self._remarks.notes),
            projector=next(iter(projectors), None),
            imatrix=imatrix,
            types=tuple(types),
            disk_needed=self._disk_needed,
            dry_run=dry_run,
        )

    def _earlier(self, records: dict[str, TypeRecord]) -> EarlierTypes:
        threads = thread_count(self._conversion.threads)
        return EarlierTypes(records, self._previous, self._manifest, self._folder, threads, self._remarks)

    def _check_outputs(self) -> None:
        listed = {self._folder / file.path for file in self._previous.files}
        for plan in (*self._types.plans, *self._projectors.plans):
            for file in plan.files:
                if self._matrix and file.path == self._matrix.path:
                    raise UsageError(f"the importance matrix has the name of the output {file.path}. Rename it.")
                if file.path.exists() and file.path not in listed:
                    self._remarks.note(f"{file.path.name} is no part of this release yet, and a new file replaces it")

    def _note_types_left_behind(self, *, has_new_keys: bool) -> None:
        """Name the types that stay listed, though this run would have made them differently."""
        for key, record in self._manifest.types.items():
            if key in self._types.wanted:
                continue
            advice = "name it in --types to make it again"
            if has_new_keys:
                self._remarks.note(f"{key.upper()} keeps its earlier name and metadata; {advice}")
            if self._matrix and record.imatrix_digest and record.imatrix_digest != self._matrix.imatrix.digest:
                self._remarks.note(f"{key.upper()} was made with another importance matrix; {advice}")

    def _new_manifest(self) -> Manifest:
        """The manifest of this run, as yet without types."""
        source, origin = self._source, self._source.loaded.origin
        inherited = self._previous if source.continues else Manifest()
        names = [changes.new_name for changes in source.edits if changes.new_name]
        options = self._conversion.request.given
        splits = split_options(options) or split_options(inherited.options)
        manifest = Manifest(
            tool_version=__version__,
            source=origin.model_id,
            source_revision=origin.revision,
            source_digest=source.digest(origin.stamp),
            model_digest=source.digest(origin.settings_digest),
            options=recorded_options({**options, **splits}),
            card_sha256=self._previous.card_sha256,
            front_matter=self._previous.front_matter,
            imatrix=inherited.imatrix,
            keys=source.keys,
            edits=source.edits,
            title=names[-1] if names else origin.title,
            base_model=self._conversion.request.release.base_model or inherited.base_model,
            run_flags=list(self._remarks.run_flags),
            text_digest=self._previous.text_digest,
        )
        if source.is_member:
            return manifest.model_copy(update=inherited.model_dump(include=_IDENTITY) | {"title": inherited.name})
        return manifest

    def _own_type(self) -> ReleaseType:
        key = self._source.own_key or ""
        record = self._previous.types[key]
        return ReleaseType(key, self._source.own_paths, record.size, record.bits_per_weight, "keep", "")

    def _describe(self) -> None:
        write_side_files(self._manifest, self._front_matter(), self._folder, self._remarks)
        if self._manifest.text_digest:
            update_plot(self._manifest, self._folder)

    def _front_matter(self) -> dict[str, Any] | None:
        """None leaves the card's as it is: one of the release's own files knows less than its checkpoint did."""
        manifest = self._manifest
        has_card = bool(manifest.front_matter) or (self._folder / CARD).exists()
        if not (self._source.is_member and has_card):
            return self._source.front_matter(manifest.base_model, self._remarks)
        if base_model := self._conversion.request.release.base_model:
            return {"base_model_relation": "quantized", **(manifest.front_matter or {}), "base_model": base_model}
        return None


def _types_of(work: Work) -> list[ReleaseType]:
    types = []
    for key, wanted in work.wanted.items():
        plan = wanted.plan
        types.append(
            ReleaseType(
                name=key,
                paths=tuple(file.path for file in plan.files),
                size=plan.size,
                bits_per_weight=bits_per_weight(plan.tensors),
                action="make" if key in work.reasons else "keep",
                reason=work.reasons.get(key, ""),
            )
        )
    return types


def _check_folder(folder: Path, origin: Origin, other_inputs: Iterable[Path]) -> None:
    if folder.resolve() == origin.folder.resolve() and not origin.file_name:
        raise UsageError(f"--outdir {folder} is the checkpoint's own folder. Choose another.")
    check_replaceable([folder / name for name in SIDE_FILES], [*origin.inputs, *other_inputs])
    if (folder / SUMS).exists() and not (folder / manifests.NAME).exists():
        raise UsageError(f"{folder / SUMS} is not from an earlier release. Move it, or choose another --outdir.")
