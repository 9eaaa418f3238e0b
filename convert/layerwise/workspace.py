"""What a run keeps on disk between layers: each chunk's hidden state, and each finished layer's sums."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from convert import fileio
from convert.arrays import Array
from convert.partial import require_space

VERSION = 1
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Step:
    """One finished call of a layer."""

    version: int
    fingerprint: str  # of the run
    layer: int
    weights: str  # the checksum of the layer's weights
    states: dict[str, str]  # the checksums of the files of states that later steps read, by the step that wrote each


class StateWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._digest = file, xxhash.xxh3_128()
        self.count = self.size = 0

    def append(self, state: memoryview) -> None:
        for piece in (len(state).to_bytes(_LENGTH_BYTES, "little"), state):
            self._file.write(piece)
            self._digest.update(piece)
        self.count, self.size = self.count + 1, self.size + _LENGTH_BYTES + len(state)

    @property
    def checksum(self) -> str:
        return self._digest.hexdigest()


class Workspace:
    def __init__(self, folder: Path, advice: str, *, is_durable: bool) -> None:
        """`advice` says how to get by with less space, or to put it elsewhere."""
        self.folder, self._advice, self._is_durable = folder, advice, is_durable
        self.steps: list[Step] = []

    def require_space(self, needed: int) -> None:
        require_space(self.folder, f"scratch files in {self.folder.parent}", needed, self._advice)

    def recorded_steps(self) -> list[Step]:
        """Those of an earlier run, as far as their records can be read."""
        steps: list[Step] = []
        try:
            while True:
                with zipfile.ZipFile(self._record_path(len(steps))) as record:
                    if record.testzip():
                        return steps
                    steps.append(Step(**json.loads(record.read("step.json"))))
        except (FileNotFoundError, zipfile.BadZipFile, KeyError, TypeError, ValueError):
            return steps

    def has_states_of(self, step: Step) -> bool:
        return all(_checksum(self._states_path(int(number))) == each for number, each in step.states.items())

    def continue_from(self, steps: list[Step]) -> None:
        """Remove every file that these steps do not need."""
        self.steps = steps
        needed = {*map(self._record_path, range(len(steps))), *map(self._states_path, self.kept_states)}
        for path in set(self.folder.glob("*.part")) - needed:
            path.unlink()

    @property
    def kept_states(self) -> list[int]:
        return sorted(map(int, self.steps[-1].states)) if self.steps else []

    def states(self, number: int) -> Iterator[io.BytesIO]:
        """Those that a step has written, chunk by chunk."""
        with self._states_path(number).open("rb") as file:
            while length := int.from_bytes(file.read(_LENGTH_BYTES), "little"):
                yield io.BytesIO(file.read(length))

    @contextmanager
    def writing_states(self) -> Iterator[StateWriter]:
        with self._states_path(len(self.steps)).open("wb") as file:
            yield StateWriter(file)

    def finish_step(self, step: Step, arrays: Mapping[str, Array]) -> None:
        number, unnamed = len(self.steps), self.folder / "record.part"
        with zipfile.ZipFile(unnamed, "w") as record:
            record.writestr("step.json", json.dumps(asdict(step)))
            for name, array in arrays.items():
                with record.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
        if self._is_durable:
            fileio.sync_file(self._states_path(number))
            fileio.sync_file(unnamed)
        unnamed.replace(self._record_path(number))
        if self._is_durable:
            fileio.sync_folder(self.folder)
        self.continue_from([*self.steps, step])

    def arrays(self, number: int) -> dict[str, Array]:
        with np.load(self._record_path(number)) as record:
            return {name: record[name] for name in record.files if name != "step.json"}

    def _record_path(self, number: int) -> Path:
        return self.folder / f"step-{number}.part"

    def _states_path(self, number: int) -> Path:
        return self.folder / f"states-{number}.part"


def _checksum(path: Path) -> str | None:
    if not path.is_file():
        return None
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()
