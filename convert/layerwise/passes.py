"""All chunks through one layer, and then through the next, with their states on disk in between."""

import hashlib
import io
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from torch.utils._pytree import tree_leaves, tree_map_only

from arch.errors import ArchError
from arch.runtimes.architectures import runtime_of
from convert.arrays import F32, Array
from convert.collector import collector_paused
from convert.containers.imatrix import Sums
from convert.errors import ConvertError, InputError, StorageError
from convert.layerwise.attention import attention_in_blocks
from convert.layerwise.collector import Observer
from convert.layerwise.cpu import fast_products, return_freed_memory
from convert.layerwise.experts import run_together
from convert.layerwise.model import History, State, StreamedModel
from convert.layerwise.skeleton import require_class, usable_device
from convert.layerwise.workspace import VERSION, StateWriter, Step, Workspace
from convert.model.checkpoint import Runnable
from convert.remarks import Remarks, logger
from convert.threads import OnProgress

# A group of chunks shares one reading of a layer's experts. These are its most tokens, and the bytes for their states.
GROUP_LIMITS = {"cpu": (8192, 2.5e9)}
_GROUP_LIMITS_ON_ACCELERATORS = (32768, 6e9)
_MOST_READERS = 16  # threads that decode weights, each with buffers of its own
_OUT_OF_MEMORY = re.compile(r"allocate memory|out of memory|ALLOC_FAILED")


@contextmanager
def streamed(runnable: Runnable, device: str, threads: int) -> Iterator[StreamedModel]:
    """The model, with torch set up for it until the block ends."""
    require_class(runnable.family)
    place = usable_device(device)
    earlier_threads = torch.get_num_threads()
    earlier_verbosity = transformers.logging.get_verbosity()
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    try:
        with ThreadPoolExecutor(min(threads, _MOST_READERS)) as pool, torch.no_grad(), _named_errors(runnable):
            with collector_paused():
                model = StreamedModel(runnable.family, runnable.config, runnable.model, place, pool)
            with fast_products(place):
                yield model
    finally:
        torch.set_num_threads(earlier_threads)
        transformers.logging.set_verbosity(earlier_verbosity)
        return_freed_memory()


@contextmanager
def _named_errors(runnable: Runnable) -> Iterator[None]:
    try:
        yield
    except (ConvertError, ArchError, OSError):
        raise
    except Exception as error:  # transformers raises whatever its layers do
        reason = " ".join(str(error).split())
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(reason):
            raise StorageError(
                f"there is too little memory for one layer ({reason:.200}). Free some, or use another --device."
            ) from None
        raise InputError(
            f"transformers {transformers.__version__} cannot run {runnable.origin.folder} ({type(error).__name__}: "
            f"{reason:.300}). Check that it loads this model, or upgrade it."
        ) from error


def fingerprint_of(runnable: Runnable, model: StreamedModel, chunks: Array) -> str:
    """Of all that decides the result of a pass, but for the weights of the layers."""
    outside = model.parameters.checksum(model.names_outside_layers)
    facts = [runnable.origin.settings_digest, outside, chunks.shape, transformers.__version__]
    return hashlib.sha256(repr(facts).encode() + chunks.tobytes()).hexdigest()


