"""DeepSeek V4.1: V4 with compressed keys that layers share, and Engram in place of hash routing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Literal, cast

import gguf
import numpy as np
from gguf import TokenType
from pydantic import Field

from arch.base.component import Keys, Part
from arch.base.config import (
    MAX_LAYERS,
    Count,
    DecoderConfig,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    VocabularySize,
    Width,
    aliased,
    unsupported,
)
from arch.base.family import Family
from arch.base.memory import F32
from arch.base.output import Int32, Metadata, Output, Remark, Role, Uint64s
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.errors import ArchError
from arch.families import listed
from arch.families.deepseek_v4 import (
    SQRT_SOFTPLUS,
    VISION,
    CompressedRope,
    DeepseekV4,
    DeepseekV4Memory,
    SharedHeadAttention,
    SharedHeadConfig,
)
from arch.parts.decoder import Decoder
from arch.parts.hyper_connections import Mhc, MhcConfig
from arch.parts.mlp import SharedExperts, swiglu_clamp
from arch.parts.moe import RoutedExperts, Routing
from arch.parts.ngrams import LONGEST_NGRAM, MOST_HEADS, MOST_ROWS, TABLE, primes_from
from arch.repack import Concat, Source

_SEED_PER_LAYER = 10007
_UNDECODABLE = "\N{REPLACEMENT CHARACTER}"


class EngramConfig(DecoderConfig):
    engram_layer_ids: list[Count] = []
    engram_num_embeddings: list[Positions] = []  # the rows of each layer's table
    engram_max_ngram_size: Width = 4
    engram_n_heads: Heads = 8  # for each length of n-gram
    engram_head_dim: Width = 256
    engram_vocab_size: Positions = 16_000_000  # the fewest rows of a head
    engram_compressed_vocab_size: VocabularySize = 99092
    engram_pad_token_id: Count = aliased(2, "engram_pad_token_id", "engram_pad_id")


class DeepseekV41Config(SharedHeadConfig, MhcConfig, EngramConfig):
    """transformers has no class for it, so the defaults are V4.1-Flash's."""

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

    vocab_size: VocabularySize = 129280
    hidden_size: Width = 5120
    num_hidden_layers: Layers = 40
    num_attention_heads: Heads = 64
    max_position_embeddings: Positions = 1048576
    moe_intermediate_size: Width = 2304
    n_routed_experts: Experts = 384
    q_lora_rank: Width = 1280
    index_n_heads: Heads = 32
    rms_norm_eps: NonNegative = 1e-20
    norm_topk_prob: bool = True
    gate_temp: Positive = 1.0
    # No tensor would show a wrong guess at these, and the publisher's code has other defaults than its model.
    num_experts_per_tok: Experts
    routed_scaling_factor: Positive
    swiglu_limit: NonNegative
    compress_rope_theta: Positive
    qk_rope_head_dim: Width
    index_topk: Positions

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
    """A few layers compress tokens or pick among them, and the following layers reuse that (`build_attention41`)."""

    config: DeepseekV41Config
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
        config = self.config
        ratios = config.ratios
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
        config = self.config
        source = config.candidate_source_layer_id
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


@dataclass(frozen=True)
class EngramTable:
    layer: int
    rows: int
    head_rows: list[int]  # the prime number of rows that each head hashes into


@dataclass(frozen=True)
class Engram(Part):
    """Engram: hashes of the last few tokens pick rows of huge tables, which a few layers add in (`build_engram`).

    The checkpoint holds none of the hashes' constants. They are derived here as the publisher's code derives them. The
    config must have at least one Engram layer. llama.cpp takes all layers' tables as one.
    """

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
        config = self.config
        layers = config.engram_layer_ids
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
        for table in self.tables:
            if table.rows < sum(table.head_rows):
                reason = f"engram_vocab_size and the heads need {sum(table.head_rows)} rows in layer {table.layer}"
                raise unsupported("engram_num_embeddings", config.engram_num_embeddings, reason)

    @property
    def _heads(self) -> int:
        return (self.config.engram_max_ngram_size - 1) * self.config.engram_n_heads

    @cached_property
    def tables(self) -> list[EngramTable]:
        """The heads take consecutive primes in the config's order. llama.cpp needs the order of the layers."""
        config, heads = self.config, self._heads
        primes = primes_from(config.engram_vocab_size, heads * len(config.engram_layer_ids))
        tables = [
            EngramTable(layer, config.engram_num_embeddings[number], primes[number * heads : (number + 1) * heads])
            for number, layer in enumerate(config.engram_layer_ids)
            if layer < config.num_hidden_layers
        ]
        return sorted(tables, key=lambda table: table.layer)

    def multipliers(self, layer: int) -> list[int]:
        """The multipliers are odd, and so small that a product with a token's id fits 63 bits."""
        bound = (2**63 - 1) // self.config.engram_compressed_vocab_size // 2
        drawn = np.random.default_rng(_SEED_PER_LAYER * layer).integers(bound, size=self.config.engram_max_ngram_size)
        return [2 * int(number) + 1 for number in drawn]

    def metadata(self) -> Metadata:
        config, tables = self.config, self.tables
        offsets = Uint64s()
        start = 0
        for table in tables:
            offsets += accumulate(table.head_rows[:-1], initial=start)
            start += table.rows
        return {
            "embedding_length_per_layer_input": config.engram_head_dim,
            "ple.layers": [table.layer for table in tables],
            "ple.ngram_size": config.engram_max_ngram_size,
            "ple.heads_per_ngram": config.engram_n_heads,
            "ple.layer_multipliers": Uint64s(each for table in tables for each in self.multipliers(table.layer)),
            "ple.head_offsets": offsets,
            "ple.head_vocab_sizes": Uint64s(rows for table in tables for rows in table.head_rows),
            "engram.pad_token_id": config.engram_pad_token_id,
        }

    def vocabulary_keys(self, tokenizer: Metadata) -> Metadata:
        config = self.config
        if tokenizer[gguf.Keys.Tokenizer.MODEL] != "gpt2":
            raise ArchError("config.json: engram_layer_ids needs a byte-level tokenizer. Use the publisher's.")
        tokens = list(cast("list[str]", tokenizer[gguf.Keys.Tokenizer.LIST]))
        types = cast("list[int]", tokenizer[gguf.Keys.Tokenizer.TOKEN_TYPE])
        while types[len(tokens) - 1] == TokenType.UNUSED:  # rows of the embedding past the tokenizer
            tokens.pop()
        classes = _token_classes(tokens)
        if max(classes) + 1 != config.engram_compressed_vocab_size:
            raise ArchError(
                f"config.json: engram_compressed_vocab_size is {config.engram_compressed_vocab_size}, but the "
                f"tokenizer gives {max(classes) + 1}. Use the tokenizer that the model was trained with."
            )
        if config.engram_pad_token_id >= len(tokens):
            raise unsupported("engram_pad_token_id", config.engram_pad_token_id, "the tokenizer has no such token")
        return {"engram.token_map": classes}

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        template = model.source_name("engram_table.weight")
        width = self.config.engram_head_dim
        tables = tuple(Source(template.format(table.layer), (table.rows, width)) for table in self.tables)
        yield Output(TABLE, Role.EMBEDDING, Concat(tables))

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        config = self.config
        hidden = config.hidden_size
        if index not in config.engram_layer_ids:
            return
        # A key for each stream, and one value for all.
        yield layer.copy(
            "engram_kv.weight", Role.MLP, (self.streams + 1) * hidden, self._heads * config.engram_head_dim
        )
        query, key = (layer.source(f"engram_{side}.weight", self.streams, hidden) for side in ("query", "key"))
        yield layer.output("engram_gate.weight", Role.CONSTANT, query.times(key))


