"""From a checkpoint to a folder of verified GGUF files that is ready to upload."""

import hashlib
import json
import shlex
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from convert.errors import InputError, UsageError, public_errors
from convert.fileio import user_path
from convert.jobs.hf2gguf import carry_out, open_source
from convert.jobs.verify import verify
from convert.plan.build import build_plan
from convert.plan.choice import parse_outtype
from convert.plan.destination import check_replaceable
from convert.plan.general import read_card
from convert.plan.model import Plan
from convert.plan.modelfile import modelfile_for
from convert.plan.options import ConversionOptions, Options
from convert.plan.presets import PRESETS
from convert.plan.reading import Model, read_model
from convert.publishing import manifest as manifests
from convert.publishing.card import checksums, model_card
from convert.publishing.manifest import FileRecord, Manifest, TypeRecord, sha256_of
from convert.remarks import Remarks
from convert.result import Result
from convert.version import __version__
from convert.write.staging import exclusive, write_if_changed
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
        with exclusive(folder):
            manifest = _manifest(model, options, manifests.read_manifest(folder))
            manifest.types = {
                key: record
                for key, record in manifest.types.items()
                if (key not in plans or _describes(record, plans[key], folder)) and _is_intact(record, folder, threads)
            }
            missing = {key: plan for key, plan in plans.items() if key not in manifest.types}
            carry_out(list(missing.values()), threads, options, progress, remarks)
            manifest.types |= {key: _record(plan, manifest, folder, remarks) for key, plan in missing.items()}
            _save(manifest, folder)  # now, so that an interruption while verifying costs no conversion
            for key in list(manifest.types):
                _prove(key, manifest, folder, threads, remarks)
            for key, plan in plans.items():
                for warning in manifest.types[key].warnings:
                    remarks.warn(warning)
                if model.ollama_settings is not None:
                    write_if_changed(*modelfile_for(plan.path, model.ollama_settings))
            remarks.refuse_warnings_if(options.get("strict", False))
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
    """It keeps the types of earlier runs that came from the same weights and tokenizer."""
    store = model.checkpoint.store
    digest = hashlib.sha256(json.dumps([model.digest, model.architecture, model.tokenizer]).encode()).hexdigest()
    return Manifest(
        tool_version=__version__,
        source=store.model_id.encode(errors="replace").decode(),
        source_revision=store.revision,
        source_digest=digest,
        options=json.loads(json.dumps({key: value for key, value in options.items() if value}, default=_plain)),
        types=earlier.types if earlier.source_digest == digest else {},
        card_sha256=earlier.card_sha256,
    )


def _plain(value: object) -> object:
    return list(value) if isinstance(value, Iterable) else str(value)


def _describes(record: TypeRecord, plan: Plan, folder: Path) -> bool:
    paths = [folder / file.path for file in record.files]
    return record.fingerprint == plan.fingerprint and paths == [file.path for file in plan.files]


def _is_intact(record: TypeRecord, folder: Path, threads: int | None) -> bool:
    if not all(
        (folder / file.path).is_file() and (folder / file.path).stat().st_size == file.size for file in record.files
    ):
        return False
    recorded = [file.sha256 for file in record.files]
    return not all(recorded) or recorded == _hashes(record, folder, threads)


def _hashes(record: TypeRecord, folder: Path, threads: int | None) -> list[str]:
    with ThreadPoolExecutor(thread_count(threads)) as pool:
        return list(pool.map(sha256_of, (folder / file.path for file in record.files)))


def _record(plan: Plan, manifest: Manifest, folder: Path, remarks: Remarks) -> TypeRecord:
    return TypeRecord(
        fingerprint=plan.fingerprint,
        options=manifest.options,
        bits_per_weight=round(Result.of(plan, remarks, dry_run=False).bits_per_weight, 4),
        files=[FileRecord(path=file.path.relative_to(folder).as_posix(), size=file.size) for file in plan.files],
        warnings=list(remarks.warnings),
    )


def _prove(key: str, manifest: Manifest, folder: Path, threads: int | None, remarks: Remarks) -> None:
    """Verify and hash a type, unless that is done."""
    record = manifest.types[key]
    if all(file.sha256 for file in record.files):
        return
    path = folder / record.files[0].path
    for check in (check for check in verify(path, threads=threads).checks if check.status == "fail"):
        if check.name not in _ADVISORY_CHECKS:
            del manifest.types[key]
            _save(manifest, folder)
            raise InputError(f"{path} fails verification: {check.details[0]}. Run again to write it anew.")
        record.warnings.append(f"{path.name}: {check.details[0]}")
    for file, digest in zip(record.files, _hashes(record, folder, threads), strict=True):
        file.sha256 = digest
    remarks.note(f"verified {path.name}")
    _save(manifest, folder)


def _describe(model: Model, manifest: Manifest, folder: Path, remarks: Remarks) -> str:
    """Write the checksums, the card and the manifest, and return the model's name."""
    name = str(model.overrides.get("name") or manifest.source.rpartition("/")[2])
    write_if_changed(folder / _SUMS, checksums(manifest).encode())
    _save(manifest, folder)
    card = model_card(name, manifest, read_card(model.checkpoint.store.folder / _CARD, remarks)).encode()
    digest, path = hashlib.sha256(card).hexdigest(), folder / _CARD
    if path.exists() and sha256_of(path) not in (manifest.card_sha256, digest):
        remarks.note(f"{path} has been edited, so it is left as it is")
    else:
        write_if_changed(path, card)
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
