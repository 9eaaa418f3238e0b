"""A run of `release` or `edit`: it decides everything, checks the space for all of it, and only then writes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from gguf import Keys

from convert.checks.contents import failed_checks
from convert.containers.gguf_file import GgufFile
from convert.containers.gguf_model import read_file_with_keys
from convert.containers.imatrix import read_imatrix
from convert.errors import InputError, UsageError
from convert.fileio import scratch_folder, sha256_of
from convert.model.index_tables import CUDA_RISK
from convert.model.model import TypedKeys
from convert.partial import exclusive, require_space, write_if_changed
from convert.pipeline.conversion import Conversion
from convert.plan.build import copy_permissions
from convert.plan.destination import check_replaceable
from convert.plan.rounding import LayerError
from convert.plan.type_files import type_file_contents, type_file_path
from convert.releasing import folder as folders
from convert.releasing.calibration import ReleaseCalibration
from convert.releasing.decide import Decider, Step, confirm_source, edit_step, outgrows_its_size
from convert.releasing.figures import Figures
from convert.releasing.imatrix import PlacedImatrix, confirm_imatrices, outside_imatrix, place_imatrix
from convert.releasing.keys import changes_of, merge_changes
from convert.releasing.source import Source, checksum_text
from convert.releasing.variants import kept_options, merge_options, variants_of
from convert.remarks import Remarks
from convert.specs import OutputSpec
from convert.specs.values import is_size
from convert.targets import TARGETS, Description
from convert.targets.ollama.modelfile import modelfile_for
from convert.threads import OnProgress, thread_count
from convert.write.staging import Staging, space_to_finish
from convert.write.writer import Rounder

# Failing one of these says something about the source, which the file then has right.
_CHECKS_THAT_WARN = ("unwritten regions",)
_CHECKS_MADE_BEFORE_WRITING = ("stop tokens", "chat template")


@dataclass(frozen=True)
class Outcome:
    steps: Sequence[Step]
    disk_needed: int
    imatrix: Path | None = None


class Build:
    """One run on a release's folder."""

    def __init__(self, conversion: Conversion, folder: Path, *, dry_run: bool) -> None:
        self.conversion, self.folder, self.dry_run = conversion, folder, dry_run
        self.request, self.remarks = conversion.request, conversion.remarks
        self.threads = thread_count(conversion.threads)
        self._as_read = self._manifest_bytes()
        self.manifest = folders.read_manifest(folder)
        self.layer_errors: dict[str, Sequence[LayerError]] = {}  # by the key of each type that it has made

    def release(
        self,
        source_name: str | Path,
        types: str | Iterable[str] | None,
        calibration_progress: OnProgress | None,
        evaluation_progress: OnProgress | None,
    ) -> Outcome:
        request, remarks, manifest, folder = self.request, self.remarks, self.manifest, self.folder
        variants = variants_of(types, request, manifest)
        given = {key: value for key, value in kept_options(request.given).items() if (key, value) != ("mtp", "only")}
        manifest.options = merge_options(manifest.options, given, request.release.unset)
        with scratch_folder() as scratch:
            source = Source(self.conversion, source_name, manifest, folder, scratch, dry_run=self.dry_run)
            self._check_folder(source)
            remarks.take_over(source.main.remarks)
            figures = Figures(source, manifest, folder) if request.release.evaluate else None
            remarks.refuse_if_strict()
            confirm_source(source, manifest, folder)
            decider = Decider(manifest, source, folder, scratch, self.threads)

            calibration, placed = self._find_imatrix(source, [decider.output_of(each.options) for each in variants])
            # Before calibrating, the steps are decided with a blank matrix: no refusal should come after hours of work.
            is_provisional = calibration and calibration.is_due and not self.dry_run
            own = Remarks(quiet=True, strict=remarks.strict) if is_provisional else remarks
            steps = decider.steps(variants, placed.imatrix if placed else None, own)
            if placed and source.given_imatrix and all(each.record.imatrix != placed.imatrix.digest for each in steps):
                remarks.note("--imatrix has no effect: no tensor is encoded in fewer than 8 bits")
                placed = None
            may_round = is_provisional or any(step.plan and step.plan.feedback_digest for step in steps)
            rounder = calibration.rounder() if calibration and may_round else None
            if figures and any(step.action == "make" for step in steps):
                figures.check_source()
            self._warn(steps, source)
            needed = _space_for(steps) + (placed.disk_needed if placed else 0)
            if self.dry_run:
                return Outcome(steps, needed, placed.imatrix.path if placed else None)

            with self._locked(needed):
                if calibration and calibration.is_due:
                    placed = calibration.measure(calibration_progress, needed)
                    self._record_new_sensitivities()
                    steps = decider.steps(variants, placed.imatrix, remarks)
                self._make(steps, placed, source, rounder)
                if calibration:
                    calibration.record_stamp()
                self._edit(steps)
                if figures:
                    figures.measure(evaluation_progress)
                    self._save()
        self._note_gaps()
        return Outcome(steps, needed, folder / manifest.imatrix.path if manifest.imatrix else None)

    def edit(self) -> list[tuple[GgufFile, TypedKeys]]:
        """Return each file whose keys change, as it was, with its new ones."""
        remarks, manifest, folder = self.remarks, self.manifest, self.folder
        merge_changes(manifest, changes_of(self.request.keys), is_edit=True, as_edits=True)
        present = {key: each for key, each in manifest.records.items() if (folder / each.first_path).exists()}
        if not present:
            raise InputError(
                f"none of the files of {folder} is there, so the edit cannot be checked. Download one again."
            )
        if damaged := folders.damaged_files((record.files[0] for record in present.values()), folder, self.threads):
            raise InputError(
                f"{folder / damaged[0].path} has changed since it was made, and a new checksum would hide that. Make "
                "it again with `release`."
            )
        with scratch_folder() as scratch:
            steps = [edit_step(key, record, manifest, folder, scratch, remarks) for key, record in present.items()]
        for step in steps:
            if outgrows_its_size(step, present[step.key]):
                raise UsageError(
                    f"the edit would take {step.key.upper()} past its size, to {step.record.size:,} bytes. Give the "
                    "same options to `release`, which chooses its types again."
                )
        for key, record in manifest.records.items():
            if key not in present and record.has_old_keys:
                name = key.upper()
                remarks.note(f"{name} is not in the folder, so it keeps its keys until it is made or downloaded again")
        remarks.refuse_if_strict()
        edits = [(read_file_with_keys(folder / step.record.first_path), step.plan.keys) for step in steps if step.plan]
        if not self.dry_run:
            with self._locked(_space_for(steps)):
                if placed := outside_imatrix(manifest, folder, remarks):
                    placed.add_to(manifest)
                self._edit(steps)
        return edits

    # Before anything is written

    def _check_folder(self, source: Source) -> None:
        folder, origin = self.folder, source.main.loaded.origin
        if source.checkpoint and folder.resolve() in map(Path.resolve, (origin.folder, source.checkpoint.store.folder)):
            raise UsageError(f"--outdir {folder} is the checkpoint's own folder. Choose another.")
        check_replaceable([folder / name for name in folders.SIDE_FILES], source.inputs)
        sums = folder / folders.SUMS
        if sums.exists() and not self._as_read and not self.request.release.overwrite:
            raise UsageError(f"{sums} is not from an earlier release. Move it, or add --overwrite.")

    def _find_imatrix(
        self, source: Source, outputs: Sequence[OutputSpec]
    ) -> tuple[ReleaseCalibration | None, PlacedImatrix | None]:
        """The one that is given, or the one of --calibrate, or else the release's own."""
        manifest, folder = self.manifest, self.folder
        placed = place_imatrix(source.given_imatrix, manifest, folder) if source.given_imatrix else None
        confirm_imatrices(manifest, folder, but_for=placed.imatrix.path if placed else None)
        calibration = None
        if self.request.calibration.calibrate:
            calibration = ReleaseCalibration(source, manifest, folder, outputs, dry_run=self.dry_run)
            placed = calibration.expected
        if "imatrix" in self.request.release.unset:
            manifest.drop_imatrix()
        elif not placed and not source.is_new:
            if manifest.imatrix and (path := folder / manifest.imatrix.path).exists():
                return None, PlacedImatrix(read_imatrix(path))
            placed = outside_imatrix(manifest, folder, self.remarks)
        return calibration, placed

    def _warn(self, steps: Sequence[Step], source: Source) -> None:
        """Of all that the files will not compute as the source does. Those that are kept have it on record."""
        of_imatrix = Remarks(quiet=True)
        if source.given_imatrix and not self.dry_run and any(step.model and step.record.imatrix for step in steps):
            checker = source.conversion(remarks=of_imatrix)
            checker.check_imatrix(source.given_imatrix, source.main.loaded, source.checkpoint)
        self.remarks.take_over(of_imatrix)
        for step in steps:
            if step.model:
                self.remarks.take_over(step.model.remarks)
                step.record.findings = source.public(of_imatrix.warnings) if step.record.imatrix else []
            elif step.is_asked:
                self.remarks.take_over(Remarks(warnings=step.record.findings))
        self.remarks.refuse_if_strict()

    # Writing

    def _manifest_bytes(self) -> bytes:
        path = self.folder / folders.MANIFEST
        return path.read_bytes() if path.is_file() else b""

    @contextmanager
    def _locked(self, needed: int) -> Iterator[None]:
        """Lock the folder, if it has `needed` bytes free and no other run has changed it."""
        nearest = next(each for each in (self.folder, *self.folder.parents) if each.exists())
        require_space(nearest, f"the release in {self.folder}", needed)
        with exclusive(self.folder, self.remarks):
            if self._manifest_bytes() != self._as_read:
                raise UsageError(f"another run has just changed {self.folder}. Run this one again.")
            yield
            folders.remove_empty_partials(self.folder)

    def _save(self) -> None:
        folders.save(self.manifest, self.folder, self.remarks)

    def _record_new_sensitivities(self) -> None:
        """They may just have been added to a listed matrix, and converting will take a long while."""
        if confirm_imatrices(self.manifest, self.folder):
            stored = folders.read_manifest(self.folder)  # without this run's settings
            confirm_imatrices(stored, self.folder)
            folders.save(stored, self.folder, self.remarks)

    def _make(
        self, steps: Sequence[Step], placed: PlacedImatrix | None, source: Source, rounder: Rounder | None
    ) -> None:
        manifest, making = self.manifest, [step for step in steps if step.action == "make"]
        by_model: dict[int, list[Step]] = {}  # the types of one model are written from one reading of it
        for step in making:
            by_model.setdefault(id(step.model), []).append(step)
        # New files are verified before any takes its name, so a refusal leaves the folder as it was.
        with ExitStack() as unpublished:
            for number, group in enumerate(by_model.values()):
                # The caller's progress is that of the first group. The others are a draft and a projector.
                writer = replace(self.conversion, progress=None) if number else self.conversion
                plans = [step.plan for step in group if step.plan]
                stagings = unpublished.enter_context(writer.writing(plans, rounder))
                for step, staging in zip(group, stagings, strict=True):
                    self._verify_and_hash(step, staging, source)
                    self.layer_errors[step.key] = staging.layer_errors
            staying = set() if source.is_new else {step.key for step in steps}
            for key in manifest.records.keys() - staying:
                manifest.put(key, None)
            if source.is_new:
                manifest.drop_imatrix()
            if placed:
                placed.add_to(manifest)
            source.describe()
            if not source.member:
                manifest.code_stamp = source.main.code_stamp
            self._mark_pending(making)
            for step in making:
                if step.plan and step.model and is_size(step.record.options["type"]):
                    write_if_changed(type_file_path(step.plan), type_file_contents(step.plan, step.model.loaded.model))
        for step in making:
            manifest.put(step.key, manifest.pending.pop(step.key))
        folders.copy_licences(source.licence_files(), manifest, self.folder)

    def _verify_and_hash(self, step: Step, staging: Staging, source: Source) -> None:
        record, remarks = step.record, self.remarks
        earlier = self.manifest.records.get(step.key)
        name = PurePosixPath(record.first_path).name
        paths = staging.finish()
        if step.reason and earlier:
            remarks.note(f"made {step.key.upper()} again, in place of {earlier.first_path}: {step.reason}")
        findings = list(filter(None, [staging.progress.warning, *record.findings]))
        for check in failed_checks(paths, self.threads):
            if check.name in _CHECKS_THAT_WARN:
                findings.append(f"{name}: {check.details[0]}")
            elif check.name not in _CHECKS_MADE_BEFORE_WRITING and not all(CUDA_RISK in each for each in check.details):
                raise InputError(f"{name} fails verification: {check.details[0]}. Mend the source or the options.")
        record.findings = source.public(findings)
        remarks.take_over(Remarks(warnings=findings))
        remarks.refuse_if_strict()
        for file, digest in zip(record.files, folders.hashes_of(paths, self.threads), strict=True):
            file.sha256 = digest
        record.source_checksum = None if source.member else checksum_text(staging.done.checksum)
        if earlier and earlier.files == record.files and not source.is_new:  # it was deleted, and is the same again
            record.quality = earlier.quality
        remarks.note(f"verified {name}")

    def _mark_pending(self, steps: Sequence[Step]) -> None:
        """List files as pending before they take their names, and drop the figures of those that they replace."""
        for step in steps:
            self.manifest.pending[step.key] = step.record
            if earlier := self.manifest.records.get(step.key):
                earlier.quality = step.record.quality
        self._save()

    def _edit(self, steps: Sequence[Step]) -> None:
        """Give each type its keys. The manifest says which still lack them, so a later run finishes a stopped edit."""
        manifest = self.manifest
        for step in steps:
            if step.action == "keep":
                manifest.put(step.key, step.record)
            elif step.action == "edit":
                manifest.records[step.key].has_old_keys = True
        edits = [(step, step.plan) for step in steps if step.action == "edit" and step.plan]
        done, total = 0, sum(plan.size for _, plan in edits)
        # After making, the caller's progress has reached its end.
        progress = None if any(step.action == "make" for step in steps) else self.conversion.progress
        for step, plan in edits:
            self._save()
            writer = replace(self.conversion, progress=_share(progress, done, plan.size, total))
            with writer.writing([plan]) as (staging,):
                (part,) = staging.finish()
                copy_permissions(plan.path, part)
                step.record.files[0].sha256 = sha256_of(part)
                self._mark_pending([step])
            manifest.put(step.key, manifest.pending.pop(step.key))
            done += plan.size
        for record in manifest.types.values():
            if record.options.get("target") == "ollama" and not folders.absent_files(record.files, self.folder):
                record.modelfile = _write_modelfile(self.folder / record.first_path, self.remarks)
        self._save()

    def _note_gaps(self) -> None:
        unmeasured = ", ".join(key.upper() for key, record in self.manifest.models.items() if not record.quality)
        if self.manifest.evaluation and unmeasured:
            texts = ", ".join(self.manifest.evaluation.texts)
            self.remarks.note(f"the card has no figures for {unmeasured}; --evaluate with {texts} adds them")
        if "repo" not in self.manifest.options:
            self.remarks.note("the card's commands say YOUR-NAME; give --repo OWNER/NAME before you upload it")


def _space_for(steps: Sequence[Step]) -> int:
    """New files grow side by side. Edited ones take turns, and each then frees its old self."""
    made = [space_to_finish(step.plan) for step in steps if step.plan and step.action == "make"]
    edited = [space_to_finish(step.plan) for step in steps if step.plan and step.action == "edit"]
    return sum(made) + max(edited, default=0)


def _share(progress: OnProgress | None, before: int, size: int, total: int) -> OnProgress | None:
    """The progress of one file, as a part of that of all."""
    return progress and (lambda done, of: progress(before + size * done // max(1, of), total))


def _write_modelfile(path: Path, remarks: Remarks) -> str:
    keys = read_file_with_keys(path).keys
    tokenizer = {key: value for key, value in keys.items() if key.startswith("tokenizer.")}
    description = Description(str(keys.get(Keys.General.ARCHITECTURE)), keys, tokenizer)
    modelfile, contents = modelfile_for(path, TARGETS["ollama"].modelfile_settings(description, remarks) or "")
    write_if_changed(modelfile, contents)
    return modelfile.name
