"""Experts whose router is a small MLP, which also sees the state of the router in the layer before."""

from collections.abc import Iterator
from dataclasses import dataclass

from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Scope
from arch.parts.experts import FusedExperts, expert_names
from arch.repack import Concat, Constant

_SKIP_BIAS = -1.0


@dataclass(frozen=True, kw_only=True)
class DeeplyRoutedExperts(FusedExperts):
    """The router has one choice more than there are experts, which is to skip them."""

    router_width: int

    adapted = (*FusedExperts.adapted, "ffn_router_fc1", "ffn_router_fc2", "ffn_router_out")
    scaled = ()
    replacements = {
        **expert_names("mlp"),
        "ffn_gate_inp": "mlp.gate.down_proj",
        "ffn_router_eda.weight": "mlp.gate.router_states_scale",
        "ffn_router_norm": "mlp.gate.router_mlp.norm",
        "ffn_router_fc1": "mlp.gate.router_mlp.fc1",
        "ffn_router_fc2": "mlp.gate.router_mlp.fc2",
        "ffn_router_out": "mlp.gate.router_mlp.out_proj",
        "exp_probs_b.bias": "mlp.gate.balancing_biases",
    }

    def metadata(self) -> Metadata:
        return super().metadata() | {"router_hidden_size": self.router_width}

    def remarks(self) -> Iterator[Remark]:
        yield Remark(
            f"the last of each layer's balancing_biases is written as {_SKIP_BIAS:g}, since transformers sets it to "
            "that as it loads",
            is_warning=False,
        )

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield from self._router(layer, index)
        yield from self._gate_and_up(layer)
        yield layer.output("ffn_down_exps.weight", Role.EXPERT_DOWN, self._projection(layer, "down"))

    def _router(self, layer: Scope, index: int) -> Iterator[Output]:
        width = self.router_width
        yield from layer.linear("ffn_gate_inp", Role.ROUTER, width, self.hidden, bias=True)
        if index > 0:
            yield layer.copy("ffn_router_eda.weight", Role.CONSTANT, width)
        yield layer.copy("ffn_router_norm.weight", Role.NORM, width)
        yield from layer.linear("ffn_router_fc1", Role.ROUTER, width, width, bias=True)
        yield from layer.linear("ffn_router_fc2", Role.ROUTER, width, width, bias=True)
        yield layer.copy("ffn_router_out.weight", Role.ROUTER, self.count + 1, width)
        of_experts = layer.source("exp_probs_b.bias", self.count + 1).slice(0, 0, self.count)
        yield layer.output("exp_probs_b.bias", Role.BIAS, Concat((of_experts, Constant((_SKIP_BIAS,)))))
