"""An importance matrix, measured on a checkpoint."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path

import numpy as np

from arch.output import Metadata, Role
from convert import fileio
from convert.arrays import F32, Array
from convert.containers.gguf_file import read_gguf
from convert.containers.imatrix import SENSITIVITY_PREFIX, SENSITIVITY_VERSION, Imatrix
from convert.containers.imatrix_writer import Entries, Sums, write_imatrix
from convert.errors import InputError, SourceChangedError
from convert.model.checkpoint import Runnable
from convert.remarks import Remarks, logger
from convert.streaming.backward import RoundTrip
from convert.streaming.passes import Pass, streamed
from convert.streaming.statistics import Statistics
from convert.streaming.workspace import VERSION, Workspace
from convert.write.partial_folder import HeldFolder, locked_folder
from convert.write.writer import OnProgress

_VERSION_KEY = "moe2gguf.calibration.version"
_TEXT_KEY = "moe2gguf.calibration.text"
_RUN_KEY = "moe2gguf.calibration.fingerprint"
_WEIGHTS_KEY = "moe2gguf.calibration.weights"
# One figure for each tensor needs less text than one for each column, and the way back holds a whole chunk's attention.
SENSITIVITY_TOKENS, _SENSITIVITY_CONTEXT = 4096, 512
_ADVICE = "lower --tokens, or choose another --outfile"


def measure(
    runnable: Runnable,
    chunks: Array,
    datasets: Sequence[str],
    path: Path,
    *,
    device: str,
    threads: int,
    progress: OnProgress | None,
    remarks: Remarks,
) -> None:
    """Write the matrix to `path`, unless the one there was made from the same weights and tokens."""
    with streamed(runnable, device, threads) as model, locked_folder(path, remarks) as held:
        os.ftruncate(held.descriptor, 0)  # the folder's own records say how far the work is
        run = Pass(runnable, model, chunks, Workspace(held.folder, _ADVICE, is_durable=True))
        layers = range(runnable.family.config.num_hidden_layers)
        fingerprint = run.fingerprint()
        keys: Metadata = {
            "general.type": "imatrix",
            "imatrix.datasets": list(datasets),
            "imatrix.chunk_count": len(chunks),
            "imatrix.chunk_size": chunks.shape[1],
            _VERSION_KEY: VERSION,
            _TEXT_KEY: text_digest(chunks),
            _RUN_KEY: fingerprint,
        }
        earlier = _keys_of(path)
        if keys.items() <= earlier.items():
            logger.info("reading the weights, to see whether %s was made from them", path)
            if earlier.get(_WEIGHTS_KEY) == _digest(map(run.layer_checksum, layers)):
                remarks.note(f"kept {path}, which was made from the same weights and text")
                held.is_kept = False
                return
        with _resuming(run, held, 2 * _matrix_size(runnable), fingerprint, remarks):
            run.run(Statistics(model.parameters.name_of), fingerprint, progress)
        checksums = {step.layer: step.weights for step in run.workspace.steps}

        def entries() -> Iterator[tuple[str, Sums]]:
            for layer in layers:
                yield from run.sums(layer).items()

        _publish(held, path, keys | {_WEIGHTS_KEY: _digest(map(checksums.__getitem__, layers))}, entries)


def add_sensitivities(
    runnable: Runnable,
    chunks: Array,
    imatrix: Imatrix,
    *,
    device: str,
    threads: int,
    progress: OnProgress | None,
    remarks: Remarks,
) -> None:
    """Write the matrix that `measure` has made again, with what each tensor's error costs."""
    spread = np.linspace(0, len(chunks) - 1, max(1, SENSITIVITY_TOKENS // min(chunks.shape[1], _SENSITIVITY_CONTEXT)))
    chunks = chunks[np.unique(spread.round().astype(int)), :_SENSITIVITY_CONTEXT]
    work = imatrix.path.with_name(f"{imatrix.path.name}.sensitivity")
    with streamed(runnable, device, threads) as model, locked_folder(work, remarks) as held:
        os.ftruncate(held.descriptor, 0)
        run = RoundTrip(runnable, model, chunks, Workspace(held.folder, _ADVICE, is_durable=True))
        fingerprint = run.fingerprint()
        with _resuming(run, held, imatrix.path.stat().st_size, fingerprint, remarks):
            found = run.sensitivities(fingerprint, progress)
        own: Metadata = {"version": SENSITIVITY_VERSION, "tensors": list(found), "values": list(found.values())}
        keys = read_gguf(imatrix.path).keys | {SENSITIVITY_PREFIX + key: value for key, value in own.items() if found}

        def entries() -> Iterator[tuple[str, Sums]]:
            for name, entry in imatrix.entries.items():
                yield name, Sums(entry.sums(0, entry.size), np.array(entry.counts))

        _publish(held, imatrix.path, keys, entries)


@contextmanager
def _resuming(run: Pass, held: HeldFolder, output_size: int, fingerprint: str, remarks: Remarks) -> Iterator[None]:
    """Take up an earlier run's steps, and leave this one's behind if another run can use them."""
    try:
        run.resume(fingerprint, remarks)
        present = sum(map(fileio.allocated_size, held.folder.glob("*.part")))
        run.workspace.require_space(run.scratch_size() + output_size - present)
        yield
    except InputError as error:
        if not isinstance(error, SourceChangedError):  # whose bytes may still be the same
            run.workspace.continue_from([])  # another run could get no further
        raise
    finally:
        held.is_kept = bool(run.workspace.steps)


def _publish(held: HeldFolder, path: Path, keys: Metadata, entries: Entries) -> None:
    whole = held.folder / "whole.part"
    write_imatrix(whole, keys, entries)
    fileio.sync_file(whole)
    whole.replace(path)
    fileio.sync_folder(path.parent)
    held.is_kept = False


def text_digest(chunks: Array) -> str:
    return hashlib.sha256(repr(chunks.shape).encode() + chunks.tobytes()).hexdigest()


def is_made_from(path: Path, chunks: Array) -> bool:
    return _keys_of(path).get(_TEXT_KEY) == text_digest(chunks)


def is_another_gguf_file(path: Path) -> bool:
    keys = _keys_of(path)
    return bool(keys) and keys.get("general.type") != "imatrix"


def _keys_of(path: Path) -> dict[str, object]:
    """Of a GGUF file that is whole."""
    with suppress(InputError):
        if path.is_file() and all(each.offset + each.size <= path.stat().st_size for each in read_gguf(path).tensors):
            return read_gguf(path).keys
    return {}


def _digest(checksums: Iterator[str]) -> str:
    return hashlib.sha256(" ".join(checksums).encode()).hexdigest()


def _matrix_size(runnable: Runnable) -> int:
    shapes = (output.repacker.shape for output in runnable.model.outputs if output.role is not Role.EMBEDDING)
    return sum(prod(shape[:-2]) * shape[-1] * F32.itemsize for shape in shapes if len(shape) > 1)
