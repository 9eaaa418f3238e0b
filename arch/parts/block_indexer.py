"""Qwen4's indexer, which picks blocks of tokens for attention by the mean of their keys."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Literal

from arch.base.component import Part
from arch.base.config import DecoderConfig, Heads, Positions, Width, unsupported
from arch.base.output import Metadata, Output, Role
from arch.base.scope import Scope
from arch.parts.indexer import check_blocks, indexer_keys


class BlockIndexerConfig(DecoderConfig):
    indexer_n_heads: Heads = 4
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: Width = 256
    indexer_budget: Positions = 2048
    indexer_compress_ratio: Width = 4


@dataclass(frozen=True)
class BlockIndexer(Part):
    config: BlockIndexerConfig
    rotary_size: int
    layers: Container[int]

    adapted = ("indexer.q_proj", "indexer.k_proj")
    replacements = {
        "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
        "indexer.q_norm": "self_attn.indexer.q_layernorm",
        "indexer.k_norm": "self_attn.indexer.k_layernorm",
    }

    def __post_init__(self) -> None:
        config = self.config
        check_blocks("indexer_compress_ratio", config.indexer_compress_ratio, config.indexer_budget)
        if config.indexer_head_dim < self.rotary_size:
            reason = f"head_dim and partial_rotary_factor rotate {self.rotary_size} dimensions of it"
            raise unsupported("indexer_head_dim", config.indexer_head_dim, reason)

    def metadata(self) -> Metadata:
        config = self.config
        keys = indexer_keys(config.indexer_n_heads, config.indexer_head_dim, config.indexer_budget)
        return keys | self._ratios(config.num_hidden_layers)

    def mtp_metadata(self) -> Metadata:
        return self._ratios(self.config.num_hidden_layers + 1)

    def _ratios(self, count: int) -> Metadata:
        ratio = self.config.indexer_compress_ratio
        return {"attention.compress_ratios": [ratio if index in self.layers else 0 for index in range(count)]}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index not in self.layers:
            return
        size = self.config.indexer_head_dim
        width = self.config.indexer_n_heads * size
        fused = layer.source("indexer.qk_proj.weight", width + size, self.config.hidden_size)
        yield layer.output("indexer.q_proj.weight", Role.ATTENTION, fused.slice(0, 0, width))
        yield layer.output("indexer.k_proj.weight", Role.ATTENTION, fused.slice(0, width, width + size))
        yield layer.copy("indexer.q_norm.weight", Role.NORM, size)
        yield layer.copy("indexer.k_norm.weight", Role.NORM, size)
