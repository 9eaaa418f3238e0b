"""The frame of a model, as the layer pass expects it, and MLPs, routers and experts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from arch.base.config import DecoderConfig

GgufKeys = Mapping[str, Any]  # without the architecture's prefix
Activation = Callable[[Tensor, Tensor], Tensor]  # of the gate and the up projection


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate) * up


class Constant(nn.Module):
    """Numbers that no checkpoint holds. They reach the device when the model's `initialize_weights` is called."""

    values: Tensor

    def __init__(self, numbers: Sequence[float], dtype: torch.dtype) -> None:
        super().__init__()
        self.numbers = numbers
        self.register_buffer("values", torch.empty(len(numbers), dtype=dtype), persistent=False)


class Result(NamedTuple):
    logits: Tensor


class Decoder(nn.Module):
    """It takes ids of [chunks, tokens] through the embedding, the layers and the norm."""

    def __init__(self, config: DecoderConfig, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(layers)
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.embed_tokens(ids)
        for layer in self.layers:
            hidden = layer(hidden)
        result: Tensor = self.norm(hidden)
        return result


class CausalModel(nn.Module):
    """A decoder and its head, with those methods of a transformers model that the layer pass calls."""

    def __init__(self, decoder: Decoder, *, is_tied: bool = False) -> None:
        super().__init__()
        self.model = decoder
        self.lm_head = linear(decoder.embed_tokens.embedding_dim, decoder.embed_tokens.num_embeddings)
        if is_tied:
            self.lm_head.weight = decoder.embed_tokens.weight

    def forward(self, ids: Tensor, use_cache: bool = False) -> Result:
        return Result(self.lm_head(self.model(ids)))

    def get_input_embeddings(self) -> nn.Embedding:
        return self.model.embed_tokens

    def get_output_embeddings(self) -> nn.Linear:
        return self.lm_head

    def initialize_weights(self) -> None:
        for module in self.modules():
            if isinstance(module, Constant):
                module.values.copy_(torch.tensor(module.numbers, dtype=module.values.dtype))


class Mlp(nn.Module):
    def __init__(self, hidden: int, width: int, activation: Activation) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = linear(hidden, width), linear(hidden, width)
        self.down_proj = linear(width, hidden)
        self._activation = activation

    def forward(self, hidden: Tensor) -> Tensor:
        result: Tensor = self.down_proj(self._activation(self.gate_proj(hidden), self.up_proj(hidden)))
        return result


class Experts(nn.Module):
    """Routed experts, in transformers' common form."""

    has_gate, has_bias, is_transposed = True, False, False

    def __init__(self, count: int, hidden: int, width: int, activation: Activation) -> None:
        super().__init__()
        self.num_experts, self._activation = count, activation
        self.gate_up_proj, self.down_proj = parameter(count, 2 * width, hidden), parameter(count, hidden, width)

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
        score: Callable[[Tensor], Tensor],
        *,
        normalise: bool,
        scale: float,
        groups: tuple[int, int] = (1, 1),  # how many groups of experts there are, and how many a token may use
    ) -> None:
        super().__init__()
        self.weight, self.e_score_correction_bias = parameter(count, hidden), parameter(count)
        self._used, self._score, self._normalise, self._scale, self._groups = used, score, normalise, scale, groups

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights."""
        scores = self._score(hidden @ self.weight.T)
        chosen = self._within_best_groups(scores + self.e_score_correction_bias).topk(self._used).indices
        weights = scores.gather(-1, chosen)
        if self._normalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * self._scale

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        """A group is as good as its two best experts."""
        groups, used = self._groups
        if used == groups:
            return scores
        by_group: Tensor = scores.unflatten(-1, (groups, -1))
        merits = by_group.topk(2).values.sum(-1)
        return by_group.masked_fill(~marked(merits.topk(used).indices, groups)[..., None], -inf).flatten(-2)


def marked(indices: Tensor, count: int) -> Tensor:
    """`count` truth values in place of each row of indices, which are true at those."""
    return indices.new_zeros(*indices.shape[:-1], count, dtype=torch.bool).scatter_(-1, indices.long(), True)
