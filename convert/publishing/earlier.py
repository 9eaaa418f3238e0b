"""Which types of an earlier release are still those of this source."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convert.plan.plan import Plan
from convert.publishing.manifest import Manifest, TypeRecord, absent_files, damaged_files
from convert.publishing.reasons import why_it_differs
from convert.remarks import Remarks
from convert.write.checksums import checksum_of_source
from convert.write.chunks import chunks_of
from convert.write.comparing import checksum_if_written, has_headers_of

# Given a value of the option `mtp`, plans that read the tensors which such types are made from.
PlainPlans = Callable[[str], Iterable[Plan]]


@dataclass(frozen=True)
class Wanted:
    """A type that this run wants."""

    plan: Plan
    unedited: Plan  # before the release's edits. Records speak of this one, so that an edit leaves them true
    options: dict[str, Any]
    choice_digest: str | None = None
    other_stamps: Sequence[Plan] = ()  # the same bytes, as an earlier run may have stamped them

    @property
    def forms(self) -> list[Plan]:
        """Each plan by whose fingerprint a record may know it."""
        return [self.unedited, self.plan, *self.other_stamps]


class EarlierTypes:
    """If the source's files have their recorded sizes and times, those vouch for it. Otherwise checksums do."""

    def __init__(
        self,
        records: Mapping[str, TypeRecord],
        earlier: Manifest,
        now: Manifest,
        folder: Path,
        threads: int,
        remarks: Remarks,
    ) -> None:
        self._folder, self._threads, self._remarks = folder, threads, remarks
        self._edits, self._earlier_edits = now.edits, earlier.edits
        self._has_same_stamps = earlier.source_digest == now.source_digest
        self._is_same_model = self._has_same_stamps or earlier.model_digest == now.model_digest
        self.records = dict(records)
        self._checksums: dict[tuple[tuple[str, bool], ...], int] = {}
        self._confirmed: set[str] = set()  # the scopes in which the weights are known to be unchanged

    @property
    def needs_a_witness(self) -> bool:
        """Whether only a file's own bytes can show that the weights are still those of the records."""
        has_checksums = any(record.source_checksum for record in self.records.values())
        return bool(self.records) and not (self._has_same_stamps or has_checksums or self._confirmed)

    def compare_bytes(self, key: str, wanted: Wanted) -> bool:
        """Whether a type's files are what the source gives now. If so, its record learns the plan and the checksum."""
        record, plan = self.records[key], wanted.plan
        if not self._has_paths_of(record, plan) or absent_files(record.files, self._folder):
            return False
        if not has_headers_of(plan):
            return False
        self._say_why_it_reads()
        checksum = checksum_if_written(plan, self._threads)
        if checksum is None:
            return False
        update = {"plan": wanted.unedited.fingerprint.plan, "source_checksum": checksum_text(checksum)}
        self.records[key] = record.model_copy(update=update)
        self.remember_checksum(plan, checksum)
        self._confirm(record)
        return True

    def remember_checksum(self, plan: Plan, checksum: int) -> None:
        self._checksums[_reading(plan)] = checksum

    def reason_to_make(self, key: str, wanted: Wanted) -> str | None:
        """None if the type's files can stay, and empty if there are none to replace."""
        if key not in self.records:
            return ""
        if absent := absent_files(self.records[key].files, self._folder):
            return f"{absent[0].path} is missing"
        if not self._is_made_by(key, wanted):
            return why_it_differs(self.records[key], wanted.plan, wanted.options, self._folder)
        self._confirm(self.records[key])  # so what changed in its config decides no byte
        if self._edits != self._earlier_edits or self.records[key].edit_count != len(self._edits):
            return "its keys are not those of the release's edits"
        if damaged := damaged_files(self.records[key].files, self._folder, self._threads):
            return f"{damaged[0].path} has changed since it was made"
        return None

    def kept(self, key: str, wanted: Wanted) -> TypeRecord:
        """A record without a checksum has only its first fingerprint to vouch for it, and keeps that."""
        record = self.records[key]
        fingerprint = wanted.unedited.fingerprint.stamped if record.source_checksum else record.fingerprint
        return record.model_copy(update={"fingerprint": fingerprint, "choice_digest": wanted.choice_digest})

    def others(self, current: Mapping[str, TypeRecord], plain_plans: PlainPlans) -> dict[str, TypeRecord]:
        """The types that were not asked for this time, if they come from the source's present weights.

        Files that are gone were uploaded, so their types stay.
        """
        checksums = {record.source_checksum for record in current.values()} - {None}
        # Types that keep 4-bit codes have other checksums. An earlier type that is still right vouches for them,
        # if it used the same tensors.
        self._confirmed |= {_scope(record) for record in self.records.values() if record.source_checksum in checksums}
        others = {key: record for key, record in self.records.items() if key not in current}
        for record in others.values():
            self._confirm_by_reading(record, plain_plans)
        for key, record in list(others.items()):
            if problem := self._reason_to_drop(record):
                self._remarks.note(f"{key.upper()} is no longer listed: {problem}. Name it in --types to make it again")
                del others[key]
        return others

    def _confirm_by_reading(self, record: TypeRecord, plain_plans: PlainPlans) -> None:
        """No type of this run may use the record's tensors, as when it makes only a draft, or nothing."""
        if self._is_same_model and record.source_checksum and not self._has_same_weights(record):
            checksums = (self._checksum(plan) for plan in plain_plans(_scope(record)))
            if record.source_checksum in checksums:
                self._confirm(record)

    def _has_same_weights(self, record: TypeRecord) -> bool:
        return self._has_same_stamps or _scope(record) in self._confirmed

    def _reason_to_drop(self, record: TypeRecord) -> str | None:
        if not self._is_same_model:
            return "it was made from another config, adapter, tokenizer or template"
        if not self._has_same_weights(record):
            return "nothing shows that it was made from these weights"
        if damaged := damaged_files(record.files, self._folder, self._threads):
            return f"{damaged[0].path} has changed since it was made"
        return None

    def _confirm(self, record: TypeRecord) -> None:
        self._is_same_model = True
        self._confirmed.add(_scope(record))

    def _is_made_by(self, key: str, wanted: Wanted) -> bool:
        record = self.records[key]
        if not self._has_paths_of(record, wanted.plan):
            return False
        fingerprints = [plan.fingerprint for plan in wanted.forms]
        if any(record.fingerprint in (each.stamped, each.stamped_v1) for each in fingerprints):
            return True
        if record.source_checksum and any(record.plan == each.plan for each in fingerprints):
            return record.source_checksum == self._checksum(wanted.plan)
        # Release 0.1.0 recorded no checksum, and a type that was made from an edited file has a plan of its own.
        is_record_silent = not record.source_checksum or record.edit_count > 0
        return is_record_silent and self.compare_bytes(key, wanted)

    def _has_paths_of(self, record: TypeRecord, plan: Plan) -> bool:
        return record.paths(self._folder) == [file.path for file in plan.files]

    def _checksum(self, plan: Plan) -> str:
        if _reading(plan) not in self._checksums:
            self._say_why_it_reads()
            self.remember_checksum(plan, checksum_of_source(chunks_of(plan), plan.weights, self._threads, plan))
        return checksum_text(self._checksums[_reading(plan)])

    def _say_why_it_reads(self) -> None:
        self._remarks.note("reading the weights, to see that they are the same though files or moe2gguf have changed")


def checksum_text(checksum: int) -> str:
    return f"{checksum:016x}"


def _reading(plan: Plan) -> tuple[tuple[str, bool], ...]:
    """What its checksum depends on. Most types share this."""
    return tuple((tensor.name, tensor.is_lossless) for tensor in plan.tensors)


def _scope(record: TypeRecord) -> str:
    """Which of the checkpoint's tensors the type has: a value of the option `mtp`."""
    return str(record.options.get("mtp", "omit"))
