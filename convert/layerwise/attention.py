"""transformers' eager attention, in memory that grows with the context and not with its square."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from convert.layerwise.collector import Observer

SCORES_AT_ONCE = 2**24


@contextmanager
def attention_in_blocks(observer: Observer) -> Iterator[None]:
    def attend(module: Any, query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[Any, None]:
        eager = sys.modules[type(module).__module__].eager_attention_forward
        _, heads, length, _ = query.shape
        step = max(1, SCORES_AT_ONCE // (heads * key.shape[-2]))
        outputs = []
        for start in range(0, length, step):

            def of_block(value: Any, rows: slice = slice(start, start + step)) -> Any:
                """Masks and biases have a row for each query."""
                has_rows = isinstance(value, torch.Tensor) and value.ndim == 4 and value.shape[2] == length
                return value[:, :, rows] if has_rows else value

            values, *masks = args
            named = {name: of_block(value) for name, value in kwargs.items()}
            output, weights = eager(module, of_block(query), key, values, *map(of_block, masks), **named)
            observer.see_attention(weights)
            outputs.append(output)
        return torch.cat(outputs, dim=1), None  # a paused layer would hold on to the weights

    ALL_ATTENTION_FUNCTIONS["eager"] = attend
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["eager"]
