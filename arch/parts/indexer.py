"""The indexer of sparse attention, which picks the tokens that latent attention looks at."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from arch.config import Heads, Positions, Width, unsupported
from arch.family import Part
from arch.output import Metadata, Output, Role
from arch.parts.layers import EVERY_LAYER
from arch.parts.mla import LatentConfig
from arch.scope import Scope

# The runtime mixes the indexer's keys with one Hadamard matrix.
_SMALLEST_HEAD = 64


class IndexerConfig(LatentConfig):
    index_topk: Positions = 2048
    index_head_dim: Width = 128
    index_n_heads: Heads = 64


@dataclass(frozen=True)
class Indexer(Part):
    config: IndexerConfig
    layers: Container[int] = EVERY_LAYER

    replacements = {
        "indexer.attn_q_b": "self_attn.indexer.wq_b",
        "indexer.attn_k": "self_attn.indexer.wk",
        "indexer.k_norm": "self_attn.indexer.k_norm",
        "indexer.proj": "self_attn.indexer.weights_proj",
    }

    def __post_init__(self) -> None:
        config, size = self.config, self.config.index_head_dim
        if not config.q_lora_rank:
            raise unsupported("q_lora_rank", config.q_lora_rank, "the indexer reads the query LoRA")
        if size < max(_SMALLEST_HEAD, config.qk_rope_head_dim) or size.bit_count() != 1:
            reason = f"llama.cpp needs a power of two, no less than {_SMALLEST_HEAD} or qk_rope_head_dim"
            raise unsupported("index_head_dim", size, reason)

    def metadata(self) -> Metadata:
        return {
            "attention.indexer.head_count": self.config.index_n_heads,
            "attention.indexer.key_length": self.config.index_head_dim,
            "attention.indexer.top_k": self.config.index_topk,
        }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index not in self.layers:
            return
        config = self.config
        hidden, heads, size = config.hidden_size, config.index_n_heads, config.index_head_dim
        yield layer.copy("indexer.attn_q_b.weight", Role.ATTENTION, heads * size, config.q_lora_rank or 0)
        yield layer.copy("indexer.attn_k.weight", Role.ATTENTION, size, hidden)
        yield layer.copy("indexer.k_norm.weight", Role.NORM, size)
        yield layer.copy("indexer.k_norm.bias", Role.BIAS, size)
        yield layer.copy("indexer.proj.weight", Role.ROUTER, heads, hidden)


class SharedIndexer(Indexer):
    """An indexer in some layers. Each of the others attends to the tokens that the last one picked."""

    def metadata(self) -> Metadata:
        # Left out, the runtime would guess them from the context length.
        has_own = [index in self.layers for index in range(self.config.num_hidden_layers)]
        return super().metadata() | {"attention.indexer.types": has_own}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        # The config does not say whether a multi-token-prediction layer has one.
        if index < self.config.num_hidden_layers or layer.has("indexer.attn_k.weight"):
            yield from super().layer_tensors(layer, index)
