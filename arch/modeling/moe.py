"""Gated MLPs, and the router and experts of a mixture of experts (MoE)."""

from collections.abc import Callable
from functools import partial
from math import inf

import torch
from torch import Tensor, nn
from torch.nn import functional

from arch.modeling.common import as_mask, linear, parameter
from arch.parts.moe import DeepseekMoeConfig

Activation = Callable[[Tensor, Tensor], Tensor]  # of the gate and the up projection
Scoring = Callable[[Tensor], Tensor]  # of a router's logits

SCORING_FUNCTIONS: dict[str, Scoring] = {"sigmoid": torch.sigmoid, "softmax": partial(torch.softmax, dim=-1)}


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def clamped_swiglu(limit: float, gate: Tensor, up: Tensor) -> Tensor:
    return swiglu(gate.clamp(max=limit), up.clamp(-limit, limit))


class Mlp(nn.Module):
    def __init__(self, hidden: int, width: int, activation: Activation) -> None:
        super().__init__()
        self.gate_proj = linear(hidden, width)
        self.up_proj = linear(hidden, width)
        self.down_proj = linear(width, hidden)
        self._activation = activation

    def forward(self, hidden: Tensor) -> Tensor:
        result: Tensor = self.down_proj(self._activation(self.gate_proj(hidden), self.up_proj(hidden)))
        return result


class Experts(nn.Module):
    """Routed experts, in transformers' common form."""

    has_gate = True
    has_bias = False
    is_transposed = False

    def __init__(self, count: int, hidden: int, width: int, activation: Activation) -> None:
        super().__init__()
        self.num_experts = count
        self._activation = activation
        self.gate_up_proj = parameter(count, 2 * width, hidden)
        self.down_proj = parameter(count, hidden, width)

    def _apply_gate(self, gate_and_up: Tensor) -> Tensor:
        return self._activation(*gate_and_up.chunk(2, dim=-1))

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        raise NotImplementedError("the layer pass stands in for this, and runs one expert at a time")


class Router(nn.Module):
    """Its bias counts for the choice of experts, and not for their weights."""

    def __init__(
        self,
        hidden: int,
        count: int,
        used: int,
        score: Scoring,
        *,
        normalise: bool,
        scale: float,
        groups: tuple[int, int] = (1, 1),  # how many groups of experts there are, and how many a token may use
    ) -> None:
        super().__init__()
        self.weight = parameter(count, hidden)
        self.e_score_correction_bias = parameter(count)
        self._used = used
        self._score = score
        self._normalise = normalise
        self._scale = scale
        self._groups = groups

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights."""
        scores = self._score(hidden @ self.weight.T)
        chosen = self._within_best_groups(scores + self.e_score_correction_bias).topk(self._used).indices
        weights = scores.gather(-1, chosen)
        if self._normalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * self._scale

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        """The scores, with -inf outside the best groups. A group's score is the sum of its two highest."""
        groups, used = self._groups
        if used == groups:
            return scores
        by_group: Tensor = scores.unflatten(-1, (groups, -1))
        group_scores = by_group.topk(2).values.sum(-1)
        is_kept = as_mask(group_scores.topk(used).indices, groups)
        return by_group.masked_fill(~is_kept[..., None], -inf).flatten(-2)


class Moe(nn.Module):
    def __init__(self, router: nn.Module, experts: nn.Module, shared: nn.Module | None = None) -> None:
        super().__init__()
        self.gate = router
        self.experts = experts
        self.shared_experts = shared

    def forward(self, hidden: Tensor) -> Tensor:
        result: Tensor = self.experts(hidden, *self.gate(hidden))
        return result if self.shared_experts is None else result + self.shared_experts(hidden)


def deepseek_router(config: DeepseekMoeConfig, scoring: str) -> Router:
    """The router that DeepSeek V3's config keys describe."""
    return Router(
        config.hidden_size,
        config.n_routed_experts,
        config.num_experts_per_tok,
        SCORING_FUNCTIONS[scoring],
        normalise=config.normalises,
        scale=config.routed_scaling_factor,
        groups=config.groups,
    )


def deepseek_ffn(config: DeepseekMoeConfig, index: int) -> nn.Module:
    """The feed-forward block of this layer, as in DeepSeek V3: a dense MLP, or experts behind a sigmoid router."""
    hidden = config.hidden_size
    if index in config.dense_layers:
        return Mlp(hidden, config.dense_width, swiglu)
    experts = Experts(config.n_routed_experts, hidden, config.moe_intermediate_size, swiglu)
    shared = Mlp(hidden, config.shared_width, swiglu) if config.shared_width else None
    return Moe(deepseek_router(config, "sigmoid"), experts, shared)
