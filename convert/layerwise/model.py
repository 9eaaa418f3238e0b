"""A model that holds the weights of one layer at a time, and runs transformers' own `forward` around that layer.

To run a later layer, `forward` starts from the beginning. The layers before it then compute nothing, and return the
state that the last of them left. In the same way a layer can stop at its experts, and later go on from there: its
attention then computes nothing, and returns what it gave the first time.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from math import prod
from operator import attrgetter
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers

from arch.base.output import Output, Role
from arch.errors import ArchError
from arch.runtimes.architectures import runtime_of
from convert.arrays import Array
from convert.collector import collector_paused
from convert.containers.stored import StoredTensor
from convert.errors import ConvertError, InputError, StorageError
from convert.layerwise.attention import attention_in_blocks, squares_deferred
from convert.layerwise.device import Device, computing, usable_device
from convert.layerwise.experts import Experts, Routing
from convert.layerwise.observer import Observer
from convert.layerwise.parameters import LEAST_WEIGHTS_FOR_BF16, Parameters, names_under, put
from convert.layerwise.skeleton import build_skeleton
from convert.layerwise.spill import copy_of
from convert.layerwise.tables import Head, Table
from convert.model.checkpoint import Runnable
from convert.remarks import doing
from convert.sources.hub.held import HeldTensors, is_remote

Shared = dict[str, dict[Any, Any]]  # what layers have put into the dictionaries that they are handed
State = tuple[Any, Shared]  # with what a layer returned for one batch
History = Mapping[int, State]  # by the number of the call of a layer; the last call is always there
Answer = Callable[[Routing], torch.Tensor]  # it stands in for the experts
Notes = tuple[list[Any], Shared]  # a run's `results` and `shared`, as the layer stopped at its experts

OUTSIDE, HEAD = -2, -1  # in place of a layer's number: all that lies outside the layers, and the output head

_MOST_READERS = 16  # threads that decode weights, each with buffers of its own
_GATES_AND_UPS = ("ffn_gate", "ffn_up", "ffn_gate_shexp", "ffn_up_shexp")
_OUT_OF_MEMORY = re.compile(r"allocate memory|out of memory|ALLOC_FAILED")


@dataclass(frozen=True)
class Stopped:
    """A batch that waits for the experts."""

    routing: Routing
    notes: Notes


class _Ended(Exception):
    """Ends `forward` once the layer in question is dealt with."""


@dataclass
class _Run:
    """One batch's way through `forward`."""

    history: History
    at_next_layer: Callable[[int, Callable[[], State]], Any]  # it gets the layer's number, and a call that runs it
    answer: Answer | None = None  # without one, the layer stops at its experts
    results: list[Any] = field(default_factory=list)  # of the modules beside the experts, in their order
    shared: Shared = field(default_factory=dict)  # what this layer has put there
    calls: int = 0


@contextmanager
def opened(runnable: Runnable, device_name: str, threads: int, *, is_exact: bool) -> Iterator["LayerwiseModel"]:
    """The model, with torch set up for it until the block ends. No weight has been read yet.

    Unless it `is_exact`, large products are in BF16 where that is faster.
    """
    device, earlier_verbosity = usable_device(device_name), transformers.logging.get_verbosity()
    with ExitStack() as stack:
        stack.callback(transformers.logging.set_verbosity, earlier_verbosity)
        transformers.logging.set_verbosity_error()
        pool = ThreadPoolExecutor(min(threads, _MOST_READERS), "reader")
        stack.callback(pool.shutdown, cancel_futures=True)
        stack.enter_context(computing(threads))
        stack.enter_context(named_errors(runnable))
        with collector_paused():
            model = LayerwiseModel(runnable, device, pool, is_exact=is_exact)
        stack.callback(model.fetched.close)
        yield model


