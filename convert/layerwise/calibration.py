"""An importance matrix and its sensitivities, measured on a checkpoint."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from arch.base.output import Metadata, Role
from arch.matching.binding import Mtp
from convert import fileio
from convert.arrays import F32, Array
from convert.containers.gguf_file import read_gguf
from convert.containers.imatrix import (
    CALIBRATION_PREFIX,
    GAIN_PREFIX,
    ROW_GAIN_PREFIX,
    SAMPLE_PREFIX,
    SAMPLE_VERSION,
    SENSITIVITY_PREFIX,
    Entries,
    Imatrix,
    Sums,
    entries_of,
    figure_keys,
    read_imatrix,
    text_digest,
    write_imatrix,
)
from convert.errors import InputError, SourceChangedError
from convert.layerwise.collector import ImatrixCollector, sums_in
from convert.layerwise.costs import describe_costs, remote_size
from convert.layerwise.fisher import FisherPass
from convert.layerwise.inputs import InputObserver, Listener
from convert.layerwise.model import OUTSIDE, LayerwiseModel, opened
from convert.layerwise.mtp import ModulePass, ModuleResults, has_same_module, traffic_to_write
from convert.layerwise.passes import Pass, fingerprint_of
from convert.layerwise.rounding.finder import DIRECTIONS, GAIN
from convert.layerwise.rounding.gains import GainMeter
from convert.model.checkpoint import Runnable
from convert.partial import HeldFolder, locked_folder, partial_folder
from convert.plan.destination import free_path
from convert.plan.imatrix import weight_sample
from convert.plan.rounding import head_of
from convert.remarks import Remarks, logger
from convert.threads import OnProgress

VERSION = 1  # of the keys that say what a matrix was measured on
# One figure for each tensor needs less text than one for each column, and the way back holds a whole chunk's attention.
SENSITIVITY_TOKENS, _SENSITIVITY_CONTEXT = 4096, 512
_ADVICE = "lower --tokens, or choose another --outfile"


class ImatrixPass(Pass):
    activity = "calibrating"
    ends_with_head = False
    gain_meter: GainMeter | None = None

    @cached_property
    def fingerprint(self) -> str:
        """Its records hold gains only if it has a meter."""
        return fingerprint_of(self.model, self.chunks) + ("-gains" if self.gain_meter else "")

    def sums(self, layer: int) -> Iterable[tuple[str, Sums]]:
        """The entries of a layer, added up over all its calls."""
        totals: dict[str, Any] = {}
        for number, record in enumerate(self.journal.records):
            if record.layer == layer:
                for name, values in self.journal.arrays(number).items():
                    totals[name] = totals.get(name, 0) + values
        return sums_in(totals).items()


class Calibration:
    """The passes that a matrix at `path` still needs. Making this reads no weight."""

    def __init__(
        self,
        model: LayerwiseModel,
        chunks: Array,
        path: Path,
        remarks: Remarks,
        *,
        with_entries: bool,
        with_sensitivities: bool,
        with_gains: bool,
        with_directions: bool,
    ) -> None:
        self._model, self._chunks, self._path = model, chunks, path
        self._samples: dict[str, list[float]] = {}
        self.imatrix_pass, self.fisher_pass, self._module = None, None, None
        if with_sensitivities or with_directions:
            folder = partial_folder(sensitivity_work(path))
            self.fisher_pass = FisherPass(model, _sensitivity_chunks(chunks), folder, _ADVICE, is_durable=True)
            self.fisher_pass.finds_directions = with_directions
        self._with_entries = with_entries
        if with_entries or with_gains:
            folder = partial_folder(path if with_entries else gain_work(path))
            self.imatrix_pass = ImatrixPass(model, chunks, folder, _ADVICE, is_durable=True, beside=self.fisher_pass)
            listeners: list[Listener] = []
            if with_entries:
                listeners.append(ImatrixCollector(model.parameters.name_of, self._is_blank))
                self._module = ModulePass.after(self.imatrix_pass, remarks)
            if with_gains:
                self.imatrix_pass.gain_meter = GainMeter(self.imatrix_pass)
                listeners.append(self.imatrix_pass.gain_meter)
            self.imatrix_pass.observer = InputObserver(model.parameters.name_of, listeners)
        self.passes: list[Pass] = [each for each in (self.imatrix_pass, self.fisher_pass) if each]

    @property
    def scratch_size(self) -> int:
        """The matrix is there twice: in the journal, and as it is written."""
        outputs = (self._model.runnable.mtp or self._model.runnable).model.outputs
        shapes = (output.repacker.shape for output in outputs if output.role is not Role.EMBEDDING)
        matrix_size = sum(prod(shape[:-2]) * shape[-1] * F32.itemsize for shape in shapes if len(shape) > 1)
        return 2 * matrix_size + sum(each.scratch_size for each in self.passes)

    def costs(self, output_size: int | None, written: Mtp, *, has_feedback: bool) -> str:
        more_traffic = self._module.traffic if self._module else 0
        if output_size is not None:
            more_traffic += traffic_to_write(self._model, written)
        if has_feedback and written is not Mtp.ONLY:  # rounding runs the embedding before it is written
            more_traffic += remote_size(self._model, [OUTSIDE])
        return describe_costs(self.passes, self.scratch_size, output_size, more_traffic)

    def run(self, datasets: Sequence[str], progress: OnProgress | None, remarks: Remarks, reserved: int) -> None:
        """A file that has the matrix's name is moved aside, since hours may have gone into it."""
        with ExitStack() as stack:
            held = [stack.enter_context(_holding_folder(each, remarks)) for each in self.passes]
            present = sum(fileio.allocated_size(path) for each in held for path in each.folder.glob("*.part"))
            self.passes[0].spill.require_space(self.scratch_size + self._model.fetching_size + reserved - present)
            self._model.load(self._chunks, self._path.parent)
            self._take_samples(None)
            for each in self.passes:
                each.resume(remarks)
            self._connect_progress(progress)
            # They go side by side, so that a remote layer is fetched once for both.
            while self.imatrix_pass and self.imatrix_pass.layers_left:
                behind = min(self.passes, key=lambda each: len(each.journal.records))
                behind.run_next_layer()
                self._take_samples(behind.journal.records[-1].layer)
            if run := self.imatrix_pass:
                gains = figure_keys(GAIN_PREFIX, run.gain_meter.gains(run)) if run.gain_meter else {}
                if self._with_entries:
                    self._publish_entries(run, held[0], datasets, gains, remarks)
                else:
                    self._extend(held[0], gains)
                run.journal.continue_from([])
            if self.fisher_pass:
                self._publish_sensitivities(self.fisher_pass, held[-1])

    def _publish_sensitivities(self, run: FisherPass, held: HeldFolder) -> None:
        keys = figure_keys(SENSITIVITY_PREFIX, run.sensitivities(self._is_blank))
        if run.finds_directions:  # the head is always listed, which shows that they have been looked for
            gains = {head_of(self._model.runnable.model): 1.0} | {name: each.item() for name, each in run.found(GAIN)}
            keys |= figure_keys(ROW_GAIN_PREFIX, gains)
        self._extend(held, keys, lambda: run.found(DIRECTIONS))

    def _extend(self, held: HeldFolder, keys: Metadata, more: Entries = lambda: ()) -> None:
        """Write the finished matrix again, with further keys and entries."""
        entries = entries_of(read_imatrix(self._path))
        _publish(held, self._path, read_gguf(self._path).keys | keys, lambda: chain(entries(), more()))

    def _connect_progress(self, progress: OnProgress | None) -> None:
        """Two passes report as one, each weighted by its work."""
        if progress and len(self.passes) > 1:
            shares = {each: len(each.journal.records) / each.record_count for each in self.passes}
            all_work = sum(each.work for each in self.passes)

            def report(own: Pass, done: int, total: int) -> None:
                shares[own] = done / total
                progress(round(sum(each.work * share for each, share in shares.items())), all_work)

            for each in self.passes:
                each.progress = partial(report, each)
        else:
            self.passes[0].progress = progress
        self.passes[0].report(0)

    def _take_samples(self, layer: int | None) -> None:
        """Sample the weights of a layer, or of the embedding, while a remote checkpoint has them on disk."""
        prefix = "token_embd." if layer is None else f"blk.{layer}."
        self._sample(lambda name: name.startswith(prefix))

    def _sample(self, is_wanted: Callable[[str], bool]) -> None:
        model = self._model.runnable.model
        outputs = tuple(each for each in model.outputs if is_wanted(each.name) and each.name not in self._samples)
        self._samples |= weight_sample(replace(model, outputs=outputs))

    def _is_blank(self, name: str) -> bool:
        """Zeros, as in experts that have been erased, need neither importances nor a sensitivity."""
        self._sample(name.__eq__)
        return not any(self._samples.get(name, [1]))

    def _publish_entries(
        self, run: ImatrixPass, held: HeldFolder, datasets: Sequence[str], gains: Metadata, remarks: Remarks
    ) -> None:
        path, runnable = self._path, self._model.runnable
        layers = range(self._model.layer_count)
        checksums = {record.layer: record.weights for record in run.journal.records}
        self._sample(lambda _: True)
        module = ModuleResults()
        if self._module:
            module = self._module.measure(remarks, keeps_last_layer=bool(self.fisher_pass))
        self._samples |= module.samples
        sampled = [output.name for output in (runnable.mtp or runnable).model.outputs if output.name in self._samples]
        keys: Metadata = {
            "general.type": "imatrix",
            "imatrix.datasets": list(datasets),
            "imatrix.chunk_count": len(self._chunks),
            "imatrix.chunk_size": self._chunks.shape[1],
            f"{CALIBRATION_PREFIX}version": VERSION,
            f"{CALIBRATION_PREFIX}text": text_digest(self._chunks),
            f"{CALIBRATION_PREFIX}fingerprint": fingerprint_of(self._model, self._chunks),
            f"{CALIBRATION_PREFIX}weights": _digest(map(checksums.__getitem__, layers)),
            **({f"{CALIBRATION_PREFIX}commit": runnable.origin.stamp} if self._model.fetching_size else {}),
            **module.keys,
            **gains,
            f"{SAMPLE_PREFIX}version": SAMPLE_VERSION,
            f"{SAMPLE_PREFIX}tensors": sampled,
            f"{SAMPLE_PREFIX}values": [value for name in sampled for value in self._samples[name]],
        }
        if path.exists():
            aside = free_path(path.with_stem(f"{path.stem}-earlier"))
            path.rename(aside)
            remarks.note(f"the earlier {path.name} was made from other text or weights, and is now {aside.name}")
        _publish(held, path, keys, lambda: chain(chain.from_iterable(map(run.sums, layers)), module.entries))


