"""A layer's routed experts. Each is read once, and runs on all the tokens of the text that chose it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from convert.layerwise.device import Device
from convert.layerwise.observer import Observer, RoutedTokens
from convert.layerwise.parameters import Parameters, names_under, put
from convert.layerwise.spill import Rows, Spill

Report = Callable[[float], None]  # the share of the work that is done


class Routing(NamedTuple):
    """What a layer hands to its experts, for one batch."""

    hidden: torch.Tensor  # [tokens, width]
    chosen: torch.Tensor  # [tokens, experts used]
    weights: torch.Tensor


class Routed:
    """The routing of the whole text, put together batch by batch."""

    def __init__(self, tokens: int, dtype: torch.dtype, spill: Spill) -> None:
        self.hidden = spill.rows(tokens, dtype)
        self._routings: list[tuple[torch.Tensor, torch.Tensor]] = []

    def put(self, tokens: slice, routing: Routing) -> None:
        self.hidden.put(tokens, routing.hidden)
        self._routings.append((routing.chosen.clone(), routing.weights.to(torch.float32, copy=True)))

    @cached_property
    def chosen(self) -> torch.Tensor:
        return torch.cat([chosen for chosen, _ in self._routings])

    @cached_property
    def weights(self) -> torch.Tensor:
        return torch.cat([weights for _, weights in self._routings])


class Experts:
    """Stands in for the `forward` of a module of experts, and lets `answer` say what they give."""

    def __init__(
        self, skeleton: Any, path: str, parameters: Parameters, answer: Callable[[Routing], torch.Tensor]
    ) -> None:
        self._skeleton, self._path, self._parameters, self._answer = skeleton, path, parameters, answer
        self._module = module = skeleton.get_submodule(path)
        self._forward, self._count = module.forward, int(module.num_experts)
        under = {name: skeleton.get_parameter(name) for name in names_under(path, parameters.repackers)}
        self.stacks = {name: parameter for name, parameter in under.items() if parameter.ndim > 1}
        self._takes_routing = len(inspect.signature(module.forward).parameters) > 1
        if self._takes_routing:
            module.forward = self
        else:
            block = skeleton.get_submodule(path.rpartition(".")[0])
            block.forward = partial(self._route_sparsely, block)

    def __call__(self, hidden: torch.Tensor, *routing: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        chosen, weights = (*routing, *named.values())
        flat = hidden.reshape(-1, hidden.shape[-1])
        output = self._answer(Routing(flat, chosen.reshape(len(flat), -1), weights.reshape(len(flat), -1)))
        return output.view_as(hidden)

    def _route_sparsely(self, block: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For a block that would send every token through every expert, scaled by a score that is mostly zero."""
        hidden = hidden.reshape(-1, hidden.shape[-1])
        scores, logits = block.router(hidden)
        weights, chosen = scores.topk(block.top_k)
        return self(hidden, chosen, weights) + block.shared_expert(hidden), logits

    def outputs(self, routed: Routed, device: Device, spill: Spill, observer: Observer, report: Report) -> Rows:
        """For each token, the weighted sum of what its experts give."""
        total = spill.rows(len(routed.chosen), torch.float32)
        starts = range(0, len(routed.chosen), device.batch_tokens)
        observer.begin_experts(routed.hidden.take(slice(start, start + starts.step)) for start in starts)
        for tokens, slots, _ in self._expert_batches(routed, device, observer, report):
            observer.routed = RoutedTokens(tokens, routed.weights[tokens, slots, None])
            total.add(tokens, self._run_one(routed.hidden.take(tokens), observer.routed.weights))
        observer.routed = None
        return total

    def gradients(
        self, routed: Routed, of_outputs: Rows, device: Device, spill: Spill, observer: Observer, report: Report
    ) -> tuple[Rows, torch.Tensor]:
        """The gradients of the hidden states and of the routing weights. The observer gets those of the experts."""
        of_hidden = spill.rows(len(routed.chosen), torch.float32)
        of_weights = torch.zeros_like(routed.weights)
        for tokens, slots, own in self._expert_batches(routed, device, Observer(), report):
            hidden, weights = routed.hidden.take(tokens), routed.weights[tokens, slots, None]
            with torch.enable_grad():
                inputs = [each.requires_grad_() for each in (hidden, weights, *own.values())]
                result = self._run_one(hidden, weights)
            hidden_gradient, weights_gradient, *own_gradients = torch.autograd.grad(
                result, inputs, of_outputs.take(tokens), materialize_grads=True
            )
            of_hidden.add(tokens, hidden_gradient)
            of_weights[tokens, slots] = weights_gradient[:, 0]
            for (name, values), gradient in zip(own.items(), own_gradients, strict=True):
                observer.see_gradient(name, values, gradient)
        return of_hidden, of_weights

    def _expert_batches(
        self, routed: Routed, device: Device, observer: Observer, report: Report
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, Mapping[str, torch.Tensor]]]:
        """Put each expert into the module in turn.

        For each batch of its tokens, yield those, which of each token's choices it is, and the expert's parameters.
        """
        flat, used = routed.chosen.flatten(), routed.chosen.shape[1]
        counts = torch.bincount(flat, minlength=self._count).tolist()
        choices = flat.argsort(stable=True).split(counts)
        numbers = [number for number in range(self._count) if counts[number]]  # a higher number means no expert
        loading = self._parameters.each_expert([*self.stacks], numbers, self._count, device.place, routed.hidden.dtype)
        try:
            for position, (number, parts) in enumerate(zip(numbers, loading, strict=True)):
                report(position / len(numbers))
                for name, values in parts.items():
                    put(self._skeleton, name, values)
                    observer.watch(name, values, number, self._count)
                own = {name: self._skeleton.get_parameter(name) for name in parts}
                for some in choices[number].split(device.batch_tokens):
                    yield some // used, some % used, own
        finally:
            for name, stack in self.stacks.items():
                put(self._skeleton, name, stack)

    def _run_one(self, hidden: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The expert that the module holds, as its number 0. The result is in F32."""
        module = self._module
        if hasattr(module, "has_gate"):
            # transformers' common form of experts. Its own loop would make the host wait for the device.
            inner = _linear(module, "gate_up_proj" if module.has_gate else "up_proj", hidden)
            activated = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
            result = _linear(module, "down_proj", activated)
            if getattr(module, "has_post_expert_norm", False):
                result = module._apply_post_expert_norm(result, 0)
            return torch.mul(result, weights)
        if self._takes_routing:
            result = self._forward(hidden, torch.zeros_like(weights, dtype=torch.long), weights.to(hidden.dtype))
        else:
            result = self._forward((hidden * weights).to(hidden.dtype))
        return torch.reshape(result, hidden.shape).float()


def _linear(module: Any, name: str, inputs: torch.Tensor) -> torch.Tensor:
    matrix = getattr(module, name).squeeze(0)
    result: torch.Tensor = inputs @ (matrix if module.is_transposed else matrix.T)
    return result + getattr(module, f"{name}_bias") if module.has_bias else result