class LayerwiseModel:
    def __init__(self, runnable: Runnable, device: Device, pool: ThreadPoolExecutor, *, is_exact: bool) -> None:
        self.runnable, self.device, self.pool = runnable, device, pool
        self._skeleton = skeleton = build_skeleton(runnable)
        self.parameters = Parameters(skeleton, runnable.family, runnable.model, pool)
        self.fetched = HeldTensors()
        self._blanks = dict(skeleton.named_parameters(remove_duplicate=False))
        self._run = _Run({}, _no_further_layer)
        self._of_tables = Observer()
        self._checksums: dict[int, str] = {}
        self._always_held: list[str] = []

        lists = [path for path, module in skeleton.named_modules() if isinstance(module, torch.nn.ModuleList)]
        self._layers_path = max(lists, key=lambda path: len(names_under(path, self.parameters.repackers)))
        self._layers = skeleton.get_submodule(self._layers_path)
        for number, layer in enumerate(self._layers):
            layer.forward = partial(self._call_layer, number, layer.forward)
        self.head, self._tables = self._stand_in_for_tables()
        self._read_on_demand = {self.head.name, *(table.name for table in self._tables)}
        in_layers = set(names_under(self._layers_path, self.parameters.repackers)) - self._read_on_demand
        self._matrices = self.parameters.matrix_shapes(in_layers)
        is_large = max(map(prod, self._matrices), default=0) >= LEAST_WEIGHTS_FOR_BF16
        self.dtype = torch.bfloat16 if device.has_fast_bf16 and is_large and not is_exact else torch.float32
        self._narrow = self._narrow_linear_layers(in_layers) if self.dtype != torch.float32 else set()
        self.experts = self._stand_in_for_experts()
        self._read_on_demand.update(name for each in self.experts.values() for name in each.stacks)

    # What it is.

    @property
    def layer_count(self) -> int:
        return len(self._layers)

    @cached_property
    def call_count(self) -> int:
        """Some models run a layer more than once."""
        model = self.runnable.model
        repeated_layers = runtime_of(model.architecture).repeated_layers
        return self.layer_count + (repeated_layers(model.own_keys.__getitem__) if repeated_layers else 0)

    def batch_size(self, context: int, *, goes_back: bool) -> int:
        """In chunks. The way back holds all of a layer's activations together."""
        widest = max(map(max, self._matrices), default=1) * (2 if goes_back else 1)
        return max(1, min(self.device.batch_tokens, self.device.batch_values // widest) // context)

    def names_in(self, layer: int) -> list[str]:
        every = self.parameters.repackers
        if layer == OUTSIDE:
            return sorted(every.keys() - set(names_under(self._layers_path, every)))
        return [self.head.name] if layer == HEAD else names_under(f"{self._layers_path}.{layer}", every)

    def outputs_of(self, layer: int) -> list[Output]:
        return [output for output in self.parameters.outputs if output.name.startswith(f"blk.{layer}.")]

    def linear_layers(self, layer: int) -> dict[str, torch.nn.Linear]:
        """By the names of their weights."""
        modules = self._layers[layer].named_modules(prefix=f"{self._layers_path}.{layer}")
        return {f"{path}.weight": module for path, module in modules if type(module) is torch.nn.Linear}

    def keeps_input(self, layer: int) -> bool:
        """Whether later layers attend to the state that enters this one."""
        return bool(getattr(self._layers[layer], "is_block_boundary", False))

    # Its weights.

    def fetch(self, *layers: int) -> None:
        """Of a remote checkpoint, have just these on disk. They arrive in this order, while the work goes on."""
        self.fetched.hold({layer: self.remote_tensors[layer] for layer in layers})

    @cached_property
    def remote_tensors(self) -> dict[int, list[StoredTensor]]:
        """By layer."""
        if not any(map(is_remote, self.runnable.origin.files)):
            return defaultdict(list)
        layers = [OUTSIDE, *range(self.layer_count), HEAD]
        stored = {layer: self.parameters.stored_tensors(self.names_in(layer)) for layer in layers}
        return {layer: [each for each in tensors if is_remote(each.file)] for layer, tensors in stored.items()}

    @cached_property
    def fetching_size(self) -> int:
        """The most of a remote checkpoint that lies on disk at once."""
        sizes = [sum(each.size for each in tensors) for tensors in self.remote_tensors.values()]
        return max([*sizes[:1], *map(sum, pairwise(sizes[1:]))], default=0)

    def checksum(self, layer: int) -> str:
        """Of a layer's weights. Just after the layer has run, this reads only the experts that no token chose."""
        if layer not in self._checksums:
            self._checksums[layer] = self.parameters.checksum(self.names_in(layer))
            self.parameters.forget_digests()
        return self._checksums[layer]

    def read_checksum(self, layer: int) -> str:
        """The same for a layer that does not run, which may have to be fetched."""
        if layer not in self._checksums:
            self.fetch(layer)
        with doing(f"reading the weights, layer {layer + 1} of {self.layer_count}"):
            return self.checksum(layer)

    @doing("reading the embedding")
    def load(self, chunks: Array, scratch: Path) -> None:
        """Read what every layer needs to run on these chunks. Remote layers will lie in `scratch`."""
        self.fetched.folder = scratch
        self.fetch(OUTSIDE)
        outside = self.names_in(OUTSIDE)
        self._fill_buffers()
        self._always_held = self._fill(outside)
        for table in self._tables:
            if table.name in outside:
                table.hold(self._as_ids(chunks))

    @contextmanager
    def holding(self, layer: int, observer: Observer) -> Iterator[None]:
        self.parameters.forget_digests()
        filled = self._fill(self.names_in(layer))
        try:
            with observer.observing(self.outputs_of(layer)), attention_in_blocks(observer, self.dtype):
                for name in filled:
                    observer.watch(name, self._tensor(name))
                yield
        finally:
            for name in filled:
                put(self._skeleton, name, self._blanks[name])

    @contextmanager
    def holding_head(self) -> Iterator[None]:
        with self.head.holding(self.dtype), attention_in_blocks(Observer(), self.dtype):
            yield

    @contextmanager
    def watched_by(self, observer: Observer) -> Iterator[None]:
        """Until the block ends, the observer also learns of what lies outside the layers."""
        self._of_tables = observer
        for name in self._always_held:
            observer.watch(name, self._tensor(name))
        try:
            yield
        finally:
            self._of_tables = Observer()
            for name in self._always_held:
                put(self._skeleton, name, self._tensor(name).detach())

    # Running it.

    def next_layer(self, ids: Array, history: History) -> int:
        """The number of the layer that follows these calls."""
        with attention_in_blocks(Observer(), self.dtype):
            return int(self._forward(ids, _Run(history, lambda number, _: number)))

    def start_layer(self, ids: Array, history: History) -> State | Stopped:
        """Run the layer that is held, up to its experts if it has any."""
        result: State | Stopped = self._forward(ids, _Run(history, lambda _, run: run()))
        return result

    def run_layer(self, ids: Array, history: History, answer: Answer, notes: Notes | None = None) -> State:
        """Run all of the layer that is held, but for what the notes of `start_layer` spare."""
        results, shared = notes or ([], {})
        state: State = self._forward(ids, _Run(history, lambda _, run: run(), answer, results, shared))
        return state

    def logits(self, ids: Array, history: History, chunk: int, positions: slice) -> torch.Tensor:
        """Of one chunk of a batch, while the head is held. `history` ends with the last layer."""
        self.head.chosen = chunk, positions
        values: torch.Tensor = self._forward(ids, _Run(history, _no_further_layer)).logits[0]
        return values

    def head_inputs(self, ids: Array, history: History) -> torch.Tensor:
        """[chunks, tokens, width]. `history` ends with the last layer."""

        def stop(_: object, arguments: tuple[torch.Tensor]) -> NoReturn:
            raise _Ended(arguments[0])

        hook = self._skeleton.get_output_embeddings().register_forward_pre_hook(stop)
        with hook, attention_in_blocks(Observer(), self.dtype):
            values: torch.Tensor = self._forward(ids, _Run(history, _no_further_layer))
        return values

    def _as_ids(self, chunks: Array) -> torch.Tensor:
        return torch.tensor(chunks, dtype=torch.long, device=self.device.place)

    def _forward(self, ids: Array, run: _Run) -> Any:
        self._run = run
        try:
            with squares_deferred(ids.shape[1]):
                return self._skeleton(self._as_ids(ids), use_cache=False)
        except _Ended as end:
            return end.args[0]
        finally:
            self._run = _Run({}, _no_further_layer)

    def _call_layer(self, number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a layer's `forward`. A finished call returns its state, and the next one ends the run."""
        run = self._run
        call, last = run.calls, max(run.history, default=-1)
        run.calls += 1
        if call <= last:
            return run.history.get(call, run.history[last])[0]

        def compute() -> State:
            shared = {name: value for name, value in kwargs.items() if isinstance(value, MutableMapping)}
            handed_in = {name: dict(value) for name, value in shared.items()}
            of_last_layer = run.history[last][1] if run.history else {}
            for earlier in (of_last_layer, run.shared):
                for name, items in earlier.items():
                    shared.get(name, {}).update(items)
            try:
                return forward(*args, **kwargs), run.shared
            finally:
                run.shared.update({name: _changed(value, handed_in[name]) for name, value in shared.items()})

        raise _Ended(run.at_next_layer(number, compute))

    def _call_once(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a module beside the experts. The second time, it returns what it gave the first time."""
        results = self._run.results
        if self._run.answer:
            return results.pop(0) if results else forward(*args, **kwargs)
        result = forward(*args, **kwargs)
        results.append(copy_of(result))
        return result

    def _call_experts(self, routing: Routing) -> torch.Tensor:
        if not self._run.answer:
            raise _Ended(Stopped(routing, (self._run.results, self._run.shared)))
        return self._run.answer(routing)

    # Setting it up.

    def _stand_in_for_tables(self) -> tuple[Head, list[Table]]:
        linear, tables = self._skeleton.get_output_embeddings(), []
        for path, module in self._skeleton.named_modules():
            arguments = (module, f"{path}.weight", self.parameters, self.device.place, lambda: self._of_tables)
            if module is linear:
                head = Head(*arguments)
            elif isinstance(module, torch.nn.Embedding) and f"{path}.weight" in self.parameters.repackers:
                tables.append(Table(*arguments))
        return head, tables

    def _stand_in_for_experts(self) -> dict[int, Experts]:
        found = {}
        for number in range(self.layer_count):
            stacks = (output.repacker for output in self.outputs_of(number) if output.role is Role.EXPERT_DOWN)
            for name in (self.parameters.name_of[stack.sources()[0].name] for stack in stacks):
                if block := name.rpartition(".experts.")[0]:
                    found[number] = Experts(self._skeleton, f"{block}.experts", self.parameters, self._call_experts)
                    self._cache_modules_beside(f"{block}.experts", f"{self._layers_path}.{number}")
        return found

    def _cache_modules_beside(self, path: str, layer_path: str) -> None:
        """Let the layer's modules that have large matrices, and do not contain the experts, run only once."""
        quantisable = names_under(layer_path, self.parameters.quantisable)
        while path != layer_path:
            parent, _, own_name = path.rpartition(".")
            for name, module in self._skeleton.get_submodule(parent).named_children():
                if name != own_name and names_under(f"{parent}.{name}", quantisable):
                    module.forward = partial(self._call_once, module.forward)
            path = parent

    def _narrow_linear_layers(self, names: set[str]) -> set[str]:
        """Let those that get quantised anyway multiply in BF16. Return the names of their weights."""
        modules = {f"{path}.weight": module for path, module in self._skeleton.named_modules()}
        narrow = {name for name in names & self.parameters.quantisable if type(modules.get(name)) is torch.nn.Linear}
        gates_and_ups = [output for output in self.parameters.outputs if output.module in _GATES_AND_UPS]
        name_of = self.parameters.name_of
        inner = {name_of[source.name] for output in gates_and_ups for source in output.repacker.sources()}
        for name in narrow:
            # What gate and up give goes only to the down projection, which would narrow it again.
            result_dtype = self.dtype if name in inner else torch.float32
            modules[name].forward = partial(_narrow_linear, modules[name], result_dtype)
        return narrow

    def _fill_buffers(self) -> None:
        """As in transformers' own loading, `_init_weights` computes those that no checkpoint holds, such as RoPE's."""
        for name, blank in list(self._skeleton.named_buffers(remove_duplicate=False)):
            if name in self.parameters.repackers:
                self._blanks[name] = blank
                blank._is_hf_initialized = True
            else:
                put(self._skeleton, name, torch.empty_like(blank, device=self.device.place))
        for name in self._read_on_demand:
            self._skeleton.get_parameter(name)._is_hf_initialized = True
        for module in self._skeleton.modules():
            module._is_hf_initialized = not any(True for _ in module.buffers(recurse=False))
        self._skeleton.initialize_weights()

    def _tensor(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = attrgetter(name)(self._skeleton)
        return tensor

    def _fill(self, names: list[str]) -> list[str]:
        """Read these tensors into the skeleton, unless they are read on demand. Return the names of those read."""
        filled = [name for name in names if name in self._blanks and name not in self._read_on_demand]
        for name in filled:
            dtype = self.dtype if name in self._narrow else self._blanks[name].dtype
            put(self._skeleton, name, self.parameters.read(name, self.device.place, dtype))
        return filled


def _narrow_linear(module: torch.nn.Linear, result_dtype: torch.dtype, inputs: torch.Tensor) -> torch.Tensor:
    result = torch.nn.functional.linear(inputs.to(module.weight.dtype), module.weight).to(result_dtype)
    return result if module.bias is None else result + module.bias


def _changed(items: Mapping[Any, Any], before: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in items.items() if before.get(key) is not value}


def _no_further_layer(number: int, _: object) -> NoReturn:
    raise RuntimeError(f"layer {number} has not been run")


@contextmanager
def named_errors(runnable: Runnable, *, has_run: bool = False) -> Iterator[None]:
    """If the model `has_run` before, it is not to blame, and the work so far is worth keeping."""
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
        if has_run:
            raise StorageError(
                f"the layer pass has stopped ({type(error).__name__}: {reason:.300}). Run it again to continue."
            ) from error
        failure = f"cannot run {runnable.origin.folder} ({type(error).__name__}: {reason:.300})"
        if runnable.family.own_model:
            raise InputError(f"moe2gguf's own layers {failure}. Convert it, and use llama.cpp's tools.") from error
        advice = "Check that it loads this model, or upgrade it"
        raise InputError(f"transformers {transformers.__version__} {failure}. {advice}.") from error
