"""Which layers of a hybrid model have linear attention."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, Literal

from arch.base.config import DecoderConfig, Width, unsupported
from arch.parts.layers import all_but_every, layers_of

# Publishers and transformers each have their own name for attention behind an indexer.
_Kind = Literal[
    "linear_attention", "full_attention", "indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention"
]


class HybridConfig(DecoderConfig):
    layer_types: list[_Kind] | None = None
    linear_conv_kernel_dim: Width = 4

    pattern_key: ClassVar[str]  # what linear_by_default() reads

    @cached_property
    def linear_layers(self) -> Sequence[int]:
        if self.layer_types is None:
            key, linear = self.pattern_key, self.linear_by_default()
        else:
            key, linear = "layer_types", layers_of("linear_attention", self.per_layer("layer_types", self.layer_types))
        if len(set(linear)) in (0, self.num_hidden_layers):
            reason = (
                f"llama.cpp needs both linear and full attention within num_hidden_layers ({self.num_hidden_layers})"
            )
            raise unsupported(key, getattr(self, key), reason)
        return linear

    @abstractmethod
    def linear_by_default(self) -> Sequence[int]: ...

    def linear_between(self, interval: int) -> list[int]:
        """All layers but the last of each `interval`."""
        return all_but_every(interval, self.num_hidden_layers)
