"""A run of `release` or `edit`: it decides everything, checks the space for all of it, and only then writes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from gguf import Keys

from convert.checks.contents import failed_checks
from convert.containers.gguf_file import GgufFile
from convert.containers.gguf_model import read_file_with_keys
from convert.errors import InputError, UsageError
from convert.fileio import scratch_folder, sha256_of
from convert.model.index_tables import CUDA_RISK
from convert.model.model import TypedKeys
from convert.partial import exclusive, require_space, write_if_changed
from convert.pipeline.calibrator import Calibrator
from convert.pipeline.conversion import Conversion
from convert.plan.build import copy_permissions
from convert.plan.destination import check_replaceable
from convert.plan.fingerprint import code_digest
from convert.plan.sizing import type_file_contents, type_file_path
from convert.releasing import folder as folders
from convert.releasing import imatrix as imatrices
from convert.releasing.decide import Decider, FolderState, Step, confirm_source, edit_step, outgrows_its_size
from convert.releasing.figures import Figures
from convert.releasing.imatrix import PlacedImatrix
from convert.releasing.keys import changes_of, merge_changes
from convert.releasing.manifest import DRAFT_PREFIX, Manifest
from convert.releasing.names import stem_of
from convert.releasing.source import Source, checksum_text
from convert.releasing.variants import kept_options, merged, variants_of
from convert.remarks import Remarks
from convert.specs.values import is_size
from convert.targets import TARGETS, Description
from convert.targets.ollama.modelfile import modelfile_for
from convert.texts.chunks import digest_of
from convert.threads import OnProgress, thread_count
from convert.write.staging import Staging, space_to_finish

# Failing one of these says something about the source, which the file then has right.
_CHECKS_THAT_WARN = ("unwritten regions",)
_CHECKS_MADE_BEFORE_WRITING = ("stop tokens", "chat template")


@dataclass(frozen=True)
class Outcome:
    manifest: Manifest
    steps: Sequence[Step]
    disk_needed: int
    imatrix: Path | None = None


def run_release(
    conversion: Conversion,
    source_name: str | Path,
    folder: Path,
    types: str | Iterable[str] | None,
    calibration_progress: OnProgress | None,
    evaluation_progress: OnProgress | None,
    *,
    dry_run: bool,
) -> Outcome:
    request, remarks, as_read = conversion.request, conversion.remarks, _manifest_bytes(folder)
    manifest = folders.read_manifest(folder)
    variants = variants_of(types, request, manifest)
    given = {key: value for key, value in kept_options(request.given).items() if (key, value) != ("mtp", "only")}
    manifest.options = merged(manifest.options, given, request.release.unset)
    with scratch_folder() as scratch:
        source = Source(conversion, source_name, manifest, folder, scratch, dry_run=dry_run)
        _check_folder(source, folder)
        remarks.take_over(source.main.remarks)
        figures = Figures(source, manifest, folder) if request.release.evaluate else None
        remarks.refuse_if_strict()
        confirm_source(source, manifest, folder)
        if source.is_new:
            adapters = [each.name for each in source.adapters if "general.name" not in manifest.keys]
            manifest.stem = stem_of([manifest.title, *adapters])
        state = FolderState.of(manifest, folder, thread_count(conversion.threads))
        decider = Decider(manifest, source, folder, state, scratch)

        has_sizes = any(each.output().target_size for each in variants)
        calibrator, matrix = _imatrix_for(source, manifest, folder, says_so=dry_run and has_sizes, dry_run=dry_run)
        # Before calibrating, this is a rehearsal with a blank matrix: no refusal should come after hours of work.
        own = Remarks(quiet=True, strict=remarks.strict) if calibrator and not dry_run else remarks
        steps = decider.steps(variants, matrix.imatrix if matrix else None, own)
        if matrix and source.given_imatrix and not any(step.record.imatrix == matrix.imatrix.digest for step in steps):
            remarks.note("--imatrix has no effect: no tensor is encoded in fewer than 8 bits")
            matrix = None
        _warn(steps, matrix, source, dry_run=dry_run)
        needed = _space_for(steps) + (matrix.disk_needed if matrix else 0)
        if dry_run:
            return Outcome(manifest, steps, needed, matrix.imatrix.path if matrix else None)

        with _holding(folder, as_read, needed, remarks):
            if calibrator and matrix:
                measured = calibrator.run(matrix.imatrix.path, calibration_progress, with_sensitivities=has_sizes)
                matrix = PlacedImatrix(measured, None, tuple(map(digest_of, request.calibration.calibrate)))
                _follow_sensitivities(manifest, folder, remarks)
                steps = decider.steps(variants, measured, remarks)
            _make(steps, matrix, source, manifest, folder, conversion)
            _edit(steps, manifest, folder, conversion)
            if figures:
                figures.measure(evaluation_progress)
                folders.save(manifest, folder, remarks)
    _note_gaps(manifest, remarks)
    return Outcome(manifest, steps, needed, folder / manifest.imatrix.path if manifest.imatrix else None)


def run_edit(conversion: Conversion, folder: Path, *, dry_run: bool) -> list[tuple[GgufFile, TypedKeys]]:
    """Each file whose keys change, as it was, with its new ones."""
    remarks, as_read = conversion.remarks, _manifest_bytes(folder)
    manifest = folders.read_release(folder)
    merge_changes(manifest, changes_of(conversion.request.keys), is_edit=True, as_edits=True)
    present = {key: each for key, each in manifest.records.items() if not folders.absent_files(each.files[:1], folder)}
    if not present:
        raise InputError(f"none of the files of {folder} is there, so the edit cannot be checked. Download one again.")
    first_files = (record.files[0] for record in present.values())
    for file in folders.damaged_files(first_files, folder, thread_count(conversion.threads)):
        raise InputError(
            f"{folder / file.path} has changed since it was made, and a new checksum would hide that. Make it again "
            "with `release`."
        )
    with scratch_folder() as scratch:
        steps = [edit_step(key, record, manifest, folder, scratch, remarks) for key, record in present.items()]
    for step in steps:
        if outgrows_its_size(step, present[step.key]):
            raise UsageError(
                f"the edit would take {step.key.upper()} past its size, to {step.record.size:,} bytes. Give the same "
                "options to `release`, which chooses its types again."
            )
    for key in (key for key, record in manifest.records.items() if key not in present and record.has_old_keys):
        remarks.note(f"{key.upper()} is not in the folder, so it keeps its keys until it is made or downloaded again")
    remarks.refuse_if_strict()
    edits = [(read_file_with_keys(step.record.paths(folder)[0]), step.plan.keys) for step in steps if step.plan]
    if not dry_run:
        with _holding(folder, as_read, _space_for(steps), remarks):
            if matrix := imatrices.outside_imatrix(manifest, folder, remarks):
                matrix.add_to(manifest)
            _edit(steps, manifest, folder, conversion)
    return edits


def _manifest_bytes(folder: Path) -> bytes:
    return (folder / folders.MANIFEST).read_bytes() if (folder / folders.MANIFEST).is_file() else b""


@contextmanager
def _holding(folder: Path, manifest_as_read: bytes, needed: int, remarks: Remarks) -> Iterator[None]:
    require_space(next(each for each in (folder, *folder.parents) if each.exists()), f"the release in {folder}", needed)
    with exclusive(folder, remarks):
        if _manifest_bytes(folder) != manifest_as_read:
            raise UsageError(f"another run has just changed {folder}. Run this one again.")
        yield
        folders.remove_empty_partials(folder)


def _space_for(steps: Sequence[Step]) -> int:
    """New files grow side by side. Edited ones take turns, and each then frees its old self."""
    made, edited = ([step.plan for step in steps if step.plan and step.action == each] for each in ("make", "edit"))
    return sum(map(space_to_finish, made)) + max(map(space_to_finish, edited), default=0)


def _check_folder(source: Source, folder: Path) -> None:
    origin = source.main.loaded.origin
    if source.checkpoint and folder.resolve() in (origin.folder.resolve(), source.checkpoint.store.folder.resolve()):
        raise UsageError(f"--outdir {folder} is the checkpoint's own folder. Choose another.")
    check_replaceable([folder / name for name in folders.SIDE_FILES], source.inputs)
    if (
        (folder / folders.SUMS).exists()
        and not (folder / folders.MANIFEST).exists()
        and not source.request.release.overwrite
    ):
        raise UsageError(f"{folder / folders.SUMS} is not from an earlier release. Move it, or add --overwrite.")


def _imatrix_for(
    source: Source, manifest: Manifest, folder: Path, *, says_so: bool, dry_run: bool
) -> tuple[Calibrator | None, PlacedImatrix | None]:
    """The matrix that stands in for the one to be measured, or the one that is given, or else the release's own."""
    calibrator, matrix = None, None
    if source.checkpoint and source.request.calibration.calibrate:
        calibrator = Calibrator(source.conversion(), source.checkpoint, manifest.stem)
        matrix = PlacedImatrix(calibrator.stand_in(calibrator.path_in(folder, dry_run=dry_run), has_sizes=says_so))
    elif source.given_imatrix:
        matrix = imatrices.placed(source.given_imatrix, manifest, folder)
    imatrices.require_unchanged(manifest, folder, but_for=matrix)
    if "imatrix" in source.request.release.unset:
        manifest.earlier_imatrices, manifest.imatrix = manifest.matrices, None
    elif not matrix and not source.is_new:
        matrix = imatrices.own_imatrix(manifest, folder) or imatrices.outside_imatrix(manifest, folder, source.remarks)
    return calibrator, matrix


