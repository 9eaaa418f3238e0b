"""transformers' eager attention, in memory that grows with the context and not with its square."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from convert.layerwise.observer import Observer

SCORES_AT_ONCE = {"cpu": 2**22}
_SCORES_AT_ONCE_ON_ACCELERATORS = 2**28
_LEAST_QUERIES = 16  # with fewer at once, reading the keys would take most of the time
LARGEST_WHOLE_MASK = 2**22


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
    most_scores = SCORES_AT_ONCE.get(query.device.type, _SCORES_AT_ONCE_ON_ACCELERATORS)
    height = max(_LEAST_QUERIES, most_scores // (chunks * heads * key.shape[2]))
    # No query sees a later key, so those are left out, unless some keys are no tokens or stand in another tensor too.
    others = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor) and each.ndim > 2]
    is_causal = getattr(module, "is_causal", False) and key.shape[2] == length and len(others) == 1
    key, value, outputs = key.to(dtype), value.to(dtype), []
    for start in range(0, length, height):
        queries = range(start, min(start + height, length))
        keys = queries.stop if is_causal else key.shape[2]
        block = partial(_block_of, queries=queries, keys=keys if is_causal else None, length=length, dtype=dtype)
        output, weights = eager(
            module,
            query[:, :, start : queries.stop].to(dtype),
            key[:, :, :keys],
            value[:, :, :keys],
            *map(block, args),
            **{name: block(each) for name, each in kwargs.items()},
        )
        observer.see_attention(weights)
        outputs.append(output)
    return torch.cat(outputs, dim=1).to(query.dtype), None


def _block_of(argument: Any, queries: range, keys: int | None, length: int, dtype: torch.dtype) -> Any:
    """Masks and biases have a row for each query."""
    if isinstance(argument, _LazyMask):
        argument = argument.block(queries, keys)
    elif isinstance(argument, torch.Tensor) and argument.ndim == 4 and argument.shape[2] == length:
        argument = argument[:, :, queries.start : queries.stop, :keys]
    else:
        return argument
    return argument.clamp(min=torch.finfo(dtype).min).to(dtype) if argument.dtype == torch.float32 else argument


def _mask(**settings: Any) -> torch.Tensor:
    is_large = settings["q_length"] * settings["kv_length"] > LARGEST_WHOLE_MASK
    return _LazyMask(settings) if is_large else eager_mask(**settings)


class _LazyMask(torch.Tensor):
    """A mask that is computed block by block. Any other use of it computes all of it."""

    settings: dict[str, Any]

    def __new__(cls, settings: dict[str, Any]) -> "_LazyMask":
        shape = (settings["batch_size"], 1, settings["q_length"], settings["kv_length"])
        mask = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=settings["dtype"], device=settings["device"])
        mask.settings = settings
        return mask

    def block(self, queries: range, keys: int | None) -> torch.Tensor:
        part: dict[str, Any] = self.settings | {
            "q_length": len(queries),
            "kv_length": keys or self.settings["kv_length"],
        }
        part["q_offset"] += queries.start
        return eager_mask(**part)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda mask: eager_mask(**mask.settings), (args, kwargs or {}))
        return func(*args, **kwargs)
