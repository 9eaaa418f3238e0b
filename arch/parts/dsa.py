"""DeepSeek sparse attention (DSA): a lightning indexer picks the top-k tokens that MLA attends to.

In llama.cpp, see `llama_kv_cache_dsa` and `ggml_lightning_indexer`.
"""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field

from arch.base.component import Part
from arch.base.config import Count, Heads, Positions, Width, unsupported
from arch.base.output import Metadata, Output, Role
from arch.base.scope import Scope
from arch.parts.layers import EVERY_LAYER, layers_of
from arch.parts.mla import MlaConfig
from arch.repack import zeros

_SMALLEST_HADAMARD = 64
_IndexerTypes = list[Literal["full", "shared"]]
# In layer_types, under transformers' name and the publishers'.
IndexedLayer = Literal["indexed_attention", "deepseek_sparse_attention", "minimax_m3_sparse"]


def indexer_keys(heads: int, size: int, picked: int) -> Metadata:
    return {
        "attention.indexer.head_count": heads,
        "attention.indexer.key_length": size,
        "attention.indexer.top_k": picked,
    }


class DsaConfig(MlaConfig):
    index_topk: Positions = 2048
    index_head_dim: Width = 128
    index_n_heads: Heads = 64


def check_hadamard_size(config: DsaConfig, rotary_size: int) -> None:
    """The runtime mixes the keys of an indexer with one Hadamard matrix."""
    size = config.index_head_dim
    if size < max(_SMALLEST_HADAMARD, rotary_size) or size.bit_count() != 1:
        reason = f"llama.cpp needs a power of two, no less than {_SMALLEST_HADAMARD} or qk_rope_head_dim"
        raise unsupported("index_head_dim", size, reason)


def check_blocks(key: str, size: int, picked: int) -> None:
    """Refuse a block size that llama.cpp cannot run, for an indexer that picks whole blocks of tokens."""
    if size < 2 or picked % size:
        raise unsupported(key, size, f"llama.cpp needs blocks of two or more that divide the {picked} tokens picked")


@dataclass(frozen=True)
class DsaIndexer(Part):
    """DeepSeek V3.2's indexer, which scores every token."""

    config: DsaConfig
    layers: Container[int] = EVERY_LAYER

    replacements = {
        "indexer.attn_q_b": "self_attn.indexer.wq_b",
        "indexer.attn_k": "self_attn.indexer.wk",
        "indexer.k_norm": "self_attn.indexer.k_norm",
        "indexer.proj": "self_attn.indexer.weights_proj",
    }

    def __post_init__(self) -> None:
        if not self._query_inputs:
            raise unsupported("q_lora_rank", self.config.q_lora_rank, "the indexer reads the query LoRA")
        self._check_sizes()

    @property
    def _query_inputs(self) -> int:
        return self.config.q_lora_rank or 0

    def _check_sizes(self) -> None:
        check_hadamard_size(self.config, self.config.qk_rope_head_dim)

    def metadata(self) -> Metadata:
        return indexer_keys(self.config.index_n_heads, self.config.index_head_dim, self.config.index_topk)

    def mtp_settings(self) -> Mapping[str, object]:
        return {"index_topk": self._picked_in_mtp_layer()}

    def _picked_in_mtp_layer(self) -> int:
        return self.config.max_position_embeddings  # llama.cpp's draft runs no indexer, so it attends to all tokens

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index in self.layers:
            yield from self._tensors(layer)

    def _tensors(self, layer: Scope) -> Iterator[Output]:
        config = self.config
        hidden, heads, size = config.hidden_size, config.index_n_heads, config.index_head_dim
        yield layer.copy("indexer.attn_q_b.weight", Role.ATTENTION, heads * size, self._query_inputs)
        yield layer.copy("indexer.attn_k.weight", Role.ATTENTION, size, hidden)
        yield layer.copy("indexer.k_norm.weight", Role.NORM, size)
        yield layer.copy("indexer.k_norm.bias", Role.BIAS, size)
        yield layer.copy("indexer.proj.weight", Role.ROUTER, heads, hidden)


class SharedDsaConfig(DsaConfig):
    # Three ways to say which layers have an indexer, in order of precedence.
    indexer_types: _IndexerTypes | None = None
    index_topk_pattern: Annotated[str, Field(pattern="^[FS]*$")] | _IndexerTypes | None = None
    index_topk_freq: Count = 1
    index_skip_topk_offset: Count = 2

    @cached_property
    def layers_without_indexer(self) -> list[int]:
        return layers_of("shared", self.per_layer(*self.indexer_kinds()))

    def indexer_kinds(self) -> tuple[str, Sequence[str]]:
        """The key that decides them, and the kind of each layer."""
        if self.indexer_types is not None:
            return "indexer_types", self.indexer_types
        if (pattern := self.index_topk_pattern) is not None:
            return "index_topk_pattern", [{"F": "full", "S": "shared"}.get(kind, kind) for kind in pattern]
        # The first layers each have an indexer, and after them one in every `period` has.
        period = self.index_topk_freq or 1
        steps = (max(index - self.index_skip_topk_offset + 1, 0) for index in range(self.num_hidden_layers))
        return "index_skip_topk_offset", ["shared" if step % period else "full" for step in steps]


def unused_indexers(config: SharedDsaConfig, layer_prefix: str) -> dict[str, str]:
    """Rules for `Family.ignored` that leave out the indexers of layers which share another's."""
    prefixes = (layer_prefix.format(index) + "self_attn.indexer." for index in config.layers_without_indexer)
    return {re.escape(prefix) + ".*": "indexers of layers that share another's" for prefix in prefixes}


class SharedDsaIndexer(DsaIndexer):
    """GLM-5's indexer, in some of `layers`. Each of the others attends to the tokens that the last one picked."""

    config: SharedDsaConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        first_sparse = next(index for index in EVERY_LAYER if index in self.layers)
        if first_sparse in self.config.layers_without_indexer:
            key = self.config.indexer_kinds()[0]
            raise unsupported(key, getattr(self.config, key), "the first sparse layer has no indexer to share")

    def metadata(self) -> Metadata:
        # Left out, the runtime would guess them from the context length.
        has_own = [index not in self.config.layers_without_indexer for index in range(self.config.num_hidden_layers)]
        return super().metadata() | {"attention.indexer.types": has_own}

    def mtp_settings(self) -> Mapping[str, object]:
        kinds = self.config.per_layer(*self.config.indexer_kinds())
        return {**super().mtp_settings(), "indexer_types": [*kinds, "full"]}

    def mtp_fillers(self, layer: Scope) -> Iterator[Output]:
        return (replace(output, repacker=zeros(*output.repacker.shape)) for output in self._tensors(layer))

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index == self.config.num_hidden_layers:
            has_own = self._in_mtp_layer(layer)
        else:
            has_own = index not in self.config.layers_without_indexer
        if has_own:
            yield from super().layer_tensors(layer, index)

    def _in_mtp_layer(self, layer: Scope) -> bool:
        """Only the tensors tell whether the multi-token-prediction layer has an indexer."""
        return layer.has("indexer.attn_k.weight")
