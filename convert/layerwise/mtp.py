"""The MTP module's entries in an importance matrix, as `llama-imatrix --nextn` measures them.

The module gets each token of a chunk but the first, with the model's hidden state of the token before. Its decoder
layer runs as the last layer of a second, deeper model, whose other layers never run: they hand on the module's input.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from arch.base.output import Metadata
from arch.errors import ArchError
from arch.matching.binding import Mtp
from convert.arrays import F32, Array
from convert.containers.imatrix import CALIBRATION_PREFIX, Imatrix, Sums
from convert.errors import InputError, SourceChangedError
from convert.layerwise.collector import ImatrixCollector, sums_in
from convert.layerwise.costs import remote_size
from convert.layerwise.device import return_freed_memory
from convert.layerwise.inputs import InputObserver
from convert.layerwise.model import History, LayerwiseModel, named_errors
from convert.layerwise.passes import Pass, not_finite
from convert.layerwise.spill import Batches, tensors_in
from convert.model.checkpoint import Runnable, without_mtp_entries
from convert.plan.imatrix import weight_sample
from convert.remarks import Remarks, doing
from convert.sources.hub.held import is_remote
from convert.sources.weights import tensors_of

_CHECKSUM = "mtp"
_BEFORE_LAYER = ("output_norm", "nextn.enorm", "nextn.hnorm", "nextn.eh_proj", "nextn.embed_tokens")


@dataclass(frozen=True)
class ModuleResults:
    """What the module adds to the importance matrix."""

    entries: list[tuple[str, Sums]] = field(default_factory=list)
    keys: Metadata = field(default_factory=dict)
    samples: dict[str, list[float]] = field(default_factory=dict)


class _DeeperModel(LayerwiseModel):
    """What makes the module's input counts as part of the last layer, so it is fetched and checksummed with that."""

    def __init__(self, trunk: LayerwiseModel, runnable: Runnable) -> None:
        super().__init__(runnable, trunk.device, trunk.pool, is_exact=trunk.dtype == torch.float32)
        self.fetched, self.last = trunk.fetched, trunk.layer_count
        self._embedding = trunk._skeleton.get_input_embeddings()  # which holds the text's rows already
        self._skeleton.get_input_embeddings().forward = self._embedding.forward
        self._names: dict[str, str] = {}
        for output in runnable.model.outputs:
            if output.module in _BEFORE_LAYER:
                self._names[output.module] = f"{self._layers_path}.{self.last}.{output.module}"
                self.parameters.add(self._names[output.module], output.repacker)

    def prepare(self) -> dict[str, torch.Tensor]:
        """Read the norms and the projection before the layer."""
        self._fill_buffers()
        names = {module: name for module, name in self._names.items() if module != "nextn.embed_tokens"}
        return {module: self.parameters.read(name, self.device.place, torch.float32) for module, name in names.items()}

    def embed(self, chunks: Array) -> torch.Tensor:
        ids = self._as_ids(chunks)
        if name := self._names.get("nextn.embed_tokens"):
            rows, positions = ids.unique(return_inverse=True)
            return self.parameters.pick(name, rows).float()[positions]
        values: torch.Tensor = self._embedding(ids)
        return values


