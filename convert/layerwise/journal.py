"""What a pass keeps between layers: a record for each finished layer, and the hidden states that later ones read."""

import json
import time
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from convert import fileio
from convert.arrays import Array
from convert.layerwise.spill import Batches, Spill

VERSION = 1
# A GPU runs a layer faster than a disk takes its states. So more than this is saved only after enough work to make the
# saving a small part of it.
ALWAYS_SAVED_BYTES = 2**28
_SAVED_BYTES_PER_SECOND = 5e7


@dataclass(frozen=True)
class Record:
    """One finished call of a layer."""

    fingerprint: str  # of the pass
    layer: int
    weights: str  # the checksum of the layer's weights
    stamp: str = ""  # of the source's files and our code. While it stays the same, so does that checksum
    batch: int = 1  # the chunks in each value of the states
    states: dict[str, str] = field(default_factory=dict)  # their files' checksums by key, if they have been saved
    version: int = VERSION


class Journal:
    def __init__(self, spill: Spill, *, is_durable: bool) -> None:
        self.spill, self._is_durable = spill, is_durable
        self.records: list[Record] = []
        self.states: dict[str, Batches] = {}
        self._saved_at = time.monotonic()

    def new_states(self, key: str, count: int) -> Batches:
        return Batches(self.spill, f"states-{key}", count)

    def earlier_records(self) -> list[Record]:
        """Those of an earlier run that can be read, up to the last one whose states were saved."""
        records: list[Record] = []
        try:
            while True:
                with zipfile.ZipFile(self._path_of(len(records))) as file:
                    if file.testzip():
                        break
                    records.append(Record(**json.loads(file.read("step.json"))))
        except (FileNotFoundError, zipfile.BadZipFile, KeyError, TypeError, ValueError):
            pass
        while records and not records[-1].states:
            records.pop()
        return records

    def continue_from(self, records: list[Record]) -> bool:
        """Return whether their states are intact. If not, it starts afresh."""
        self.records, self.states = records, self._saved_states(records)
        is_intact = all(each.is_intact() for each in self.states.values())
        if not is_intact:
            self.records, self.states = [], {}
        self._remove_unneeded()
        return is_intact

    def commit(self, record: Record, arrays: Mapping[str, Array], states: dict[str, Batches]) -> None:
        """`states` are all that later layers will read."""
        if self._is_durable:
            unsaved = sum(each.unsaved_bytes for each in states.values())
            allowance = max(ALWAYS_SAVED_BYTES, _SAVED_BYTES_PER_SECOND * (time.monotonic() - self._saved_at))
            if unsaved <= allowance:
                record = replace(record, states={key: each.save() for key, each in states.items()})
                self._saved_at = time.monotonic()
            self._write(record, arrays)
        self.records, self.states = [*self.records, record], states
        self._remove_unneeded()

    def arrays(self, number: int) -> dict[str, Array]:
        with np.load(self._path_of(number)) as file:
            return {name: file[name] for name in file.files if name != "step.json"}

    def _write(self, record: Record, arrays: Mapping[str, Array]) -> None:
        unnamed = self.spill.folder / "record.part"
        with zipfile.ZipFile(unnamed, "w") as file:
            file.writestr("step.json", json.dumps(asdict(record)))
            for name, array in arrays.items():
                with file.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
        fileio.sync_file(unnamed)
        unnamed.replace(self._path_of(len(self.records)))
        fileio.sync_folder(self.spill.folder)

    def _saved_states(self, records: list[Record]) -> dict[str, Batches]:
        latest = next((record.states for record in reversed(records) if record.states), {})
        return {key: Batches(self.spill, f"states-{key}", 0, checksum) for key, checksum in latest.items()}

    def _remove_unneeded(self) -> None:
        states = (*self.states.values(), *self._saved_states(self.records).values())
        needed = {*map(self._path_of, range(len(self.records))), *(each.path for each in states)}
        for path in set(self.spill.folder.glob("*.part")) - needed:
            path.unlink()

    def _path_of(self, number: int) -> Path:
        return self.spill.folder / f"step-{number}.part"
