"""The layer pass: the whole text through one layer, and then through the next.

for each layer:
    run each batch of chunks up to the experts, and spill their inputs and routing
    for each expert: read it once, gather its tokens, run it, and add its output
    finish the layer for each batch, and commit the states to the journal
"""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from math import ceil, prod
from pathlib import Path

import numpy as np
import torch
import transformers

from convert.arrays import F32, Array
from convert.errors import InputError
from convert.layerwise.device import return_freed_memory
from convert.layerwise.experts import Routed, Routing
from convert.layerwise.journal import VERSION, Journal, Record
from convert.layerwise.model import HEAD, OUTSIDE, History, LayerwiseModel, State, Stopped
from convert.layerwise.observer import Observer
from convert.layerwise.spill import Batches, Spill, copy_of, tensors_in
from convert.plan.fingerprint import code_digest
from convert.remarks import Remarks, doing, logger
from convert.threads import OnProgress

# How far a layer with experts has come when they begin, and when they end.
BEFORE_EXPERTS, _AFTER_EXPERTS = 0.35, 0.9


def fingerprint_of(model: LayerwiseModel, chunks: Array) -> str:
    """Of all that decides the result of a pass, but for the weights of the layers."""
    facts = [model.runnable.origin.settings_digest, model.checksum(OUTSIDE), chunks.shape, transformers.__version__]
    return hashlib.sha256(repr(facts).encode() + chunks.tobytes()).hexdigest()