def _follow_sensitivities(manifest: Manifest, folder: Path, remarks: Remarks) -> None:
    """They may just have been added to a listed matrix, and converting will take a long while."""
    before = [each.sha256 for each in manifest.matrices]
    imatrices.require_unchanged(manifest, folder, but_for=None)
    if before != [each.sha256 for each in manifest.matrices]:
        stored = folders.read_manifest(folder)
        imatrices.require_unchanged(stored, folder, but_for=None)
        folders.save(stored, folder, remarks)


def _warn(steps: Sequence[Step], matrix: PlacedImatrix | None, source: Source, *, dry_run: bool) -> None:
    """Of all that the files will not compute as the source does."""
    of_the_matrix = Remarks(quiet=True)
    if matrix and source.given_imatrix and not dry_run:
        source.conversion(remarks=of_the_matrix).check_imatrix(
            source.given_imatrix, source.main.loaded, source.checkpoint
        )
    source.remarks.take_over(of_the_matrix)
    for step in steps:
        if step.model:
            source.remarks.take_over(step.model.remarks)
            step.record.findings = source.public(of_the_matrix.warnings) if step.record.imatrix else []
        elif step.is_asked:
            source.remarks.take_over(Remarks(warnings=step.record.findings))
    source.remarks.refuse_if_strict()


