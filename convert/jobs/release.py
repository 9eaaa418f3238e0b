"""From a checkpoint or a GGUF file to a folder of verified GGUF files that is ready to upload."""

import hashlib
import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from convert.chat.problems import stop_problems
from convert.containers.imatrix import Imatrix
from convert.errors import InputError, UsageError, public_errors
from convert.fileio import user_path
from convert.jobs.converting import Conversion
from convert.jobs.release_source import ReleaseSource, open_source
from convert.jobs.verify import failed_checks
from convert.model.model import Loaded, Origin
from convert.plan.build import build_plan
from convert.plan.destination import check_replaceable
from convert.plan.plan import Plan
from convert.publishing import manifest as manifests
from convert.publishing.card import checksums, model_card
from convert.publishing.earlier import EarlierTypes
from convert.publishing.manifest import FileRecord, Manifest, TypeRecord, hashes_of, sha256_of
from convert.remarks import Remarks
from convert.result import Result
from convert.specs import ALL_SPECS, GgufSpec, OutputSpec, Request
from convert.targets import target_of
from convert.targets.modelfile import modelfile_for
from convert.tensor_types import PRESETS, full_outtype
from convert.version import __version__
from convert.write.partial_folder import exclusive, write_if_changed
from convert.write.writer import OnProgress, thread_count

RELEASE_SPECS = (*ALL_SPECS, GgufSpec)

_HUB_FILE_LIMIT = 50 * 10**9
_CARD, _SUMS = "README.md", "SHA256SUMS"
# Failing one of these says something about the source, which the file then has right.
_CHECKS_THAT_WARN = ("unwritten regions",)
_CHECKS_MADE_BEFORE_WRITING = ("stop tokens", "chat template")
_IDENTITY = {"source", "source_revision", "source_digest", "model_digest"}  # of a manifest


@dataclass(frozen=True)
class Release:
    folder: Path
    paths: tuple[Path, ...]  # the GGUF files of the types that were asked for
    written: tuple[Path, ...]  # those of them that this run made
    upload_command: str
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    projector: Path | None = None  # if the model has a vision tower


def release(
    source: str | Path,
    outdir: str | Path,
    *,
    types: str | Iterable[str] = ("bf16", "q8_0", "q4_k_m"),
    threads: int | None = None,
    progress: OnProgress | None = None,
    **options: Any,
) -> Release:
    """Make each type from one reading of the source, verify it, and describe it. Nothing is uploaded."""
    conversion, folder = Conversion.of(options, threads, progress, RELEASE_SPECS), user_path(outdir).absolute()
    outputs, remarks = _outputs(types, conversion.request), conversion.remarks
    with public_errors():
        imatrix = conversion.read_imatrix()
        given = open_source(conversion, source, folder)
        loaded = given.loaded
        _check_folder(folder, loaded.origin)
        others = [output for output in outputs if not given.is_already(output.outtype)]
        planned = [_plan(loaded, output, imatrix, folder, remarks) for output in others]
        plans = {given.prefix + plan.outtype: plan for plan in planned}
        projectors = {}
        if given.projector:
            plan = build_plan(given.projector, OutputSpec(folder=folder), None, remarks)
            projectors[plan.outtype] = plan
        for problem in stop_problems(loaded.model.tokenizer):
            remarks.warn(problem)
        remarks.refuse_if_strict()
        with exclusive(folder, remarks):
            previous = manifests.read_manifest(folder)
            manifest = _manifest(loaded, conversion.request.given, previous)
            if given.is_member:
                manifest = manifest.model_copy(update=previous.model_dump(include=_IDENTITY))
            written = _write_missing_files(conversion, plans, projectors, previous, manifest, folder)
            if loaded.modelfile_settings is not None:
                for plan in plans.values():
                    write_if_changed(*modelfile_for(plan.path, loaded.modelfile_settings))
            _write_side_files(given, manifest, folder, remarks)
    name, own_paths = given.title, given.own_paths if len(others) < len(outputs) else ()
    repository = "".join(each if each.isascii() and (each.isalnum() or each in "._") else "-" for each in name)
    return Release(
        folder=folder,
        paths=(*own_paths, *(file.path for plan in plans.values() for file in plan.files)),
        written=tuple(file.path for plan in written for file in plan.files),
        upload_command=shlex.join(["hf", "upload", f"YOUR-NAME/{repository.strip('-.')}-GGUF", str(folder), "."]),
        warnings=tuple(remarks.warnings),
        notes=tuple(remarks.notes),
        projector=next((folder / record.files[0].path for record in manifest.projectors.values()), None),
    )


