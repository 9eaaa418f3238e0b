"""transformers' eager attention, in memory that grows with the context and not with its square."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from convert.layerwise.deferred import Deferred, Deferring, blocks_of_queries, rows_of
from convert.layerwise.observer import Observer

LARGEST_WHOLE_MASK = 2**20


def squares_deferred(length: int) -> AbstractContextManager[object]:
    """For a model's `forward`, which may form more over all queries and keys than attention's own scores."""
    return Deferring(length) if length**2 > LARGEST_WHOLE_MASK and not torch.is_grad_enabled() else nullcontext()


@contextmanager
def attention_in_blocks(observer: Observer, dtype: torch.dtype) -> Iterator[None]:
    ALL_ATTENTION_FUNCTIONS["eager"] = partial(_attend, observer, dtype)
    ALL_MASK_ATTENTION_FUNCTIONS._global_mapping["eager"] = _mask
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["eager"]
        ALL_MASK_ATTENTION_FUNCTIONS._global_mapping["eager"] = eager_mask


def _attend(
    observer: Observer,
    dtype: torch.dtype,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    eager = sys.modules[type(module).__module__].eager_attention_forward
    chunks, heads, length, _ = query.shape
    # No query sees a later key, so those are left out, unless some keys are no tokens or stand in another tensor too.
    others = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor) and each.ndim > 2]
    is_causal = getattr(module, "is_causal", False) and key.shape[2] == length and len(others) == 1
    if not getattr(module, "is_causal", False):  # such as attention over depth, which is part of the residual stream
        dtype = query.dtype
    key, value = key.to(dtype), value.to(dtype)
    # Small results that stayed between the blocks' large tensors would keep malloc from reusing those.
    outputs = query.new_empty(chunks, length, heads, value.shape[3])
    with torch._C.DisableTorchFunction():  # a block's scores are not to be deferred
        for queries in blocks_of_queries(length, chunks * heads * key.shape[2], query.device):
            keys = queries.stop if is_causal else key.shape[2]
            block = partial(_block_of, queries=queries, keys=keys if is_causal else None, length=length, dtype=dtype)
            output, weights = eager(
                module,
                query[:, :, queries].to(dtype),
                key[:, :, :keys],
                value[:, :, :keys],
                *map(block, args),
                **{name: block(each) for name, each in kwargs.items()},
            )
            observer.see_attention(weights)
            outputs[:, queries] = output
    return outputs, None


def _block_of(argument: Any, queries: slice, keys: int | None, length: int, dtype: torch.dtype) -> Any:
    """Masks and biases have a row for each query."""
    if not (isinstance(argument, torch.Tensor) and argument.ndim == 4 and argument.shape[2] == length):
        return argument
    block = rows_of(argument, -2, length)(queries)[..., :keys]
    return block.clamp(min=torch.finfo(dtype).min).to(dtype) if block.dtype == torch.float32 else block


def _mask(**settings: Any) -> torch.Tensor:
    def rows(queries: slice) -> torch.Tensor:
        part = {"q_length": queries.stop - queries.start, "q_offset": settings["q_offset"] + queries.start}
        return eager_mask(**settings | part)

    shape = (settings["batch_size"], 1, settings["q_length"], settings["kv_length"])
    if shape[2] * shape[3] <= LARGEST_WHOLE_MASK:
        return eager_mask(**settings)
    return Deferred(rows, shape, settings["dtype"], settings["device"])
