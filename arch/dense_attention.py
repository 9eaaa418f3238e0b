"""Families with sparse attention, for runtimes that have no indexer."""

from collections.abc import Iterator, Mapping
from typing import cast

from arch.config import DecoderConfig
from arch.families.deepseek import DeepseekV3, DeepseekV3Config, DeepseekV32
from arch.family import Family
from arch.output import Remark


class _WithoutIndexer(DeepseekV3):
    """The same weights as `deepseek2`: every token attends to all before it."""

    unread_settings = DeepseekV32.unread_settings

    def __init__(self, sparse: Family[DecoderConfig]) -> None:
        super().__init__(cast(DeepseekV3Config, sparse.config))
        self._kept_tokens: int = vars(sparse.config)["index_topk"]
        self.config_remarks = sparse.config_remarks

    def remarks(self) -> Iterator[Remark]:
        kept = self._kept_tokens
        if kept < self.config.max_position_embeddings:
            yield Remark(f"this target runs no indexer, so the file is exact only up to index_topk ({kept}) tokens")

    def ignored(self) -> Mapping[str, str]:
        return {r".*\.self_attn\.indexer\..*": "indexers, which this target lacks"}


def without_indexer(family: Family[DecoderConfig]) -> Family[DecoderConfig]:
    return _WithoutIndexer(family)
