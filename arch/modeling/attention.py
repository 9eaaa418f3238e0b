"""Softmax attention and indexers. Both go by blocks of queries, so that memory grows linearly with the context.

The blocks' results go into one tensor that is allocated beforehand. A list of small ones would lie between the large
passing ones, and keep the allocator from using their memory again.
"""

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

QUERIES_AT_ONCE = 256
_INDEX_SCORES_ON_A_CPU, _INDEX_SCORES_ON_ACCELERATORS = 2**22, 2**28  # at once
_LEAST_QUERIES = 16  # with fewer at once, reading the keys would take most of the time


def query_blocks(length: int, height: int | None = None) -> Iterator[slice]:
    height = min(height or length, QUERIES_AT_ONCE)
    return (slice(start, min(start + height, length)) for start in range(0, length, height))


def positions(tokens: slice, like: Tensor) -> Tensor:
    return torch.arange(tokens.start, tokens.stop, device=like.device)


def has_ended(queries: slice, count: int, like: Tensor, ratio: int = 1) -> Tensor:
    """[queries, count]: whether a query may see a key, where each key stands for `ratio` tokens."""
    return positions(slice(0, count), like) < (positions(queries, like)[:, None] + 1) // ratio


class Attend(nn.Module):
    """It goes through transformers' table of attention functions, where the layer pass sees the weights."""

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, is_visible: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        """All are [chunks, tokens, heads, size], as is the result, but `is_visible` is [chunks, queries, keys]."""
        attend = ALL_ATTENTION_FUNCTIONS.get("eager", eager_attention_forward)
        by_head = (each.transpose(1, 2) for each in (queries, keys, values))
        result: Tensor = attend(self, *by_head, is_visible[:, None], sinks)[0]
        return result


def eager_attention_forward(
    module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, is_visible: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Heads that share their keys are multiplied as one, which spares a copy of the keys for each."""
    chunks, heads, length, size = queries.shape
    scores = queries.reshape(chunks, keys.shape[1], -1, size) @ keys.mT
    scores = (scores.view(chunks, heads, length, -1).float() * size**-0.5).masked_fill_(~is_visible, -inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(heads, 1, 1).expand(chunks, heads, length, 1)], dim=-1)
    weights = scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype)
    result = weights.reshape(chunks, keys.shape[1], -1, keys.shape[2]) @ values
    return result.view(chunks, heads, length, -1).transpose(1, 2), weights


def index_scores(queries: Tensor, keys: Tensor, weights: Tensor, ratio: int = 1) -> Iterator[tuple[slice, Tensor]]:
    """DSA's, as [chunks, some queries, keys], up to a constant factor. A key that a query may not see has -inf.

    `queries` are [chunks, tokens, heads, size], `keys` [chunks, keys, size] and `weights` [chunks, tokens, heads].
    """
    chunks, length, heads, _ = queries.shape
    count = keys.shape[1]
    most = _INDEX_SCORES_ON_A_CPU if queries.is_cpu else _INDEX_SCORES_ON_ACCELERATORS
    for block in query_blocks(length, max(_LEAST_QUERIES, most // (chunks * heads * max(count, 1)))):
        earlier = keys[:, : block.stop // ratio]
        by_head = torch.einsum("cqhs,cks->cqhk", queries[:, block], earlier).relu_()
        scores = torch.einsum("cqh,cqhk->cqk", weights[:, block], by_head)
        scores = nn.functional.pad(scores, (0, count - earlier.shape[1]))
        yield block, scores.masked_fill_(~has_ended(block, count, keys, ratio), -inf)


def new_choices(hidden: Tensor, count: int) -> Tensor:
    """Room for so many indices for each token. They take 32 bits, since layers may hand them on."""
    return hidden.new_empty(*hidden.shape[:2], count, dtype=torch.int32)


def choose_best(scores: Tensor, choices: Tensor) -> None:
    choices.copy_(scores.topk(choices.shape[-1], sorted=False).indices)
