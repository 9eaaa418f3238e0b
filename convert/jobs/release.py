"""From a checkpoint to a folder of verified GGUF files that is ready to upload."""

import hashlib
import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Unpack

from convert.checks.vocabulary import stop_problems
from convert.errors import InputError, UsageError, public_errors
from convert.fileio import user_path
from convert.jobs.hf2gguf import open_source, writing
from convert.jobs.verify import failed_checks
from convert.plan.build import build_plan
from convert.plan.choice import parse_outtype
from convert.plan.destination import check_replaceable
from convert.plan.front_matter import read_front_matter
from convert.plan.model import Plan
from convert.plan.modelfile import modelfile_for
from convert.plan.options import ConversionOptions, Options
from convert.plan.presets import PRESETS
from convert.plan.reading import Model, read_model
from convert.publishing import manifest as manifests
from convert.publishing.card import checksums, model_card
from convert.publishing.earlier import EarlierTypes
from convert.publishing.manifest import FileRecord, Manifest, TypeRecord, hashes_of, sha256_of
from convert.remarks import Remarks
from convert.result import Result
from convert.version import __version__
from convert.write.partial_folder import exclusive, write_if_changed
from convert.write.writer import OnProgress, thread_count

_HUB_FILE_LIMIT = "50G"
_CARD, _SUMS = "README.md", "SHA256SUMS"
# Failing these says something about the checkpoint, which the file then has right.
_ADVISORY_CHECKS = ("unwritten regions", "stop tokens", "chat template")


@dataclass(frozen=True)
class Release:
    folder: Path
    paths: tuple[Path, ...]  # the GGUF files of the types that were asked for
    written: tuple[Path, ...]  # those of them that this run made
    upload_command: str
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


def release(
    source: str | Path,
    outdir: str | Path,
    *,
    types: str | Iterable[str] = ("bf16", "q8_0", "q4_k_m"),
    threads: int | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[ConversionOptions],
) -> Release:
    """Make each type from one reading of the source, verify it, and describe it. Nothing is uploaded."""
    folder, remarks = user_path(outdir).absolute(), Remarks()
    choices = _options_by_type(types, options)
    thread_count(threads)
    with public_errors():
        checkpoint = open_source(source, options)
        model = read_model(checkpoint, choices[0], remarks)
        if folder.resolve() == checkpoint.store.folder.resolve():
            raise UsageError(f"--outdir {outdir} is the checkpoint's own folder. Choose another.")
        check_replaceable([folder / name for name in (_CARD, _SUMS, manifests.NAME)], model.inputs)
        if (folder / _SUMS).exists() and not (folder / manifests.NAME).exists():
            raise UsageError(f"{folder / _SUMS} is not from an earlier release. Move it, or choose another --outdir.")
        draft = "mtp-" * (options.get("mtp") == "only")
        plans = {draft + plan.outtype: plan for plan in (_plan(model, choice, folder, remarks) for choice in choices)}
        strict, own_threads = options.get("strict", False), thread_count(threads)
        for problem in stop_problems(model.tokenizer):
            remarks.warn(problem)
        remarks.refuse_warnings_if(strict)
        with exclusive(folder, remarks):
            previous = manifests.read_manifest(folder)
            manifest = _manifest(model, options, previous)
            earlier = EarlierTypes(previous, manifest, folder, own_threads, remarks)
            records = earlier.up_to_date(plans)
            missing = {key: plan for key, plan in plans.items() if key not in records}
            for record in records.values():
                _prove(record, [folder / file.path for file in record.files], own_threads, remarks)
            _repeat_warnings(records.values(), strict, remarks)
            # New files are proven before they take their names, so a refusal leaves the folder as it was.
            with writing(list(missing.values()), threads, options, progress, remarks) as stagings:
                for key, staging in zip(missing, stagings, strict=True):
                    records[key] = _record(missing[key], staging.done.checksum, manifest, folder, remarks)
                    _prove(records[key], staging.finish(), own_threads, remarks)
                records |= earlier.others(plans, records)
                for record in records.values():
                    _prove(record, [folder / file.path for file in record.files], own_threads, remarks)
                _repeat_warnings((records[key] for key in missing), strict, remarks)
                manifest.types = {key: records[key] for key in (*earlier.records, *plans) if key in records}
                # First: a file that is listed but not yet renamed is finished by the next run, at no cost.
                _save(manifest, folder)
            if model.ollama_settings is not None:
                for plan in plans.values():
                    write_if_changed(*modelfile_for(plan.path, model.ollama_settings))
            name = _describe(model, manifest, folder, remarks)
    repository = "".join(each if each.isascii() and (each.isalnum() or each in "._") else "-" for each in name)
    return Release(
        folder=folder,
        paths=tuple(file.path for plan in plans.values() for file in plan.files),
        written=tuple(file.path for plan in missing.values() for file in plan.files),
        upload_command=shlex.join(["hf", "upload", f"YOUR-NAME/{repository.strip('-.')}-GGUF", str(folder), "."]),
        warnings=tuple(remarks.warnings),
        notes=tuple(remarks.notes),
    )


