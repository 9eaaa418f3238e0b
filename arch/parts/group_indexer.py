"""MiniMax's indexer, which picks blocks of tokens for each group of query heads by their best key."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import ConfigDict, Field

from arch.base.component import Part
from arch.base.config import Count, DecoderConfig, Heads, Section, Width, differing_settings, unsupported
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Scope
from arch.parts.indexer import IndexedLayer, indexer_keys

# What transformers behaves by, without reading these keys of the publisher's section.
_UNREAD = {"use_sparse_attention": True, "sparse_score_type": "max", "sparse_init_block": 0}


class _PublishedSection(Section):
    """Its keys outrank those of transformers."""

    model_config = ConfigDict(extra="allow")

    sparse_num_index_heads: Heads | None = None
    sparse_index_dim: Width | None = None
    sparse_block_size: Width | None = None
    sparse_topk_blocks: Width | None = None
    sparse_local_block: Count | None = None
    sparse_attention_freq: list[bool] | None = None


class GroupIndexerConfig(DecoderConfig):
    index_n_heads: Heads = 4
    index_head_dim: Width = 128
    index_block_size: Width = 128
    index_topk_blocks: Width = 16
    index_local_blocks: Count = 1
    layer_types: list[Literal["full_attention", IndexedLayer]] | None = None
    sparse_attention_config: _PublishedSection = Field(default_factory=_PublishedSection)

    @property
    def has_indexer(self) -> Sequence[bool]:
        if self.layer_types is not None:
            return [kind != "full_attention" for kind in self.per_layer("layer_types", self.layer_types)]
        if (flags := self.sparse_attention_config.sparse_attention_freq) is not None:
            return self.per_layer("sparse_attention_config.sparse_attention_freq", flags)
        return [False] * self.num_hidden_layers


@dataclass(frozen=True)
class GroupIndexer(Part):
    config: GroupIndexerConfig
    rotary_size: int

    adapted = ("indexer.q_proj", "indexer.k_proj")
    replacements = {
        f"indexer.{name}": (f"self_attn.index_{name}", f"self_attn.indexer.{name}")
        for name in ("q_proj", "k_proj", "q_norm", "k_norm")
    }

    def __post_init__(self) -> None:
        if not any(self.config.has_indexer):
            return
        if self._heads != self.config.kv_heads:
            reason = f"llama.cpp needs one for each of the {self.config.kv_heads} num_key_value_heads"
            raise unsupported("index_n_heads / sparse_attention_config.sparse_num_index_heads", self._heads, reason)
        if self._size < self.rotary_size:
            reason = f"head_dim and partial_rotary_factor rotate {self.rotary_size} dimensions of it"
            raise unsupported("index_head_dim / sparse_attention_config.sparse_index_dim", self._size, reason)
        if self._local > self._picked:
            reason = f"only {self._picked} blocks are picked, and it is left open which of these"
            raise unsupported("index_local_blocks / sparse_attention_config.sparse_local_block", self._local, reason)

    @property
    def _heads(self) -> int:
        return self.config.sparse_attention_config.sparse_num_index_heads or self.config.index_n_heads

    @property
    def _size(self) -> int:
        return self.config.sparse_attention_config.sparse_index_dim or self.config.index_head_dim

    @property
    def _block(self) -> int:
        return self.config.sparse_attention_config.sparse_block_size or self.config.index_block_size

    @property
    def _picked(self) -> int:
        return self.config.sparse_attention_config.sparse_topk_blocks or self.config.index_topk_blocks

    @property
    def _local(self) -> int:
        """How many of the latest blocks are always picked."""
        published = self.config.sparse_attention_config.sparse_local_block
        return self.config.index_local_blocks if published is None else published

    def metadata(self) -> Metadata:
        return indexer_keys(self._heads, self._size, self._picked) | {
            "attention.indexer.block_size": self._block,
            "attention.indexer.local_blocks": self._local,
            "attention.indexer.types": list(self.config.has_indexer),
        }

    def remarks(self) -> Iterator[Remark]:
        if not any(self.config.has_indexer):
            return
        yield Remark(
            "llama.cpp runs this indexer only with flash attention, and not where several sequences share one cache: "
            f"run it with --flash-attn on --parallel 1, or it is exact only up to {self._picked * self._block} tokens "
            "(sparse_attention_config's sparse_topk_blocks times sparse_block_size)",
            is_warning=False,
            run_flags=("--flash-attn", "on", "--parallel", "1"),
        )
        for key, value in differing_settings(self.config.sparse_attention_config, _UNREAD):
            yield Remark(
                f"sparse_attention_config.{key} is {value!r:.60}, but transformers and llama.cpp behave as if it "
                f"were {_UNREAD[key]!r}"
            )

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if self.config.has_indexer[index]:
            hidden = self.config.hidden_size
            yield layer.copy("indexer.q_proj.weight", Role.ROUTER, self._heads * self._size, hidden)
            yield layer.copy("indexer.k_proj.weight", Role.ROUTER, self._size, hidden)
            yield layer.copy("indexer.q_norm.weight", Role.NORM, self._size)
            yield layer.copy("indexer.k_norm.weight", Role.NORM, self._size)
