"""The frame of a model, as the layer pass expects it, and small helpers for its modules."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from arch.base.config import DecoderConfig

GgufKeys = Mapping[str, Any]  # without the architecture's prefix


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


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


def as_mask(indices: Tensor, count: int) -> Tensor:
    """For each row of indices, a row of `count` booleans that is true at those indices."""
    return indices.new_zeros(*indices.shape[:-1], count, dtype=torch.bool).scatter_(-1, indices.long(), True)