def _outputs(types: str | Iterable[str], request: Request) -> list[OutputSpec]:
    names = [name.strip() for name in (types.split(",") if isinstance(types, str) else types) if name.strip()]
    if not names:
        raise UsageError("--types is empty. Give some, such as bf16,q8_0,q4_k_m.")
    split = request.split
    if target_of(request).loads_splits and request.given.get("split_max_size") is None:
        split = replace(split, split_max_size=_HUB_FILE_LIMIT)
    # Among other types, the options that shape a quantised mix apply only to the types below 8 bits.
    outtypes = list(dict.fromkeys(map(full_outtype, names)))
    plain = request.types
    if PRESETS.keys() & outtypes:
        plain = replace(plain, recipe=None, tensor_type=(), output_tensor_type=None, token_embedding_type=None)
    return [
        OutputSpec(
            outtype,
            request.types if outtype in PRESETS else plain,
            split,
            allow_requantize=request.gguf.allow_requantize,
        )
        for outtype in outtypes
    ]


def _check_folder(folder: Path, origin: Origin) -> None:
    if folder.resolve() == origin.folder.resolve() and not origin.file_name:
        raise UsageError(f"--outdir {folder} is the checkpoint's own folder. Choose another.")
    check_replaceable([folder / name for name in (_CARD, _SUMS, manifests.NAME)], origin.inputs)
    if (folder / _SUMS).exists() and not (folder / manifests.NAME).exists():
        raise UsageError(f"{folder / _SUMS} is not from an earlier release. Move it, or choose another --outdir.")


def _plan(loaded: Loaded, output: OutputSpec, imatrix: Imatrix | None, folder: Path, remarks: Remarks) -> Plan:
    """A type of several files gets a folder of its own."""
    plan = build_plan(loaded, replace(output, folder=folder), imatrix, remarks)
    if len(plan.files) == 1:
        return plan
    return build_plan(loaded, replace(output, folder=folder / plan.outtype.upper()), imatrix, remarks)


def _write_missing_files(
    conversion: Conversion,
    plans: Mapping[str, Plan],
    projectors: Mapping[str, Plan],
    previous: Manifest,
    manifest: Manifest,
    folder: Path,
) -> list[Plan]:
    """Fill in the manifest's records, and return those of `plans` that had to be written."""
    threads, remarks = thread_count(conversion.threads), conversion.remarks
    # New files are verified before they take their names, so a refusal leaves the folder as it was.
    with ExitStack() as unpublished:
        earlier = EarlierTypes(previous.types, previous, manifest, folder, threads, remarks)
        manifest.types, written = _complete(conversion, plans, earlier, manifest, folder, unpublished)
        earlier = EarlierTypes(previous.projectors, previous, manifest, folder, threads, remarks)
        silent = replace(conversion, progress=None)  # the caller's progress has reached its end
        manifest.projectors, _ = _complete(silent, projectors, earlier, manifest, folder, unpublished)
        # First: a file that is listed but not yet renamed is finished by the next run, at no cost.
        _save(manifest, folder)
    return written


def _complete(
    conversion: Conversion,
    plans: Mapping[str, Plan],
    earlier: EarlierTypes,
    manifest: Manifest,
    folder: Path,
    unpublished: ExitStack,
) -> tuple[dict[str, TypeRecord], list[Plan]]:
    """The records of one model's types, and the plans that had to be written."""
    threads, remarks = thread_count(conversion.threads), conversion.remarks
    records = earlier.up_to_date(plans)
    missing = {key: plan for key, plan in plans.items() if key not in records}
    for record in records.values():
        _verify_and_hash(record, [folder / file.path for file in record.files], threads, remarks)
    _repeat_warnings(records.values(), remarks)
    stagings = unpublished.enter_context(conversion.writing(list(missing.values())))
    for key, staging in zip(missing, stagings, strict=True):
        records[key] = _record(missing[key], staging.done.checksum, manifest, folder, remarks)
        _verify_and_hash(records[key], staging.finish(), threads, remarks)
    records |= earlier.others(plans, records)
    for record in records.values():
        _verify_and_hash(record, [folder / file.path for file in record.files], threads, remarks)
    _repeat_warnings((records[key] for key in missing), remarks)
    return {key: records[key] for key in (*earlier.records, *plans) if key in records}, list(missing.values())


