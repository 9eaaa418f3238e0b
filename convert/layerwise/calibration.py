"""An importance matrix, measured on a checkpoint."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path

import numpy as np

from arch.base.output import Metadata, Role
from convert import fileio
from convert.arrays import F32, Array
from convert.containers.gguf_file import read_gguf
from convert.containers.imatrix import (
    CALIBRATION_PREFIX,
    SAMPLE_PREFIX,
    SAMPLE_VERSION,
    Entries,
    Imatrix,
    Sums,
    entries_of,
    sensitivity_keys,
    text_digest,
    write_imatrix,
)
from convert.errors import InputError, SourceChangedError
from convert.layerwise.collector import ImatrixCollector
from convert.layerwise.fisher import FisherPass
from convert.layerwise.passes import Pass, fingerprint_of, streamed
from convert.layerwise.workspace import VERSION, Workspace
from convert.model.checkpoint import Runnable
from convert.partial import HeldFolder, locked_folder
from convert.plan.destination import free_path
from convert.plan.imatrix import weight_sample
from convert.remarks import Remarks, logger
from convert.threads import OnProgress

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
    """Write the matrix to `path`. A file that has that name is moved aside, since hours may have gone into it."""
    with streamed(runnable, device, threads) as model, locked_folder(path, remarks) as held:
        os.ftruncate(held.descriptor, 0)  # the folder's own records say how far the work is
        run = Pass(runnable, model, chunks, Workspace(held.folder, _ADVICE, is_durable=True))
        layers = range(runnable.family.config.num_hidden_layers)
        fingerprint = fingerprint_of(runnable, model, chunks)
        with _resuming(run, held, 2 * _matrix_size(runnable), fingerprint, remarks):
            run.run(ImatrixCollector(model.parameters.name_of), fingerprint, progress)
        checksums = {step.layer: step.weights for step in run.workspace.steps}
        sample = weight_sample(runnable.model)
        keys: Metadata = {
            "general.type": "imatrix",
            "imatrix.datasets": list(datasets),
            "imatrix.chunk_count": len(chunks),
            "imatrix.chunk_size": chunks.shape[1],
            f"{CALIBRATION_PREFIX}version": VERSION,
            f"{CALIBRATION_PREFIX}text": text_digest(chunks),
            f"{CALIBRATION_PREFIX}fingerprint": fingerprint,
            f"{CALIBRATION_PREFIX}weights": _digest(map(checksums.__getitem__, layers)),
            f"{SAMPLE_PREFIX}version": SAMPLE_VERSION,
            f"{SAMPLE_PREFIX}tensors": list(sample),
            f"{SAMPLE_PREFIX}values": [value for values in sample.values() for value in values],
        }

        def entries() -> Iterator[tuple[str, Sums]]:
            for layer in layers:
                yield from run.sums(layer).items()

        if path.exists():
            aside = free_path(path.with_stem(f"{path.stem}-earlier"))
            path.rename(aside)
            remarks.note(f"the earlier {path.name} was made from other text or weights, and is now {aside.name}")
        _publish(held, path, keys, entries)


def was_measured_on(imatrix: Imatrix, runnable: Runnable, chunks: Array | None, threads: int) -> bool:
    """Whether a matrix of ours comes from these very layers and, given `chunks`, from those and all else as it is."""
    logger.info("reading the weights, to see whether %s was made from them", imatrix.path)
    with streamed(runnable, "cpu", threads) as model:
        if chunks is not None and imatrix.calibration.get("fingerprint") != fingerprint_of(runnable, model, chunks):
            return False
        layers = range(runnable.family.config.num_hidden_layers)
        return imatrix.calibration.get("weights") == _digest(map(model.layer_checksum, layers))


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
    with streamed(runnable, device, threads) as model, locked_folder(sensitivity_work(imatrix.path), remarks) as held:
        os.ftruncate(held.descriptor, 0)
        run = FisherPass(runnable, model, chunks, Workspace(held.folder, _ADVICE, is_durable=True))
        fingerprint = fingerprint_of(runnable, model, chunks)
        with _resuming(run, held, imatrix.path.stat().st_size, fingerprint, remarks):
            found = run.sensitivities(fingerprint, progress)
        keys = read_gguf(imatrix.path).keys | sensitivity_keys(found)
        _publish(held, imatrix.path, keys, entries_of(imatrix))


def sensitivity_work(path: Path) -> Path:
    """What the partial folder of a matrix's sensitivities is named after."""
    return path.with_name(f"{path.name}.sensitivity")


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


def _digest(checksums: Iterator[str]) -> str:
    return hashlib.sha256(" ".join(checksums).encode()).hexdigest()


def _matrix_size(runnable: Runnable) -> int:
    shapes = (output.repacker.shape for output in runnable.model.outputs if output.role is not Role.EMBEDDING)
    return sum(prod(shape[:-2]) * shape[-1] * F32.itemsize for shape in shapes if len(shape) > 1)
