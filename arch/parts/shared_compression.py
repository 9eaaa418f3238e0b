"""DeepSeek V4.1's attention: a few layers compress tokens or pick among them, and the following layers reuse that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from arch.base.config import MAX_LAYERS, Count, aliased, unsupported
from arch.base.output import Int32, Metadata, Output, Remark, Role
from arch.base.scope import Scope
from arch.parts.compressed_attention import SharedHeadAttention, SharedHeadConfig


class SharedCompressionConfig(SharedHeadConfig):
    compress_ratios: list[Literal[0, 1, 2]]
    # The second names are those of the publisher's inference/config.json.
    kv_source_layer_ids: list[Count] = aliased(..., "kv_source_layer_ids", "kv_source_layers")
    index_source_layer_ids: list[Count] = aliased(..., "index_source_layer_ids", "index_source_layers")
    # This layer picks blocks of tokens, and later indexers look only within those. A negative number means none.
    candidate_source_layer_id: Annotated[int, Field(le=MAX_LAYERS)] = aliased(
        -1, "candidate_source_layer_id", "candidate_source_layer"
    )
    candidate_topk_blocks: Count = 0
    candidate_block_size: Count = 0

    @property
    def ratios(self) -> Sequence[int]:
        return self.per_layer("compress_ratios", self.compress_ratios)

    @property
    def compressing_layers(self) -> list[int]:
        return [index for index in range(self.num_hidden_layers) if index in self.kv_source_layer_ids]

    @property
    def indexing_layers(self) -> list[int]:
        return [index for index in range(self.num_hidden_layers) if index in self.index_source_layer_ids]

    @property
    def restricted_layers(self) -> list[int]:
        """The layers whose indexers look only at the candidates."""
        return [index for index in self.indexing_layers if 0 <= self.candidate_source_layer_id < index]


@dataclass(frozen=True)
class SharedCompression(SharedHeadAttention):
    config: SharedCompressionConfig
    rotary_size: int

    adapted = (*SharedHeadAttention.adapted, "indexer.attn_k")
    replacements = {
        **SharedHeadAttention.replacements,
        "indexer.attn_k": "attn.indexer.wk",
        "indexer.k_norm": "attn.indexer.k_norm",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.config.index_head_dim < self.rotary_size:
            raise unsupported("index_head_dim", self.config.index_head_dim, "it is less than qk_rope_head_dim")
        self._check_sources()
        if self.config.restricted_layers:
            self._check_candidates()

    def _check_sources(self) -> None:
        config, ratios = self.config, self.config.ratios
        compressing, indexing = config.compressing_layers, config.indexing_layers
        if not compressing:
            reason = "llama.cpp needs one within num_hidden_layers"
            raise unsupported("kv_source_layer_ids", config.kv_source_layer_ids, reason)
        if not set(compressing).issubset(indexing):
            reason = "llama.cpp needs it to hold all of kv_source_layer_ids"
            raise unsupported("index_source_layer_ids", config.index_source_layer_ids, reason)
        if idle := [index for index in indexing if not ratios[index]]:
            reason = f"layer {idle[0]} has ratio 0, but is in kv_source_layer_ids or index_source_layer_ids"
            raise unsupported("compress_ratios", ratios, reason)
        shared_ratio = None
        for index, ratio in enumerate(ratios):
            if index in compressing:
                shared_ratio = ratio
            elif ratio not in (0, shared_ratio):
                reason = f"layer {index} does not have the ratio of the last of kv_source_layer_ids before it"
                raise unsupported("compress_ratios", ratios, reason)

    def _check_candidates(self) -> None:
        config, source = self.config, self.config.candidate_source_layer_id
        if source not in config.indexing_layers:
            raise unsupported("candidate_source_layer_id", source, "it is not in index_source_layer_ids")
        if any(config.ratios[index] != config.ratios[source] for index in config.restricted_layers):
            reason = "later indexers have other compress_ratios than this layer"
            raise unsupported("candidate_source_layer_id", source, reason)
        for key in ("candidate_topk_blocks", "candidate_block_size"):
            if not getattr(config, key):
                raise unsupported(key, 0, "candidate_source_layer_id needs at least 1")

    def metadata(self) -> Metadata:
        config = self.config
        keys = super().metadata() | {
            "attention.kv_source_layers": config.compressing_layers,
            "attention.indexer.source_layers": config.indexing_layers,
        }
        if config.restricted_layers:
            keys["attention.indexer.candidate_source_layer"] = Int32(config.candidate_source_layer_id)
            keys["attention.indexer.candidate_top_k_blocks"] = config.candidate_topk_blocks
            keys["attention.indexer.candidate_block_size"] = config.candidate_block_size
        return keys

    def remarks(self) -> Iterator[Remark]:
        config = self.config
        fewest = (config.candidate_topk_blocks - 1) * config.candidate_block_size + 1  # the newest block may hold one
        if config.restricted_layers and fewest < config.index_topk:
            yield Remark(
                f"candidate_topk_blocks and candidate_block_size can leave fewer tokens than index_topk "
                f"({config.index_topk}); llama.cpp and the publisher's code then each pick the rest arbitrarily"
            )

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        config = self.config
        hidden, size = config.hidden_size, config.head_dim
        yield from super().layer_tensors(layer, index)
        if index in config.kv_source_layer_ids:
            yield layer.copy("attn_compressor_kv.weight", Role.ATTENTION, size, hidden)
            if config.ratios[index] > 1:
                yield layer.copy("attn_compressor_gate.weight", Role.ATTENTION, size, hidden)
            yield layer.copy("attn_compressor_norm.weight", Role.NORM, size)
            yield layer.copy("indexer.attn_k.weight", Role.ATTENTION, config.index_head_dim, size)
            yield layer.copy("indexer.k_norm.weight", Role.NORM, config.index_head_dim)
        if index in config.index_source_layer_ids:
            yield from self._indexer_queries(layer)
