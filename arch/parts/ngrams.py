"""Qwen4's n-gram embedding: hashes of the last few tokens pick rows of one huge table, for one layer to read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from math import ceil, isqrt

from arch.base.component import Part
from arch.base.config import Count, DecoderConfig, Heads, Layers, Positions, Width, unsupported
from arch.base.output import Metadata, Output, Role
from arch.base.scope import Scope
from arch.repack import Concat, Repacker, Source

TABLE = "per_layer_token_embd.weight"
_NORMS = ("key", "query", "conv")
# llama.cpp's limits.
LONGEST_NGRAM = 8
MOST_HEADS = 64
MOST_ROWS = 2**31 - 1


class NgramConfig(DecoderConfig):
    ple_layer_ids: list[Layers] | None = None  # counted from 1
    ple_embed_dim: Width | None = None
    ple_conv_kernel_size: Width = 4
    ngram_size: Width = 3
    heads_per_ngram: Heads = 8
    ngram_vocab_size_base: Positions = 20_000_000
    make_ngram_vocab_size_divisible_by: Width = 128
    split_ngram_parts: Width = 512
    eos_token_id: Count | list[Count] | None = None


@dataclass(frozen=True)
class NgramEmbedding(Part):
    config: NgramConfig
    layer: int
    streams: int

    is_in_draft = False
    adapted = ("ple_key", "ple_value")
    replacements = {
        TABLE: "ple.ple_embedding.ngram_embedding.weight",
        "ple_shard": "ple.ple_embedding.ngram_embedding.shard_{}",
        "ple_key": "ple.key_proj",
        "ple_value": "ple.value_proj",
        "ple_conv1d": "ple.conv1d",
        **{f"ple_norm_{name}": f"ple.norm_{name}" for name in _NORMS},
        "ple.layer_multipliers": "ple.ple_embedding.layer_multipliers",
        "ple.head_offsets": "ple.ple_embedding.ngram_heads_offsets",
        "ple.head_vocab_sizes": "ple.ple_embedding.ngram_heads_vocab_sizes",
    }

    def __post_init__(self) -> None:
        config = self.config
        if config.ple_embed_dim not in (None, config.hidden_size):
            raise unsupported("ple_embed_dim", config.ple_embed_dim, "llama.cpp needs it to equal hidden_size")
        if config.ple_conv_kernel_size < 2:
            raise unsupported("ple_conv_kernel_size", config.ple_conv_kernel_size, "llama.cpp needs two taps or more")
        if not 2 <= config.ngram_size <= LONGEST_NGRAM:
            raise unsupported("ngram_size", config.ngram_size, f"llama.cpp hashes 2 to {LONGEST_NGRAM} tokens")
        if self._heads > MOST_HEADS or config.hidden_size % self._heads:
            reason = f"times ngram_size - 1, it must divide hidden_size and be at most {MOST_HEADS}"
            raise unsupported("heads_per_ngram", config.heads_per_ngram, reason)
        if self._heads * config.ngram_vocab_size_base > MOST_ROWS or self._rows > MOST_ROWS:
            reason = f"llama.cpp can index {MOST_ROWS:,} rows for all heads together"
            raise unsupported("ngram_vocab_size_base", config.ngram_vocab_size_base, reason)
        if config.eos_token_id in (None, []):
            raise unsupported("eos_token_id", config.eos_token_id, "the n-gram hashes begin anew after this token")

    @property
    def _heads(self) -> int:
        return (self.config.ngram_size - 1) * self.config.heads_per_ngram

    @cached_property
    def _rows(self) -> int:
        """Each head has a prime number of rows, and the table is padded."""
        rows = sum(primes_from(self.config.ngram_vocab_size_base, self._heads))
        multiple = self.config.make_ngram_vocab_size_divisible_by
        return ceil(rows / multiple) * multiple

    def metadata(self) -> Metadata:
        config, stops = self.config, self.config.eos_token_id
        return {
            "embedding_length_per_layer_input": config.hidden_size // self._heads,
            "ple.layers": [self.layer],
            "ple.ngram_size": config.ngram_size,
            "ple.heads_per_ngram": config.heads_per_ngram,
            "ple.conv_kernel": config.ple_conv_kernel_size,
            "ple.eos_token_id": stops[0] if isinstance(stops, list) else stops or 0,
        }

    def stored_keys(self, layer: Scope, index: int) -> Mapping[str, Source]:
        # The config's seed gives them too, but transformers computes with those of the checkpoint.
        sizes = {
            "layer_multipliers": self.config.ngram_size,
            "head_offsets": self._heads,
            "head_vocab_sizes": self._heads,
        }
        return {f"ple.{key}": layer.source(f"ple.{key}", size) for key, size in sizes.items() if index == self.layer}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index != self.layer:
            return
        hidden, kernel = self.config.hidden_size, self.config.ple_conv_kernel_size
        width = self.streams * hidden
        yield Output(TABLE, Role.EMBEDDING, self._table(layer))
        yield layer.copy("ple_key.weight", Role.ATTENTION, width, hidden)
        yield layer.copy("ple_value.weight", Role.ATTENTION, hidden, hidden)
        yield from (layer.copy(f"ple_norm_{name}.weight", Role.NORM, width) for name in _NORMS)
        yield layer.convolution("ple_conv1d.weight", width, kernel)

    def _table(self, layer: Scope) -> Repacker:
        rows, columns = self._rows, self.config.hidden_size // self._heads
        if layer.has(TABLE):
            return layer.source(TABLE, rows, columns)
        name_of = layer.source_name("ple_shard.weight").format
        heights: list[int] = []
        while shape := layer.inventory.get(name_of(len(heights))):
            heights.append(shape[0])
        if sum(heights) != rows:  # expect transformers' even cut, so that the mismatch names the shards at fault
            step = ceil(rows / self.config.split_ngram_parts)
            heights = [min(step, rows - start) for start in range(0, rows, step)]
        return Concat(tuple(Source(name_of(number), (height, columns)) for number, height in enumerate(heights)))


def primes_from(least: int, length: int) -> list[int]:
    return list(islice(filter(_is_prime, count(max(least, 2))), length))


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, isqrt(number) + 1))
