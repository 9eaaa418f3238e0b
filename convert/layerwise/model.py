"""A model that holds the weights of one layer at a time, and runs transformers' own `forward` around that layer.

To run a later layer, `forward` starts from the beginning. The layers before it then compute nothing, and return the
state that the last of them left.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from greenlet import getcurrent

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.base.output import Output, Role
from convert.arrays import Array
from convert.layerwise.attention import attention_in_blocks
from convert.layerwise.collector import Observer
from convert.layerwise.experts import Experts
from convert.layerwise.parameters import Head, Parameters, look_up_on_demand, names_under, put
from convert.layerwise.skeleton import build_skeleton
from convert.model.model import Model

# What a layer returned for one chunk, and what the layers have put into the dictionaries that they are handed.
State = tuple[Any, dict[str, dict[Any, Any]]]
History = Mapping[int, State]  # by the number of the step; the last step is always there


class _LayerReached(Exception):
    """Ends `forward` once the layer in question is dealt with."""


@dataclass
class _Run:
    """One chunk's way through `forward`."""

    history: History
    at_next_layer: Callable[[int, Callable[[], State]], None]  # it gets the layer's number, and a call that runs it
    calls: int = 0


class StreamedModel:
    def __init__(
        self,
        family: Family[DecoderConfig],
        config: Mapping[str, Any],
        model: Model,
        device: torch.device,
        pool: Executor,
    ) -> None:
        self.device = device
        self._skeleton = skeleton = build_skeleton(family, config)
        self.parameters = Parameters(skeleton, family, model, pool)
        self._blanks = dict(skeleton.named_parameters(remove_duplicate=False))
        self._runs: dict[object, _Run] = {}
        self._of_tables = Observer()
        self._layers_path = self._find_layers()
        self._layers = skeleton.get_submodule(self._layers_path)
        for number, layer in enumerate(self._layers):
            layer.forward = partial(self._call_layer, number, layer.forward)
        self._read_on_demand: set[str] = set()
        self._head = self._stream_tables()
        self._stream_experts()
        self._fill_buffers()
        self.names_outside_layers = sorted(self.parameters.recipes.keys() - set(self.names_in(None)))
        self._always_held = self._fill(self.names_outside_layers)

    def names_in(self, layer: int | None) -> list[str]:
        """Of the parameters of one layer, or of all layers."""
        path = self._layers_path if layer is None else f"{self._layers_path}.{layer}"
        return names_under(path, self.parameters.recipes)

    def layer_checksum(self, layer: int) -> str:
        return self.parameters.checksum(self.names_in(layer))

    def keeps_input(self, layer: int) -> bool:
        """Whether later layers attend to the state that enters this one."""
        return bool(getattr(self._layers[layer], "is_block_boundary", False))

    def next_layer(self, ids: Array, history: History) -> int | None:
        """The layer that follows these steps. Some models run a layer more than once."""
        found = []
        self._head.positions = slice(0)
        self._forward(ids, _Run(history, lambda number, _: found.append(number)))
        return found[0] if found else None

    @contextmanager
    def holding(self, layer: int, observer: Observer) -> Iterator[None]:
        names = self._fill(self.names_in(layer))
        try:
            with observer.observing(self._outputs_of(layer)):
                for name in names:
                    observer.watch(name, self._skeleton.get_parameter(name))
                yield
        finally:
            for name in names:
                put(self._skeleton, name, self._blanks[name])

    @contextmanager
    def differentiating(self, observer: Observer) -> Iterator[None]:
        """Until the block ends, autograd is on, and the observer learns of what lies outside the layers."""
        self._of_tables = observer
        for name in self._always_held:
            observer.watch(name, self._skeleton.get_parameter(name))
        try:
            with torch.enable_grad(), attention_in_blocks(observer):
                yield
        finally:
            self._of_tables = Observer()
            for name in self._always_held:
                put(self._skeleton, name, self._skeleton.get_parameter(name).detach())

    def run_layer(self, ids: Array, history: History, keep: Callable[[State], None]) -> None:
        """Run the layer that is held. It belongs in `run_together`."""
        self._forward(ids, _Run(history, lambda _, run: keep(run())))

    def logits(self, ids: Array, history: History, positions: slice) -> Array:
        """`history` ends with the last layer."""
        return self.logits_tensor(ids, history, positions).cpu().numpy()

    def logits_tensor(self, ids: Array, history: History, positions: slice) -> torch.Tensor:
        self._head.positions = positions
        values: torch.Tensor = self._forward(ids, _Run(history, _no_further_layer)).logits[0]
        return values

    @property
    def head_name(self) -> str:
        return self._head.name

    @property
    def vocabulary_size(self) -> int:
        return self.parameters.recipes[self.head_name].shape[0]

    def _forward(self, ids: Array, run: _Run) -> Any:
        self._runs[getcurrent()] = run
        try:
            with suppress(_LayerReached):
                return self._skeleton(torch.tensor(ids[None], dtype=torch.long, device=self.device), use_cache=False)
        finally:
            del self._runs[getcurrent()]

    def _call_layer(self, number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        run = self._runs[getcurrent()]
        step, last = run.calls, max(run.history, default=-1)
        run.calls += 1
        if step <= last:
            return run.history.get(step, run.history[last])[0]

        def compute() -> State:
            shared = {name: value for name, value in kwargs.items() if isinstance(value, MutableMapping)}
            handed_in = {name: dict(value) for name, value in shared.items()}
            for name, items in run.history[last][1].items() if run.history else ():
                shared.get(name, {}).update(items)
            output = forward(*args, **kwargs)
            return output, {name: _changed(value, handed_in[name]) for name, value in shared.items()}

        run.at_next_layer(number, compute)
        raise _LayerReached

    def _find_layers(self) -> str:
        lists = [path for path, module in self._skeleton.named_modules() if isinstance(module, torch.nn.ModuleList)]
        return str(max(lists, key=lambda path: len(names_under(path, self.parameters.recipes))))

    def _outputs_of(self, layer: int) -> list[Output]:
        return [output for output in self.parameters.outputs if output.name.startswith(f"blk.{layer}.")]

    def _stream_tables(self) -> Head:
        linear = self._skeleton.get_output_embeddings()
        for path, module in self._skeleton.named_modules():
            name = f"{path}.weight"
            if module is linear:
                head = Head(linear, name, self.parameters, self.device, lambda: self._of_tables)
            elif isinstance(module, torch.nn.Embedding) and name in self.parameters.recipes:
                look_up_on_demand(module, name, self.parameters, self.device, lambda: self._of_tables)
            else:
                continue
            self._read_on_demand.add(name)
        return head

    def _stream_experts(self) -> None:
        stacks = [output.repacker for output in self.parameters.outputs if output.role is Role.EXPERT_DOWN]
        for name in (self.parameters.name_of[stack.sources()[0].name] for stack in stacks):
            block, found, _ = name.rpartition(".experts.")
            if found:
                self._read_on_demand.update(Experts(self._skeleton, f"{block}.experts", self.parameters).stacks)

    def _fill_buffers(self) -> None:
        """As in transformers' own loading, `_init_weights` computes those that no checkpoint holds, such as RoPE's."""
        for name, blank in list(self._skeleton.named_buffers(remove_duplicate=False)):
            if name in self.parameters.recipes:
                values = self.parameters.read(name, blank, self.device)
                values._is_hf_initialized = True  # type: ignore[attr-defined]
            else:
                values = torch.empty_like(blank, device=self.device)
            put(self._skeleton, name, values)
        for name in self._read_on_demand:
            self._skeleton.get_parameter(name)._is_hf_initialized = True
        for module in self._skeleton.modules():
            module._is_hf_initialized = not any(True for _ in module.buffers(recurse=False))
        self._skeleton.initialize_weights()

    def _fill(self, names: list[str]) -> list[str]:
        """Return those that it has filled."""
        filled = [name for name in names if name in self._blanks and name not in self._read_on_demand]
        for name in filled:
            put(self._skeleton, name, self.parameters.read(name, self._blanks[name], self.device))
        return filled


def _changed(items: Mapping[Any, Any], before: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in items.items() if before.get(key) is not value}


def _no_further_layer(number: int, _: object) -> NoReturn:
    raise RuntimeError(f"layer {number} has not been run")