def _manifest(loaded: Loaded, options: Mapping[str, Any], previous: Manifest) -> Manifest:
    """The manifest of this run, as yet without types."""
    model, origin = loaded.model, loaded.origin

    def digest(weights: str) -> str:
        return hashlib.sha256(json.dumps([weights, model.architecture, model.tokenizer]).encode()).hexdigest()

    return Manifest(
        tool_version=__version__,
        source=origin.model_id,
        source_revision=origin.revision,
        source_digest=digest(origin.stamp),
        model_digest=digest(origin.settings_digest),
        options=json.loads(json.dumps({key: value for key, value in options.items() if value}, default=_plain)),
        card_sha256=previous.card_sha256,
    )


def _plain(value: object) -> object:
    return list(value) if isinstance(value, Iterable) else str(value)


def _record(plan: Plan, checksum: int, manifest: Manifest, folder: Path, remarks: Remarks) -> TypeRecord:
    return TypeRecord(
        fingerprint=plan.fingerprint.stamped,
        plan=plan.fingerprint.plan,
        source_checksum=f"{checksum:016x}",
        options=manifest.options,
        bits_per_weight=round(Result.of(plan, remarks, dry_run=False).bits_per_weight, 4),
        files=[FileRecord(path=file.path.relative_to(folder).as_posix(), size=file.size) for file in plan.files],
        warnings=list(remarks.warnings),
    )


def _verify_and_hash(record: TypeRecord, paths: Sequence[Path], threads: int, remarks: Remarks) -> None:
    """The type's files lie at `paths`. One that has its hashes was verified before."""
    if all(file.sha256 for file in record.files):
        return
    name = PurePosixPath(record.files[0].path).name
    for check in failed_checks(paths, threads):
        if check.name in _CHECKS_THAT_WARN:
            record.warnings.append(f"{name}: {check.details[0]}")
        elif check.name not in _CHECKS_MADE_BEFORE_WRITING:
            raise InputError(f"{name} fails verification: {check.details[0]}. Remove it if it is there, and run again.")
    for file, digest in zip(record.files, hashes_of(paths, threads), strict=True):
        file.sha256 = digest
    remarks.note(f"verified {name}")


def _repeat_warnings(records: Iterable[TypeRecord], remarks: Remarks) -> None:
    for record in records:
        for warning in record.warnings:
            remarks.warn(warning)
    remarks.refuse_if_strict()


def _write_side_files(source: ReleaseSource, manifest: Manifest, folder: Path, remarks: Remarks) -> None:
    """Write the checksums, the card and the manifest."""
    write_if_changed(folder / _SUMS, checksums(manifest).encode())
    _save(manifest, folder)
    card = model_card(source.title, manifest, source.front_matter)
    contents = card.encode(errors="replace")  # a warning may name a file that is not UTF-8
    digest, path = hashlib.sha256(contents).hexdigest(), folder / _CARD
    if path.exists() and sha256_of(path) not in (manifest.card_sha256, digest):
        remarks.note(f"{path} has been edited, so it is left as it is")
    else:
        write_if_changed(path, contents)
        manifest.card_sha256 = digest
        _save(manifest, folder)
    listed = {folder / file.path for file in manifest.files}
    if stray := sorted({*folder.glob("*.gguf"), *folder.glob("*/*.gguf")} - listed):
        remarks.note(
            f"{len(stray)} files, such as {stray[0].name}, are no part of this release; an upload would take them"
        )


def _save(manifest: Manifest, folder: Path) -> None:
    records = (*manifest.types.values(), *manifest.projectors.values())
    manifest.warnings = list(dict.fromkeys(each for record in records for each in record.warnings))
    write_if_changed(folder / manifests.NAME, f"{json.dumps(manifest.model_dump(), indent=2)}\n".encode())