def was_measured_on(imatrix: Imatrix, runnable: Runnable, chunks: Array | None, threads: int) -> bool:
    """Whether a matrix of ours was measured on these layers. With `chunks`, the text and settings must match too."""
    logger.info("reading the weights, to see whether %s was made from them", imatrix.path)
    with opened(runnable, "cpu", threads, is_exact=True) as model:
        model.fetched.folder = imatrix.path.parent
        model.fetch(OUTSIDE)
        if chunks is not None and imatrix.calibration.get("fingerprint") != fingerprint_of(model, chunks):
            return False
        weights = _digest(map(model.read_checksum, range(model.layer_count)))
        return imatrix.calibration.get("weights") == weights and has_same_module(imatrix, model)


def sensitivity_work(path: Path) -> Path:
    """What the partial folder of a matrix's sensitivities is named after."""
    return path.with_name(f"{path.name}.sensitivity")


def gain_work(path: Path) -> Path:
    """Likewise for gains that are added to a finished matrix."""
    return path.with_name(f"{path.name}.gains")


def _sensitivity_chunks(chunks: Array) -> Array:
    """The starts of a few chunks, spread evenly over the text."""
    context = min(chunks.shape[1], _SENSITIVITY_CONTEXT)
    spread = np.linspace(0, len(chunks) - 1, max(1, SENSITIVITY_TOKENS // context))
    return chunks[np.unique(spread.round().astype(int)), :context]


@contextmanager
def _holding_folder(run: Pass, remarks: Remarks) -> Iterator[HeldFolder]:
    """Lock the pass's partial folder. After a failure it stays, if another run can use what it holds."""
    with locked_folder(run.spill.folder.with_suffix(""), remarks) as held:
        os.ftruncate(held.descriptor, 0)  # the pass's own journal says how far the work is
        try:
            yield held
            held.is_kept = False
        except BaseException as error:
            is_final = isinstance(error, InputError) and not isinstance(error, SourceChangedError)
            held.is_kept = not is_final and any(held.folder.glob("step-*.part"))  # a changed file may come back
            raise


def _publish(held: HeldFolder, path: Path, keys: Metadata, entries: Entries) -> None:
    whole = held.folder / "whole.part"
    write_imatrix(whole, keys, entries)
    fileio.sync_file(whole)
    whole.replace(path)
    fileio.sync_folder(path.parent)


def _digest(checksums: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(checksums).encode()).hexdigest()
