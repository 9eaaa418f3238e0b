"""Which types of an earlier release are still those of this source."""

from collections.abc import Mapping
from pathlib import Path

from convert.plan.plan import Plan
from convert.publishing.manifest import Manifest, TypeRecord, hashes_of
from convert.remarks import Remarks
from convert.write.checksums import checksum_of_source
from convert.write.chunks import chunks_of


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
        self._has_same_stamps = earlier.source_digest == now.source_digest
        self._is_same_model = self._has_same_stamps or earlier.model_digest == now.model_digest
        self.records = records
        self._checksums: dict[tuple[tuple[str, bool], ...], int] = {}

    def up_to_date(self, plans: Mapping[str, Plan]) -> dict[str, TypeRecord]:
        """The records of the plans that need not be written again."""
        kept = {
            key: _restamped(record, plans[key])
            for key, record in self.records.items()
            if key in plans and self._is_made_by(record, plans[key]) and self._is_intact(record)
        }
        self._is_same_model |= bool(kept)  # then what changed in its config decides no byte
        return kept

    def others(self, plans: Mapping[str, Plan], current: Mapping[str, TypeRecord]) -> dict[str, TypeRecord]:
        """The intact types that were not asked for this time, if they come from the weights of the `current` ones."""
        if not self._is_same_model:
            return {}
        checksums = {record.source_checksum for record in current.values()} - {None}
        # Types that keep 4-bit codes have other checksums. An earlier type that is still right vouches for them,
        # if it used the same tensors.
        confirmed = {_scope(record) for record in self.records.values() if record.source_checksum in checksums}
        return {
            key: record
            for key, record in self.records.items()
            if key not in plans and (self._has_same_stamps or _scope(record) in confirmed) and self._is_intact(record)
        }

    def _is_made_by(self, record: TypeRecord, plan: Plan) -> bool:
        if [self._folder / file.path for file in record.files] != [file.path for file in plan.files]:
            return False
        if record.fingerprint in (plan.fingerprint.stamped, plan.fingerprint.stamped_v1):
            return True
        return record.plan == plan.fingerprint.plan and record.source_checksum == f"{self._checksum(plan):016x}"

    def _checksum(self, plan: Plan) -> int:
        reading = tuple((tensor.name, tensor.is_lossless) for tensor in plan.tensors)  # most types share theirs
        if reading not in self._checksums:
            self._remarks.note(
                "reading the weights, to see that they are the same though files or moe2gguf have changed"
            )
            self._checksums[reading] = checksum_of_source(chunks_of(plan), plan.weights, self._threads, plan)
        return self._checksums[reading]

    def _is_intact(self, record: TypeRecord) -> bool:
        paths = [self._folder / file.path for file in record.files]
        sizes = [path.stat().st_size if path.is_file() else None for path in paths]
        if sizes != [file.size for file in record.files]:
            return False
        recorded = [file.sha256 for file in record.files]
        return not all(recorded) or recorded == hashes_of(paths, self._threads)


def _restamped(record: TypeRecord, plan: Plan) -> TypeRecord:
    """A record without a checksum has only its first fingerprint to vouch for it, and keeps that."""
    return record.model_copy(update={"fingerprint": plan.fingerprint.stamped} if record.source_checksum else {})


def _scope(record: TypeRecord) -> object:
    return record.options.get("mtp", "omit")