def _token_classes(tokens: Sequence[str]) -> list[int]:
    """Engram hashes classes of tokens, so that spellings of one word pick the same rows.

    Byte-level tokens that differ only in case, accents or spaces get one number, in order of first appearance.
    """
    from tokenizers import Regex, decoders, normalizers  # here, since few families need it

    decode = decoders.ByteLevel().decode
    steps = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    fold = normalizers.Sequence([*steps, normalizers.Replace(Regex(r"[ \t\r\n]+"), " ")]).normalize_str
    strip = normalizers.Strip().normalize_str

    def spelling(token: str) -> str:
        text: str = decode([token])
        if _UNDECODABLE in text:  # a part of a character
            return token
        folded: str = fold(text)
        if folded == " ":
            return folded
        # The publisher's code spells a lone space as U+E000 while it strips, so that character becomes a space too.
        return strip(folded).replace("\ue000", " ") or text

    numbers: dict[str, int] = {}
    return [numbers.setdefault(spelling(token), len(numbers)) for token in tokens]


class DeepseekV41Memory(DeepseekV4Memory):
    """Only some layers compress, and those after them read their cache."""

    def ratio(self, layer: int) -> int:
        return super().ratio(layer) if self.lists("attention.kv_source_layers", layer) else 0

    def indexed(self, layer: int) -> int:
        return self.number("attention.indexer.key_length") if self.ratio(layer) else 0

    def state(self, layer: int) -> int:
        return 2 * F32 * self.ratio(layer) * self.cached_values(layer)

    def scores(self, layer: int) -> int:
        """The choice of candidates is kept for later layers."""
        return super().scores(layer) + 3 * F32


@listed
class DeepseekV41(Family[DeepseekV41Config]):
    runtime = Runtime(
        memory=DeepseekV41Memory,
        in_b9222=False,
        adapters="without_head",
        varying_tensors=("indexer", "compressor", "engram"),
    )
    config_type = DeepseekV41Config
    own_model = "arch.modeling.deepseek_v41:build"
    replacements = DeepseekV4.replacements
    required_settings = {
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "n_shared_experts": 1,
        "num_hash_layers": 0,
        "attention_bias": False,
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        rope = CompressedRope(config)
        hidden, width = config.hidden_size, config.moe_intermediate_size
        if rope.dimensions != config.qk_rope_head_dim:
            reason = f"head_dim and partial_rotary_factor give {rope.dimensions}"
            raise unsupported("qk_rope_head_dim", config.qk_rope_head_dim, reason)
        experts = RoutedExperts(hidden, width, config.n_routed_experts, config.num_experts_per_tok)
        has_engram = any(layer < config.num_hidden_layers for layer in config.engram_layer_ids)
        return (
            Decoder(config, needs_head=True),
            Mhc(config, has_head=False),
            rope,
            SharedCompression(config, rope.dimensions),
            *([Engram(config, config.hc_mult)] if has_engram else []),
            experts,
            Routing(experts, SQRT_SOFTPLUS, normalise=config.norm_topk_prob, scale=config.routed_scaling_factor),
            SharedExperts(hidden, width),
            swiglu_clamp(config.swiglu_limit) if config.swiglu_limit else Keys({"swiglu_clamp_exp": 0.0}),
            Keys({"feed_forward_length": width, "expert_shared_count": 1, "hash_layer_count": 0}),
        )

    def repack(self, output: Output) -> Output:
        if output.module == "ffn_gate_inp":
            return output.scaled(1 / self.config.gate_temp)
        return output

    def ignored(self) -> Mapping[str, str]:
        return VISION
