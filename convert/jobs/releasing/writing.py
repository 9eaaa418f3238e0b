"""The files of a release that are missing or out of date: written, verified and recorded."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from convert.errors import InputError
from convert.jobs.converting import Conversion
from convert.jobs.verify import failed_checks
from convert.plan.plan import Plan
from convert.publishing.earlier import EarlierTypes, PlainPlans, Wanted, checksum_text
from convert.publishing.manifest import FileRecord, TypeRecord, absent_files, hashes_of
from convert.remarks import Remarks
from convert.result import bits_per_weight
from convert.write.writer import thread_count

# Failing one of these says something about the source, which the file then has right.
_CHECKS_THAT_WARN = ("unwritten regions",)
_CHECKS_MADE_BEFORE_WRITING = ("stop tokens", "chat template")


@dataclass(frozen=True)
class Work:
    """What becomes of the types of one model: the text model, or its projector."""

    wanted: Mapping[str, Wanted]
    earlier: EarlierTypes
    reasons: Mapping[str, str]  # for each type that is to be made; empty for a new one
    plain_plans: PlainPlans

    @classmethod
    def of(cls, wanted: Mapping[str, Wanted], earlier: EarlierTypes, plain_plans: PlainPlans = lambda _: ()) -> "Work":
        reasons = {key: earlier.reason_to_make(key, each) for key, each in wanted.items()}
        return cls(wanted, earlier, {key: reason for key, reason in reasons.items() if reason is not None}, plain_plans)

    @property
    def plans(self) -> list[Plan]:
        """Those that are to be written."""
        return [self.wanted[key].plan for key in self.reasons]


def complete(
    work: Work, conversion: Conversion, edit_count: int, folder: Path, unpublished: ExitStack
) -> dict[str, TypeRecord]:
    """The records of all types. New files take their names when `unpublished` ends well."""
    threads, remarks = thread_count(conversion.threads), conversion.remarks
    records = {key: work.earlier.kept(key, each) for key, each in work.wanted.items() if key not in work.reasons}
    for record in records.values():
        _verify_and_hash(record, record.paths(folder), threads, remarks)
    _repeat_warnings(records.values(), remarks)
    for key, reason in work.reasons.items():
        if reason:
            remarks.note(f"making {key.upper()} again, in place of {work.earlier.records[key].files[0].path}: {reason}")

    stagings = unpublished.enter_context(conversion.writing(work.plans))
    for key, staging in zip(work.reasons, stagings, strict=True):
        records[key] = _record(work.wanted[key], staging.done.checksum, edit_count, folder, remarks)
        _verify_and_hash(records[key], staging.finish(), threads, remarks)
        work.earlier.remember_checksum(work.wanted[key].plan, staging.done.checksum)
        earlier = work.earlier.records.get(key)
        if earlier and earlier.files == records[key].files:  # it was deleted, and is the same again
            records[key].quality = earlier.quality
    for key, record in work.earlier.others(records, work.plain_plans).items():
        if record.is_verified or not absent_files(record.files, folder):
            _verify_and_hash(record, record.paths(folder), threads, remarks)
            records[key] = record
    _repeat_warnings((records[key] for key in work.reasons), remarks)
    return {key: records[key] for key in (*work.earlier.records, *work.wanted) if key in records}


def _record(wanted: Wanted, checksum: int, edit_count: int, folder: Path, remarks: Remarks) -> TypeRecord:
    plan, fingerprint = wanted.plan, wanted.unedited.fingerprint
    return TypeRecord(
        fingerprint=fingerprint.stamped,
        plan=fingerprint.plan,
        source_checksum=checksum_text(checksum),
        options=wanted.options,
        bits_per_weight=round(bits_per_weight(plan.tensors), 4),
        files=[FileRecord(path=file.path.relative_to(folder).as_posix(), size=file.size) for file in plan.files],
        warnings=list(remarks.warnings),
        imatrix_digest=plan.imatrix_digest,
        choice_digest=wanted.choice_digest,
        edit_count=edit_count,
    )


def _verify_and_hash(record: TypeRecord, paths: Sequence[Path], threads: int, remarks: Remarks) -> None:
    """The type's files lie at `paths`. One that has its hashes was verified before."""
    if record.is_verified:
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