def _note_gaps(manifest: Manifest, remarks: Remarks) -> None:
    unmeasured = [key for key, each in manifest.types.items() if not each.quality and not key.startswith(DRAFT_PREFIX)]
    if manifest.evaluation and unmeasured:
        texts = ", ".join(manifest.evaluation.texts)
        remarks.note(f"the card has no figures for {', '.join(unmeasured).upper()}; --evaluate with {texts} adds them")
    if "repo" not in manifest.options:
        remarks.note("the card's commands say YOUR-NAME; give --repo OWNER/NAME before you upload it")


def _make(
    steps: Sequence[Step],
    matrix: PlacedImatrix | None,
    source: Source,
    manifest: Manifest,
    folder: Path,
    conversion: Conversion,
) -> None:
    making = [step for step in steps if step.action == "make"]
    # New files are verified before any takes its name, so a refusal leaves the folder as it was.
    with ExitStack() as unpublished:
        for number, group in enumerate(_by_model(making)):
            # The caller's progress is that of the first group. The others are a draft and a projector.
            writer = conversion if number == 0 else replace(conversion, progress=None)
            stagings = unpublished.enter_context(writer.writing([step.plan for step in group if step.plan]))
            for step, staging in zip(group, stagings, strict=True):
                _verify_and_hash(step, staging, source, manifest, conversion)
        for key in [key for key in manifest.records if source.is_new or key not in {step.key for step in steps}]:
            manifest.put(key, None)
        if source.is_new:
            manifest.earlier_imatrices, manifest.imatrix = manifest.matrices, None
        if matrix:
            matrix.add_to(manifest)
        source.describe()
        manifest.code_stamp = manifest.code_stamp if source.member else code_digest()
        _announce(making, manifest, folder, conversion.remarks)
        for step in making:
            if step.plan and step.model and is_size(step.record.options["type"]):
                write_if_changed(type_file_path(step.plan), type_file_contents(step.plan, step.model.loaded.model))
    _list(making, manifest)
    folders.copy_licences(source.licence_files(), manifest, folder)