def _options_by_type(types: str | Iterable[str], given: ConversionOptions) -> list[Options]:
    names = [name.strip().lower() for name in (types.split(",") if isinstance(types, str) else types) if name.strip()]
    if not names:
        raise UsageError("--types is empty. Give some, such as bf16,q8_0,q4_k_m.")
    if given.get("target") != "ollama":
        given = {"split_max_size": _HUB_FILE_LIMIT, **given}
    # Among other types, the options that shape a quantised mix apply only to the types below 8 bits.
    outtypes = list(dict.fromkeys(map(parse_outtype, names)))
    plain = given.copy()
    if PRESETS.keys() & outtypes:
        plain.update({"recipe": None, "tensor_type": (), "output_tensor_type": None, "token_embedding_type": None})
    return [Options.parse(given if each in PRESETS else plain, None, each, vocab_only=False) for each in outtypes]


def _plan(model: Model, options: Options, folder: Path, remarks: Remarks) -> Plan:
    plan = build_plan(model, replace(options, folder=folder), remarks)
    if len(plan.files) == 1:
        return plan
    return build_plan(model, replace(options, folder=folder / plan.outtype.upper()), remarks)


def _manifest(model: Model, options: Mapping[str, Any], earlier: Manifest) -> Manifest:
    """Without its types."""

    def digest(weights: str) -> str:
        return hashlib.sha256(json.dumps([weights, model.architecture, model.tokenizer]).encode()).hexdigest()

    store = model.checkpoint.store
    return Manifest(
        tool_version=__version__,
        source=store.model_id.encode(errors="replace").decode(),
        source_revision=store.revision,
        source_digest=digest(model.digest.stamped),
        model_digest=digest(model.digest.plan),
        options=json.loads(json.dumps({key: value for key, value in options.items() if value}, default=_plain)),
        card_sha256=earlier.card_sha256,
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


def _prove(record: TypeRecord, paths: Sequence[Path], threads: int, remarks: Remarks) -> None:
    """Verify and hash a type whose files lie at `paths`, unless that is done."""
    if all(file.sha256 for file in record.files):
        return
    name = PurePosixPath(record.files[0].path).name
    for check in failed_checks(paths, threads):
        if check.name not in _ADVISORY_CHECKS:
            raise InputError(f"{name} fails verification: {check.details[0]}. Remove it if it is there, and run again.")
        if not any(check.details[0] in warning for warning in record.warnings):
            record.warnings.append(f"{name}: {check.details[0]}")
    for file, digest in zip(record.files, hashes_of(paths, threads), strict=True):
        file.sha256 = digest
    remarks.note(f"verified {name}")


def _repeat_warnings(records: Iterable[TypeRecord], strict: bool, remarks: Remarks) -> None:
    for record in records:
        for warning in record.warnings:
            remarks.warn(warning)
    remarks.refuse_warnings_if(strict)


def _describe(model: Model, manifest: Manifest, folder: Path, remarks: Remarks) -> str:
    """Write the checksums, the card and the manifest, and return the model's name."""
    name = str(model.overrides.get("name") or manifest.source.rpartition("/")[2])
    write_if_changed(folder / _SUMS, checksums(manifest).encode())
    _save(manifest, folder)
    card = model_card(name, manifest, read_front_matter(model.checkpoint.store.folder / _CARD, remarks))
    contents = card.encode(errors="replace")  # a warning may name a file that is not UTF-8
    digest, path = hashlib.sha256(contents).hexdigest(), folder / _CARD
    if path.exists() and sha256_of(path) not in (manifest.card_sha256, digest):
        remarks.note(f"{path} has been edited, so it is left as it is")
    else:
        write_if_changed(path, contents)
        manifest.card_sha256 = digest
        _save(manifest, folder)
    listed = {folder / file.path for record in manifest.types.values() for file in record.files}
    if stray := sorted({*folder.glob("*.gguf"), *folder.glob("*/*.gguf")} - listed):
        remarks.note(
            f"{len(stray)} files, such as {stray[0].name}, are no part of this release; an upload would take them"
        )
    return name


def _save(manifest: Manifest, folder: Path) -> None:
    manifest.warnings = list(dict.fromkeys(each for record in manifest.types.values() for each in record.warnings))
    write_if_changed(folder / manifests.NAME, f"{json.dumps(manifest.model_dump(), indent=2)}\n".encode())