class ModulePass(Pass):
    """It follows a finished pass, whose journal it leaves alone: after a kill, only the module runs again."""

    model: _DeeperModel

    def __init__(self, trunk: Pass, runnable: Runnable) -> None:
        model = _DeeperModel(trunk.model, runnable)
        super().__init__(model, trunk.chunks[:, 1:], trunk.spill.folder, trunk.spill.advice, is_durable=False)
        # Its inputs take the room that a further layer's states would.
        self.spill = trunk.spill
        self._trunk, self._batch_size = trunk, trunk._batch_size
        self._inputs: Iterable[Any] = ()
        self._samples: dict[str, list[float]] = {}
        collector = ImatrixCollector(model.parameters.name_of, lambda name: not any(self._samples.get(name, ())))
        self.observer = InputObserver(model.parameters.name_of, [collector])
        trunk.model.fetching_size = max(trunk.model.fetching_size, model.fetching_size)
        self.traffic = remote_size(model, [model.last])

    @classmethod
    def after(cls, trunk: Pass, remarks: Remarks) -> "ModulePass | None":
        """The pass for the trunk's module, or None if there is none that can run. No weight is read."""
        runnable = trunk.model.runnable
        if runnable.mtp_problem:
            remarks.note(runnable.mtp_problem)
        with _noting_failure(runnable, remarks):
            return cls(trunk, runnable.mtp) if runnable.mtp else None
        return None

    def measure(self, remarks: Remarks, *, keeps_last_layer: bool) -> ModuleResults:
        """If it `keeps_last_layer`, that stays on disk for another pass."""
        model = self.model
        layers = [model.last - 1, model.last] if keeps_last_layer else [model.last]
        model.fetch(*layers)
        return_freed_memory()
        measured = ModuleResults()
        with doing("calibrating, the MTP module"), _noting_failure(model.runnable, remarks):
            measured = self._measure()
        self._inputs = ()
        return measured

    def _measure(self) -> ModuleResults:
        model, whole = self.model, self.model.runnable.model
        own = tuple(output for output in whole.outputs if output.name.startswith(f"blk.{model.last}."))
        self._samples = weight_sample(replace(whole, outputs=own))
        found = {f"blk.{model.last}.nextn.eh_proj.weight": self._make_inputs()}
        with model.holding(model.last, self.observer):
            for _ in self._through_layer(model.last, model.last, {}):
                pass  # nothing follows that would need its states
        of_layer = sums_in(self.observer.results())
        for output in own:
            if output.name in of_layer and output.repacker.sources():  # one without any is a filler
                found[output.name] = of_layer[output.name]
        for name, sums in found.items():
            if not np.isfinite(sums.squares).all():
                raise not_finite(model, f"the inputs of {name}")
        keys: Metadata = {"imatrix.n_layer_nextn": 1, CALIBRATION_PREFIX + _CHECKSUM: model.checksum(model.last)}
        return ModuleResults(list(found.items()), keys, self._samples)

    def _make_inputs(self) -> Sums:
        """Project each embedding and hidden state into the layer's input. Return the entry of that projection."""
        model, trunk = self.model, self._trunk
        weights = model.prepare()
        family = trunk.model.runnable.family
        width, layout = family.config.hidden_size, family.mtp_layout()

        def norm(values: torch.Tensor, name: str) -> torch.Tensor:
            return torch.rms_norm(values, [width], eps=family.config.rms_norm_eps) * weights[name].view(-1, width)

        self._inputs = made = Batches(self.spill, "mtp-inputs", self.batch_count)
        squares, count = np.zeros((1, 2 * width)), 0
        for _, ids, history in trunk.batches(model.last):
            returned = history[model.last - 1][0]
            state = tensors_in(returned)[0][:, :-1]
            hidden = streams = state.reshape(*state.shape[:2], -1, width)
            if not (layout and layout.takes_streams):
                hidden = norm(streams.mean(dim=2, keepdim=True), "output_norm")
            embedded = norm(model.embed(ids[:, 1:])[:, :, None], "nextn.enorm").expand_as(hidden)
            joined = torch.cat([embedded, norm(hidden, "nextn.hnorm")], dim=-1)
            squares += joined.square().sum(dim=(0, 1, 2)).cpu().numpy()
            count += joined.shape[:-1].numel()
            inputs = (joined @ weights["nextn.eh_proj"].T).expand_as(streams).reshape(state.shape).contiguous()
            # What a layer hands on besides, such as an indexer's choice, is not for the module.
            made.append((inputs, *[None] * len(returned[1:])) if isinstance(returned, tuple) else inputs)
        with np.errstate(over="ignore"):
            return Sums(squares.astype(F32), np.array([float(count)]))

    def batches(self, number: int) -> Iterator[tuple[slice, Array, History]]:
        for (tokens, ids, _), inputs in zip(super().batches(0), self._inputs, strict=True):
            yield tokens, ids, {number - 1: (inputs, {})}


@contextmanager
def _noting_failure(runnable: Runnable, remarks: Remarks) -> Iterator[None]:
    """A module that cannot be run must not cost the model its matrix."""
    try:
        with named_errors(runnable):
            yield
    except SourceChangedError:
        raise
    except (ArchError, InputError) as error:
        remarks.note(without_mtp_entries(error))


def has_same_module(imatrix: Imatrix, trunk: LayerwiseModel) -> bool:
    """True also if the matrix or the checkpoint has none."""
    if _CHECKSUM not in imatrix.calibration or not trunk.runnable.mtp:
        return True
    model = _DeeperModel(trunk, trunk.runnable.mtp)
    return bool(imatrix.calibration[_CHECKSUM] == model.read_checksum(model.last))


def traffic_to_write(trunk: LayerwiseModel, written: Mtp) -> int:
    """How much more of a remote checkpoint a conversion fetches than one without the module. A draft fetches less."""
    if written is Mtp.OMIT or not trunk.runnable.mtp:
        return 0
    model = trunk.runnable.mtp.model

    def size(layers: Iterable[int]) -> int:
        prefixes = tuple(f"blk.{layer}." for layer in layers)
        repackers = [output.repacker for output in model.outputs if output.name.startswith(prefixes)]
        weights = tuple(model.weights[source.name] for each in repackers for source in each.sources())
        stored = set(tensors_of(weights))
        return sum(tensor.size for tensor in stored if is_remote(tensor.file))

    of_module = size([trunk.layer_count])
    return of_module - size(range(trunk.layer_count)) if written is Mtp.ONLY else of_module