def _by_model(steps: Sequence[Step]) -> list[list[Step]]:
    """The types of one model are written from one reading of it."""
    models = list({id(step.model): step.model for step in steps}.values())
    return [[step for step in steps if step.model is model] for model in models]


def _verify_and_hash(step: Step, staging: Staging, source: Source, manifest: Manifest, conversion: Conversion) -> None:
    record, remarks, threads = step.record, conversion.remarks, thread_count(conversion.threads)
    name, paths, earlier = PurePosixPath(record.files[0].path).name, staging.finish(), manifest.records.get(step.key)
    if step.reason and earlier:
        remarks.note(f"made {step.key.upper()} again, in place of {earlier.files[0].path}: {step.reason}")
    findings = [staging.progress.warning, *record.findings]
    for check in failed_checks(paths, threads):
        if check.name in _CHECKS_THAT_WARN:
            findings.append(f"{name}: {check.details[0]}")
        elif check.name not in _CHECKS_MADE_BEFORE_WRITING and not all(CUDA_RISK in each for each in check.details):
            raise InputError(f"{name} fails verification: {check.details[0]}. Mend the source or the options.")
    record.findings = source.public(list(filter(None, findings)))
    remarks.take_over(Remarks(warnings=list(filter(None, findings))))
    remarks.refuse_if_strict()
    for file, digest in zip(record.files, folders.hashes_of(paths, threads), strict=True):
        file.sha256 = digest
    record.source_checksum = None if source.member else checksum_text(staging.done.checksum)
    if earlier and earlier.files == record.files and not source.is_new:  # it was deleted, and is the same again
        record.quality = earlier.quality
    remarks.note(f"verified {name}")


def _announce(steps: Sequence[Step], manifest: Manifest, folder: Path, remarks: Remarks) -> None:
    """Before files take their names, whatever would then be false is taken back."""
    for step in steps:
        manifest.pending[step.key] = step.record
        if earlier := manifest.records.get(step.key):
            earlier.quality = step.record.quality
    folders.save(manifest, folder, remarks)


def _list(steps: Sequence[Step], manifest: Manifest) -> None:
    for step in steps:
        manifest.put(step.key, manifest.pending.pop(step.key))


def _edit(steps: Sequence[Step], manifest: Manifest, folder: Path, conversion: Conversion) -> None:
    """Give each type its keys. The manifest says which still lack them, so any later run finishes a stopped edit."""
    edits = [(step, step.plan) for step in steps if step.action == "edit" and step.plan]
    for step in steps:
        if step.action == "keep":
            manifest.put(step.key, step.record)
        elif step.action == "edit":
            manifest.records[step.key].has_old_keys = True
    done, total = 0, sum(plan.size for _, plan in edits)
    is_the_only_work = not any(step.action == "make" for step in steps)

    def report(within: int, of: int) -> None:
        if conversion.progress and is_the_only_work:  # else the caller's progress has reached its end
            conversion.progress(done + plan.size * within // max(1, of), total)

    for step, plan in edits:
        folders.save(manifest, folder, conversion.remarks)
        with replace(conversion, progress=report).writing([plan]) as (staging,):
            (part,) = staging.finish()
            copy_permissions(plan.path, part)
            step.record.files[0].sha256 = sha256_of(part)
            _announce([step], manifest, folder, conversion.remarks)
        _list([step], manifest)
        done += plan.size
    for record in manifest.types.values():
        if record.options.get("target") == "ollama" and not folders.absent_files(record.files, folder):
            record.modelfile = _write_modelfile(folder / record.files[0].path, conversion.remarks)
    folders.save(manifest, folder, conversion.remarks)


def _write_modelfile(path: Path, remarks: Remarks) -> str:
    keys = read_file_with_keys(path).keys
    tokenizer = {key: value for key, value in keys.items() if key.startswith("tokenizer.")}
    description = Description(str(keys.get(Keys.General.ARCHITECTURE)), keys, tokenizer)
    modelfile, contents = modelfile_for(path, TARGETS["ollama"].modelfile_settings(description, remarks) or "")
    write_if_changed(modelfile, contents)
    return modelfile.name