@dataclass(frozen=True)
class Pass:
    """One run of chunks through a model."""

    runnable: Runnable
    model: StreamedModel
    chunks: Array
    workspace: Workspace

    keeps_every_state: ClassVar[bool] = False

    @property
    def step_count(self) -> int:
        return self.layer_steps

    @property
    def layer_steps(self) -> int:
        keys, runtime = self.runnable.model.own_keys, runtime_of(self.runnable.model.architecture)
        repeated = runtime.repeated_layers(keys.__getitem__) if runtime.repeated_layers else 0
        return self.runnable.family.config.num_hidden_layers + repeated

    def scratch_size(self) -> int:
        """Of the states that lie on disk together. What layers hand on besides them is checked as it shows."""
        config = self.runnable.family.config
        kept = sum(map(self.model.keeps_input, range(config.num_hidden_layers)))
        files = 2 + kept * self.layer_steps // config.num_hidden_layers
        return int(files * self.chunks.size * self.streams * config.hidden_size * F32.itemsize)

    @property
    def streams(self) -> int:
        return int(self.runnable.model.own_keys.get("hyper_connection.count", 1))

    @property
    def _group_size(self) -> int:
        """In chunks. A paused token holds about four copies of its streams, and six other hidden states."""
        most_tokens, budget = GROUP_LIMITS.get(self.model.device.type, _GROUP_LIMITS_ON_ACCELERATORS)
        token_size = (4 * self.streams + 6) * self.runnable.family.config.hidden_size * F32.itemsize
        return max(1, min(most_tokens, int(budget / token_size)) // int(self.chunks.shape[1]))

    def resume(self, fingerprint: str, remarks: Remarks) -> None:
        """Keep an earlier run's layers if the text, the settings and every value that they used are unchanged."""
        steps = self.workspace.recorded_steps()
        is_same = all((step.version, step.fingerprint) == (VERSION, fingerprint) for step in steps)
        if steps and is_same:
            logger.info("reading the finished layers' weights, to see that they are unchanged")
        is_same = is_same and all(step.weights == self.model.layer_checksum(step.layer) for step in steps)
        if steps and is_same and self.workspace.has_states_of(steps[-1]):
            remarks.note(f"resuming after layer {len(steps)} of {self.step_count}")
        elif steps:
            remarks.note("starting over: the model, the text or the unfinished work has changed since the last run")
            steps = []
        self.workspace.continue_from(steps)

    def run(self, observer: Observer, fingerprint: str | None, progress: OnProgress | None) -> None:
        """Run the layers that are left. With a `fingerprint`, a later run can resume."""
        total = self.step_count * len(self.chunks)

        def report(finished_chunks: int) -> None:
            if progress:
                progress(len(self.workspace.steps) * len(self.chunks) + finished_chunks, total)

        report(0)
        return_freed_memory()  # of an earlier pass
        with attention_in_blocks(observer):
            while (
                layer := self.model.next_layer(self.chunks[0], next(self.histories(len(self.workspace.steps))))
            ) is not None:
                with self.workspace.writing_states() as writer, self.model.holding(layer, observer):
                    self._run_layer(layer, observer, writer, report)
                self._finish(layer, observer.sums(), writer.checksum, fingerprint)

    def logits(self, positions: slice) -> Iterator[Array]:
        """Of each chunk, after `run`."""
        for ids, history in zip(self.chunks, self.histories(len(self.workspace.steps)), strict=False):
            yield self.model.logits(ids, history, positions)

    def sums(self, layer: int) -> dict[str, Sums]:
        """Over all the steps that ran a layer."""
        arrays: dict[str, Any] = {}
        steps_of_layer = (number for number, step in enumerate(self.workspace.steps) if step.layer == layer)
        for number in steps_of_layer:
            arrays |= {name: arrays.get(name, 0) + each for name, each in self.workspace.arrays(number).items()}
        names = [name.removesuffix(".squares") for name in arrays if name.endswith(".squares")]
        return {name: Sums(arrays[f"{name}.squares"], arrays[f"{name}.counts"]) for name in names}

    def _run_layer(self, layer: int, observer: Observer, writer: StateWriter, report: Callable[[int], None]) -> None:
        def keep(state: State) -> None:
            writer.append(self._packed(state, layer))
            if writer.count == 1:
                self.workspace.require_space(writer.size * (len(self.chunks) - 1))

        runs = (
            partial(self.model.run_layer, *each, keep)
            for each in zip(self.chunks, self.histories(len(self.workspace.steps)), strict=False)
        )
        while writer.count < len(self.chunks):
            run_together(islice(runs, self._group_size), observer)
            report(writer.count)

    def _finish(self, layer: int, sums: dict[str, Sums], checksum: str, fingerprint: str | None) -> None:
        steps = self.workspace.steps
        states = dict(steps[-1].states) if steps else {}
        if not self.keeps_every_state and not self.model.keeps_input(layer):
            states.pop(str(len(steps) - 1), None)
        states[str(len(steps))] = checksum
        arrays: dict[str, Array] = {}
        for name, each in sums.items():
            with np.errstate(over="ignore"):
                arrays |= {f"{name}.squares": each.squares.astype(F32), f"{name}.counts": each.counts}
            if not np.isfinite(arrays[f"{name}.squares"]).all():
                raise self._not_finite(f"the inputs of {name}")
        weights = self.model.layer_checksum(layer) if fingerprint else ""
        self.workspace.finish_step(Step(VERSION, fingerprint or "", layer, weights, states), arrays)

    def histories(self, step: int) -> Iterator[History]:
        """Of each chunk, as this step gets them."""
        steps = self.workspace.steps
        numbers = [each for each in range(step) if each == step - 1 or self.model.keeps_input(steps[each + 1].layer)]
        files = {number: self.workspace.states(number) for number in numbers}
        for _ in self.chunks:
            yield {number: load_state(next(file), self.model.device) for number, file in files.items()}

    def _packed(self, state: State, layer: int) -> memoryview:
        if not tree_leaves(state[0])[0].isfinite().all():
            raise self._not_finite(f"the hidden states after layer {layer}")
        return packed_state(state)

    def _not_finite(self, subject: str) -> InputError:
        return InputError(
            f"{self.runnable.origin.folder}: {subject} hold NaN or infinity. The checkpoint is damaged: download or "
            "save it again."
        )


def packed_state(state: object) -> memoryview:
    buffer = io.BytesIO()
    # A view would bring along all the memory that it lies in.
    torch.save(tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), state), buffer)
    return buffer.getbuffer()


def load_state(packed: io.BytesIO, device: torch.device) -> Any:
    return torch.load(packed, map_location=device, weights_only=True)
