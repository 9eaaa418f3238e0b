"""DeepSeek V4.1's Engram: hashes of the last few tokens pick rows of huge tables, which a few layers add in.

The checkpoint holds none of the hashes' constants. They are derived here as the publisher's code derives them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import cast

import numpy as np
from gguf import Keys, TokenType

from arch.base.component import Part
from arch.base.config import Count, DecoderConfig, Heads, Positions, VocabularySize, Width, aliased, unsupported
from arch.base.output import Metadata, Output, Role, Uint64s
from arch.base.scope import Scope
from arch.errors import ArchError
from arch.parts.ngrams import LONGEST_NGRAM, MOST_HEADS, MOST_ROWS, TABLE, primes_from
from arch.parts.token_classes import token_classes
from arch.repack import Concat, Source

_SEED_PER_LAYER = 10007


class EngramConfig(DecoderConfig):
    engram_layer_ids: list[Count] = []
    engram_num_embeddings: list[Positions] = []  # the rows of each layer's table
    engram_max_ngram_size: Width = 4
    engram_n_heads: Heads = 8  # for each length of n-gram
    engram_head_dim: Width = 256
    engram_vocab_size: Positions = 16_000_000  # the fewest rows of a head
    engram_compressed_vocab_size: VocabularySize = 99092
    engram_pad_token_id: Count = aliased(2, "engram_pad_token_id", "engram_pad_id")


@dataclass(frozen=True)
class _Table:
    layer: int
    rows: int
    head_rows: list[int]


@dataclass(frozen=True)
class Engram(Part):
    """The config must have at least one Engram layer. llama.cpp takes all layers' tables as one."""

    config: EngramConfig
    streams: int

    adapted = ("engram_kv",)
    replacements = {
        "engram_table": "model.layers.{}.engram.embed",
        "engram_kv": "engram.wkv",
        "engram_query.weight": "engram.q_weight",
        "engram_key.weight": "engram.k_weight",
    }

    def __post_init__(self) -> None:
        config, layers = self.config, self.config.engram_layer_ids
        if len(set(layers)) != len(layers) or len(layers) != len(config.engram_num_embeddings):
            raise unsupported("engram_layer_ids", layers, "each of engram_num_embeddings needs a layer of its own")
        if not 2 <= config.engram_max_ngram_size <= LONGEST_NGRAM // len(layers):
            reason = f"llama.cpp needs 2 or more, and at most {LONGEST_NGRAM} for all of engram_layer_ids together"
            raise unsupported("engram_max_ngram_size", config.engram_max_ngram_size, reason)
        if self._heads * len(layers) > MOST_HEADS:
            reason = f"llama.cpp runs {MOST_HEADS} heads for all layers and lengths of n-gram together"
            raise unsupported("engram_n_heads", config.engram_n_heads, reason)
        if sum(config.engram_num_embeddings) > MOST_ROWS:
            reason = f"llama.cpp can index {MOST_ROWS:,} rows for all layers together"
            raise unsupported("engram_num_embeddings", config.engram_num_embeddings, reason)
        for table in self._tables:
            if table.rows < sum(table.head_rows):
                reason = f"engram_vocab_size and the heads need {sum(table.head_rows)} rows in layer {table.layer}"
                raise unsupported("engram_num_embeddings", config.engram_num_embeddings, reason)

    @property
    def _heads(self) -> int:
        return (self.config.engram_max_ngram_size - 1) * self.config.engram_n_heads

    @cached_property
    def _tables(self) -> list[_Table]:
        """The heads take consecutive primes in the config's order. llama.cpp needs the order of the layers."""
        config, heads = self.config, self._heads
        primes = primes_from(config.engram_vocab_size, heads * len(config.engram_layer_ids))
        tables = [
            _Table(layer, config.engram_num_embeddings[number], primes[number * heads : (number + 1) * heads])
            for number, layer in enumerate(config.engram_layer_ids)
            if layer < config.num_hidden_layers
        ]
        return sorted(tables, key=lambda table: table.layer)

    def _multipliers(self, layer: int) -> list[int]:
        """The multipliers are odd, and so small that a product with a token's id fits 63 bits."""
        bound = (2**63 - 1) // self.config.engram_compressed_vocab_size // 2
        drawn = np.random.default_rng(_SEED_PER_LAYER * layer).integers(bound, size=self.config.engram_max_ngram_size)
        return [2 * int(number) + 1 for number in drawn]

    def metadata(self) -> Metadata:
        config, tables = self.config, self._tables
        offsets, start = Uint64s(), 0
        for table in tables:
            offsets += accumulate(table.head_rows[:-1], initial=start)
            start += table.rows
        return {
            "embedding_length_per_layer_input": config.engram_head_dim,
            "ple.layers": [table.layer for table in tables],
            "ple.ngram_size": config.engram_max_ngram_size,
            "ple.heads_per_ngram": config.engram_n_heads,
            "ple.layer_multipliers": Uint64s(each for table in tables for each in self._multipliers(table.layer)),
            "ple.head_offsets": offsets,
            "ple.head_vocab_sizes": Uint64s(rows for table in tables for rows in table.head_rows),
            "engram.pad_token_id": config.engram_pad_token_id,
        }

    def vocabulary_keys(self, tokenizer: Metadata) -> Metadata:
        config = self.config
        if tokenizer[Keys.Tokenizer.MODEL] != "gpt2":
            raise ArchError("config.json: engram_layer_ids needs a byte-level tokenizer. Use the publisher's.")
        tokens = list(cast("list[str]", tokenizer[Keys.Tokenizer.LIST]))
        types = cast("list[int]", tokenizer[Keys.Tokenizer.TOKEN_TYPE])
        while types[len(tokens) - 1] == TokenType.UNUSED:  # rows of the embedding past the tokenizer
            tokens.pop()
        classes = token_classes(tokens)
        if max(classes) + 1 != config.engram_compressed_vocab_size:
            raise ArchError(
                f"config.json: engram_compressed_vocab_size is {config.engram_compressed_vocab_size}, but the "
                f"tokenizer gives {max(classes) + 1}. Use the tokenizer that the model was trained with."
            )
        if config.engram_pad_token_id >= len(tokens):
            raise unsupported("engram_pad_token_id", config.engram_pad_token_id, "the tokenizer has no such token")
        return {"engram.token_map": classes}

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        name_of, width = model.source_name("engram_table.weight").format, self.config.engram_head_dim
        tables = tuple(Source(name_of(table.layer), (table.rows, width)) for table in self._tables)
        yield Output(TABLE, Role.EMBEDDING, Concat(tables))

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        config, hidden = self.config, self.config.hidden_size
        if index not in config.engram_layer_ids:
            return
        # A key for each stream, and one value for all.
        yield layer.copy(
            "engram_kv.weight", Role.MLP, (self.streams + 1) * hidden, self._heads * config.engram_head_dim
        )
        query, key = (layer.source(f"engram_{side}.weight", self.streams, hidden) for side in ("query", "key"))
        yield layer.output("engram_gate.weight", Role.CONSTANT, query.times(key))
