"""Softmax attention and indexers. Both go by blocks of queries, so that memory grows linearly with the context.

The blocks' results go into one tensor that is allocated beforehand. Small results in a list would lie between the
large temporaries, and fragment the heap.
"""

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

QUERIES_AT_ONCE = 256
# How many scores an indexer computes at once.
_INDEX_SCORES_ON_A_CPU = 2**22
_INDEX_SCORES_ON_ACCELERATORS = 2**28
_LEAST_QUERIES = 16  # with fewer at once, reading the keys would take most of the time


def query_blocks(length: int, height: int | None = None) -> Iterator[slice]:
    height = min(height or length, QUERIES_AT_ONCE)
    return (slice(start, min(start + height, length)) for start in range(0, length, height))


def positions(tokens: slice, like: Tensor) -> Tensor:
    return torch.arange(tokens.start, tokens.stop, device=like.device)


def causal_mask(queries: slice, count: int, like: Tensor, ratio: int = 1) -> Tensor:
    """[queries, count]: whether a query may see a key, where each key stands for `ratio` tokens."""
    return positions(slice(0, count), like) < (positions(queries, like)[:, None] + 1) // ratio


def window_mask(queries: slice, window: int, like: Tensor) -> tuple[slice, Tensor]:
    """The keys within the window of any of these queries, and which of those each may see, as [queries, keys]."""
    keys = slice(max(0, queries.start - window + 1), queries.stop)
    distances = positions(queries, like)[:, None] - positions(keys, like)
    return keys, (distances >= 0) & (distances < window)


def contiguous_by_head(heads: Tensor) -> Tensor:
    """The same [chunks, tokens, heads, size], laid out head by head so that no block of queries has to copy it."""
    return heads.transpose(1, 2).contiguous().transpose(1, 2)


class Attend(nn.Module):
    """Softmax attention. It goes through transformers' table of attention functions, where the layer pass hooks in."""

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
    """Each block of queries, with the scores of DSA's indexer as [chunks, queries, keys], up to a constant factor.

    `queries` are [chunks, tokens, heads, size], `keys` [chunks, keys, size] and `weights` [chunks, tokens, heads].
    A key that a query may not see scores -inf.
    """
    chunks, length, heads, _ = queries.shape
    count = keys.shape[1]
    most = _INDEX_SCORES_ON_A_CPU if queries.is_cpu else _INDEX_SCORES_ON_ACCELERATORS
    scores_per_query = chunks * heads * max(count, 1)
    for block in query_blocks(length, max(_LEAST_QUERIES, most // scores_per_query)):
        earlier = keys[:, : block.stop // ratio]
        by_head = torch.einsum("cqhs,cks->cqhk", queries[:, block], earlier).relu_()
        scores = torch.einsum("cqh,cqhk->cqk", weights[:, block], by_head)
        scores = nn.functional.pad(scores, (0, count - earlier.shape[1]))
        yield block, scores.masked_fill_(~causal_mask(block, count, keys, ratio), -inf)


def empty_indices(hidden: Tensor, count: int) -> Tensor:
    """An empty tensor for `count` indices for each token. They take 32 bits, since layers may hand them on."""
    return hidden.new_empty(*hidden.shape[:2], count, dtype=torch.int32)


def store_top_k(scores: Tensor, indices: Tensor) -> None:
    """Fill each row of `indices` with the positions of the highest scores."""
    indices.copy_(scores.topk(indices.shape[-1], sorted=False).indices)
