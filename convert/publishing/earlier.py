"""Which types of an earlier release are still those of this source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convert.plan.plan import Plan
from convert.publishing.manifest import Manifest, TypeRecord, absent_files, damaged_files
from convert.publishing.reasons import why_it_differs
from convert.remarks import Remarks
from convert.write.checksums import checksum_of_source
from convert.write.chunks import chunks_of
from convert.write.comparing import checksum_if_written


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
        self._confirmed: set[object] = set()  # the scopes in which the weights are known to be unchanged

    @property
    def needs_a_witness(self) -> bool:
        """Whether only a file's own bytes can show that the weights are still those of the records."""
        has_checksums = any(record.source_checksum for record in self.records.values())
        return bool(self.records) and not (self._has_same_stamps or has_checksums or self._confirmed)

    def compare_bytes(self, key: str, wanted: Wanted) -> None:
        """Give a record of release 0.1.0 the checksum that it lacks, if its files are what the source gives now."""
        record, plan = self.records[key], wanted.plan
        if self._paths(record) != [file.path for file in plan.files] or absent_files(record.files, self._folder):
            return
        self._say_why_it_reads()
        if (checksum := checksum_if_written(plan, self._threads)) is not None:
            update = {"plan": wanted.unedited.fingerprint.plan, "source_checksum": f"{checksum:016x}"}
            self.records[key] = record.model_copy(update=update)
            self._checksums[_reading(plan)] = checksum
            self._confirm(record)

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

    def others(self, current: Mapping[str, TypeRecord]) -> dict[str, TypeRecord]:
        """The types that were not asked for this time, if they come from the weights of the `current` ones.

        Files that are gone were uploaded, so their types stay.
        """
        checksums = {record.source_checksum for record in current.values()} - {None}
        # Types that keep 4-bit codes have other checksums. An earlier type that is still right vouches for them,
        # if it used the same tensors.
        self._confirmed |= {_scope(record) for record in self.records.values() if record.source_checksum in checksums}
        others = {}
        for key, record in self.records.items():
            if key not in current and (problem := self._reason_to_drop(record)):
                self._remarks.note(f"{key.upper()} is no longer listed: {problem}. Name it in --types to make it again")
            elif key not in current:
                others[key] = record
        return others

    def _reason_to_drop(self, record: TypeRecord) -> str | None:
        if not self._is_same_model:
            return "it was made from another config, tokenizer or template"
        if not self._has_same_stamps and _scope(record) not in self._confirmed:
            return "nothing shows that it was made from these weights"
        if damaged := damaged_files(record.files, self._folder, self._threads):
            return f"{damaged[0].path} has changed since it was made"
        return None

    def _confirm(self, record: TypeRecord) -> None:
        self._is_same_model = True
        self._confirmed.add(_scope(record))

    def _is_made_by(self, key: str, wanted: Wanted) -> bool:
        record = self.records[key]
        if self._paths(record) != [file.path for file in wanted.plan.files]:
            return False
        fingerprints = [plan.fingerprint for plan in wanted.forms]
        if any(record.fingerprint in (each.stamped, each.stamped_v1) for each in fingerprints):
            return True
        if not record.source_checksum:
            self.compare_bytes(key, wanted)
            return bool(self.records[key].source_checksum)
        has_same_plan = any(record.plan == each.plan for each in fingerprints)
        return has_same_plan and record.source_checksum == f"{self._checksum(wanted.plan):016x}"

    def _paths(self, record: TypeRecord) -> list[Path]:
        return [self._folder / file.path for file in record.files]

    def _checksum(self, plan: Plan) -> int:
        if _reading(plan) not in self._checksums:
            self._say_why_it_reads()
            self._checksums[_reading(plan)] = checksum_of_source(chunks_of(plan), plan.weights, self._threads, plan)
        return self._checksums[_reading(plan)]

    def _say_why_it_reads(self) -> None:
        self._remarks.note("reading the weights, to see that they are the same though files or moe2gguf have changed")


def _reading(plan: Plan) -> tuple[tuple[str, bool], ...]:
    """What its checksum depends on. Most types share this."""
    return tuple((tensor.name, tensor.is_lossless) for tensor in plan.tensors)


def _scope(record: TypeRecord) -> object:
    return record.options.get("mtp", "omit")