class Pass:
    """One run of chunks through a model. If it `is_durable`, a later one can resume it."""

    activity = "running the source"
    ends_with_head = True
    goes_back = False  # whether gradients then go back through the layers

    def __init__(
        self,
        model: LayerwiseModel,
        chunks: Array,
        folder: Path,
        advice: str,
        *,
        is_durable: bool,
        beside: "Pass | None" = None,
    ) -> None:
        """It shares the device's memory with a pass that runs `beside` it."""
        self.model, self.chunks, self._is_durable = model, chunks, is_durable
        self.progress: OnProgress | None = None
        self.observer = Observer()
        self._batch_size = model.batch_size(chunks.shape[1], goes_back=self.goes_back)
        head_size = 2 * prod(model.parameters.repackers[model.head.name].shape) if self.ends_with_head else 0
        budget = model.device.state_bytes - (beside._kept_size if beside and beside.spill.is_in_memory else 0)
        is_in_memory = self._kept_size + max(self._passing_size, head_size) <= budget
        self.spill: Spill = Spill(folder, model.device.place, is_in_memory, budget // 2, advice)
        self.journal = Journal(self.spill, is_durable=is_durable)

    # Its sizes.

    @property
    def record_count(self) -> int:
        """How many records the journal has when the pass has ended."""
        return self.model.call_count

    @property
    def work(self) -> int:
        """In tokens that go one way through the layers. There and back takes about four times as long."""
        return int(self.chunks.size * (4 if self.goes_back else 1))

    @property
    def scratch_size(self) -> int:
        """Of the files that lie on disk together. What layers hand on besides hidden states is checked as it shows."""
        if self.spill.is_in_memory:
            return self._kept_size if self._is_durable else 0
        return self._kept_size + self._passing_size

    @property
    def _hidden_size(self) -> int:
        """Of one residual stream for all tokens, in bytes."""
        return int(self.chunks.size * self.model.runnable.family.config.hidden_size * F32.itemsize)

    @property
    def _state_size(self) -> int:
        return int(self.model.runnable.model.own_keys.get("hyper_connection.count", 1)) * self._hidden_size

    @property
    def _kept_size(self) -> int:
        """Of the states that outlast a layer: its input, its output, and those that later layers attend to."""
        model = self.model
        kept_inputs = sum(map(model.keeps_input, range(model.layer_count))) * model.call_count // model.layer_count
        return (2 + kept_inputs) * self._state_size

    @property
    def _passing_size(self) -> int:
        """Within a layer: what attention and a shared expert gave, and the routed experts' inputs and outputs."""
        return 4 * self._hidden_size if self.model.experts else 0

    # Resuming.

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.model, self.chunks) if self._is_durable else ""

    @cached_property
    def _stamp(self) -> str:
        return f"{self.model.runnable.origin.stamp} {code_digest()}" if self._is_durable else ""

    def resume(self, remarks: Remarks) -> None:
        """Keep an earlier run's layers if the text, the settings and every value that they used are unchanged."""
        records = self.journal.earlier_records()
        is_same = {(each.version, each.fingerprint) for each in records} <= {(VERSION, self.fingerprint)}
        unsure = [each for each in records if each.stamp != self._stamp]
        if is_same and unsure:
            logger.info("reading the finished layers' weights, to see that they are unchanged")
        is_same = is_same and all(each.weights == self.model.read_checksum(each.layer) for each in unsure)
        is_intact = self.journal.continue_from(records if is_same else [])
        if records and is_same and is_intact:
            self._batch_size = records[-1].batch
            remarks.note(f"resuming after layer {len(records)} of {self.record_count}")
        elif records:
            remarks.note("starting over: the model, the text or the unfinished work has changed since the last run")

    # The way through the layers.

    @property
    def layers_left(self) -> int:
        return max(0, self.model.call_count - len(self.journal.records))

    def run_next_layer(self) -> None:
        number = len(self.journal.records)
        with doing(f"{self.activity}, layer {number + 1} of {self.model.call_count}"):
            self._run_layer(number)

    def _run_layer(self, number: int) -> None:
        model = self.model
        layer = self._layer_of_call(number)
        if layer + 1 < model.layer_count:
            model.fetch(layer, layer + 1)
        elif self.ends_with_head:
            model.fetch(layer, HEAD)
        else:
            model.fetch(layer)
        return_freed_memory()
        self._begin_layer(layer)
        states = self.journal.new_states(str(number), self.batch_count)
        kept = {key: each for key, each in self.journal.states.items() if self._keeps(key, number, layer)}
        is_finite = torch.ones((), dtype=torch.bool, device=model.device.place)
        with model.holding(layer, self.observer):
            for state in self._through_layer(number, layer, kept):
                is_finite &= tensors_in(state[0])[0].sum().isfinite()
                states.append(state)
        if not is_finite:
            raise not_finite(model, f"the hidden states after layer {layer}")
        self.report(1)
        self.commit(layer, self.observer.results(), kept | {str(number): states})

    def _layer_of_call(self, number: int) -> int:
        _, ids, history = next(self.batches(number))
        return self.model.next_layer(ids, history)

    def _through_layer(self, number: int, layer: int, kept: dict[str, Batches]) -> Iterator[State]:
        model, experts = self.model, self.model.experts.get(layer)
        routed = Routed(self.chunks.size, model.dtype, self.spill)
        notes = Batches(self.spill, "notes", self.batch_count)
        for tokens, ids, history in self.batches(number):
            self.report_part((BEFORE_EXPERTS if experts else 1) * tokens.start / self.chunks.size)
            outcome = model.start_layer(ids, history)
            if isinstance(outcome, Stopped):
                routed.put(tokens, outcome.routing)
                notes.append(outcome.notes)
            else:
                yield outcome
        if not experts:
            return
        outputs = experts.outputs(routed, model.device, self.spill, self.observer, self.report_experts)
        del routed
        for (tokens, ids, history), own_notes in zip(self.batches(number), notes, strict=True):
            self.report_part(_AFTER_EXPERTS + (1 - _AFTER_EXPERTS) * tokens.start / self.chunks.size)
            own = outputs.take(tokens)
            self._keep_experts_output(own, number, kept)

            def answer(_: Routing, own: torch.Tensor = own) -> torch.Tensor:
                self.observer.is_repeating = False
                return own

            self.observer.is_repeating = True
            yield model.run_layer(ids, history, answer, own_notes)

    def _begin_layer(self, layer: int) -> None:
        """A hook for subclasses, called as soon as it is known which layer comes next."""

    def _keeps(self, key: str, number: int, layer: int) -> bool:
        """Whether these states are needed after the call of a layer that has this number."""
        return key != str(number - 1) or self.model.keeps_input(layer)

    def _keep_experts_output(self, output: torch.Tensor, number: int, kept: dict[str, Batches]) -> None:
        """A hook for a pass that goes back, which alone needs that output again."""

    def commit(self, layer: int, arrays: dict[str, Array], states: dict[str, Batches]) -> None:
        for name, values in arrays.items():
            if values.ndim and not np.isfinite(values).all():
                raise not_finite(self.model, f"the inputs of {name.rpartition('.')[0]}")
        weights = self.model.checksum(layer) if self._is_durable else ""
        self.journal.commit(Record(self.fingerprint, layer, weights, self._stamp, self._batch_size), arrays, states)

    @property
    def batch_count(self) -> int:
        return ceil(len(self.chunks) / self._batch_size)

    def batches(self, number: int) -> Iterator[tuple[slice, Array, History]]:
        """For each: its tokens' places in the text, its chunks, and its states as the call of this number gets them."""
        layers, context = [record.layer for record in self.journal.records], self.chunks.shape[1]
        earlier = [each for each in range(number) if each == number - 1 or self.model.keeps_input(layers[each + 1])]
        states = {each: iter(self.journal.states[str(each)]) for each in earlier}
        for start in range(0, len(self.chunks), self._batch_size):
            ids = self.chunks[start : start + self._batch_size]
            history = {each: next(values) for each, values in states.items()}
            yield slice(start * context, start * context + ids.size), ids, history

    def logits(self, positions: slice) -> Iterator[Array]:
        """Of each chunk, after the last layer."""
        self.model.fetch(HEAD)
        with doing(f"{self.activity}, the output head"), self.model.holding_head():
            for _, ids, history in self.batches(self.model.call_count):
                for chunk in range(len(ids)):
                    yield self.model.logits(ids, copy_of(history), chunk, positions).cpu().numpy()

    # Progress, which is counted in chunks times layers.

    def report(self, share: float) -> None:
        """This share of the layer that is under way is done."""
        if self.progress:
            count = len(self.chunks)
            self.progress(int((len(self.journal.records) + share) * count), self.record_count * count)

    def report_part(self, share: float) -> None:
        if self.batch_count > 1:
            self.report(share)

    def report_experts(self, share: float) -> None:
        self.report_part(BEFORE_EXPERTS + (_AFTER_EXPERTS - BEFORE_EXPERTS) * share)


def not_finite(model: LayerwiseModel, subject: str) -> InputError:
    return InputError(
        f"{model.runnable.origin.folder}: {subject} hold NaN or infinity. The checkpoint is damaged: download or save "
        "it again."
    )
