"""DeepSeek V4's attention: one shared head over a window of tokens, and over compressed blocks of all earlier ones."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from arch.base.component import Part
from arch.base.config import Count, Heads, Positions, Width, unsupported
from arch.base.output import Metadata, Output, Role
from arch.base.scope import Replacements, Scope
from arch.parts.indexer import IndexerConfig, check_hadamard_size, indexer_keys

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
# Tokens to a block. llama.cpp tells the kinds of layer by these, so it runs no others.
_RATIOS = {"sliding_attention": 0, _SPARSE: 4, _HEAVY: 128}
_Kind = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]


class SharedHeadConfig(IndexerConfig):
    head_dim: Width = 512
    q_lora_rank: Width = 1024
    o_groups: Heads = 8
    o_lora_rank: Width = 1024
    sliding_window: Positions = 128
    index_topk: Positions = 512

    @property
    @abstractmethod
    def ratios(self) -> Sequence[int]:
        """How many tokens each layer compresses into one, or 0."""


class CompressedAttentionConfig(SharedHeadConfig):
    layer_types: list[_Kind] | None = None
    compress_ratios: list[Literal[0, 4, 128]] | None = None  # the publisher's form of layer_types
    compress_rates: dict[str, Count] | None = None
    compress_rate_csa: Count | None = None
    compress_rate_hca: Count | None = None

    @property
    def ratios(self) -> Sequence[int]:
        if self.layer_types is not None:
            return [_RATIOS[kind] for kind in self.per_layer("layer_types", self.layer_types)]
        if self.compress_ratios is not None:
            return self.per_layer("compress_ratios", self.compress_ratios)
        return [_RATIOS[_SPARSE if index > 1 and index % 2 else _HEAVY] for index in range(self.num_hidden_layers)]


def _names(published: str, in_memory: str) -> tuple[str, str]:
    return f"attn.{published}", f"self_attn.{in_memory}"


def _compressor_names(module: str, published: str, in_memory: str) -> dict[str, tuple[str, str]]:
    return {
        f"{module}_kv": _names(f"{published}.wkv", f"{in_memory}.kv_proj"),
        f"{module}_gate": _names(f"{published}.wgate", f"{in_memory}.gate_proj"),
        f"{module}_ape.weight": _names(f"{published}.ape", f"{in_memory}.position_bias"),
        f"{module}_norm": _names(f"{published}.norm", f"{in_memory}.kv_norm"),
    }


@dataclass(frozen=True)
class SharedHeadAttention(Part):
    """What every layer has, however it compresses."""

    config: SharedHeadConfig

    adapted: ClassVar[Sequence[str]] = (
        *("attn_q_a", "attn_q_b", "attn_kv", "attn_output_b", "attn_compressor_kv", "attn_compressor_gate"),
        *("indexer.attn_q_b", "indexer.proj"),
    )
    replacements: ClassVar[Replacements] = {
        "attn_sinks.weight": _names("attn_sink", "sinks"),
        "attn_q_a": _names("wq_a", "q_a_proj"),
        "attn_q_a_norm": _names("q_norm", "q_a_norm"),
        "attn_q_b": _names("wq_b", "q_b_proj"),
        "attn_kv": _names("wkv", "kv_proj"),
        # transformers saves this one under the name of the compressor's norm.
        "attn_kv_a_norm": (*_names("kv_norm", "kv_norm"), "attn.norm"),
        "attn_output_a": _names("wo_a", "o_a_proj"),
        "attn_output_b": _names("wo_b", "o_b_proj"),
        "indexer.attn_q_b": _names("indexer.wq_b", "compressor.indexer.q_b_proj"),
        "indexer.proj": _names("indexer.weights_proj", "compressor.indexer.scorer.weights_proj"),
        **_compressor_names("attn_compressor", "compressor", "compressor"),
    }

    def __post_init__(self) -> None:
        if self.config.num_attention_heads % self.config.o_groups:
            raise unsupported("o_groups", self.config.o_groups, "llama.cpp needs it to divide num_attention_heads")

    def metadata(self) -> Metadata:
        config = self.config
        return {
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": 1,
            "attention.key_length": config.head_dim,
            "attention.value_length": config.head_dim,
            "attention.q_lora_rank": config.q_lora_rank,
            "attention.output_group_count": config.o_groups,
            "attention.output_lora_rank": config.o_lora_rank,
            "attention.sliding_window": config.sliding_window,
            "attention.compress_ratios": config.ratios,
            **indexer_keys(config.index_n_heads, config.index_head_dim, config.index_topk),
        }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        config = self.config
        hidden, size, rank = config.hidden_size, config.head_dim, config.q_lora_rank
        width, output_rank = config.num_attention_heads * size, config.o_groups * config.o_lora_rank
        yield layer.copy("attn_sinks.weight", Role.BIAS, config.num_attention_heads)
        yield layer.copy("attn_q_a.weight", Role.ATTENTION, rank, hidden)
        yield layer.copy("attn_q_a_norm.weight", Role.NORM, rank)
        yield layer.copy("attn_q_b.weight", Role.ATTENTION, width, rank)
        yield layer.copy("attn_kv.weight", Role.ATTENTION, size, hidden)
        yield layer.copy("attn_kv_a_norm.weight", Role.NORM, size)
        yield layer.copy("attn_output_a.weight", Role.ATTENTION_OUTPUT, output_rank, width // config.o_groups)
        yield layer.copy("attn_output_b.weight", Role.ATTENTION_OUTPUT, hidden, output_rank)

    def _indexer_queries(self, layer: Scope) -> Iterator[Output]:
        config, heads = self.config, self.config.index_n_heads
        yield layer.copy("indexer.attn_q_b.weight", Role.ATTENTION, heads * config.index_head_dim, config.q_lora_rank)
        yield layer.copy("indexer.proj.weight", Role.ROUTER, heads, config.hidden_size)


@dataclass(frozen=True)
class CompressedAttention(SharedHeadAttention):
    """Each layer compresses tokens for itself."""

    config: CompressedAttentionConfig
    rotary_size: int

    adapted = (*SharedHeadAttention.adapted, "indexer_compressor_kv", "indexer_compressor_gate")
    replacements = {
        **SharedHeadAttention.replacements,
        **_compressor_names("indexer_compressor", "indexer.compressor", "compressor.indexer"),
    }

    def __post_init__(self) -> None:
        config = self.config
        check_hadamard_size(config, self.rotary_size)
        if config.index_head_dim == config.head_dim:
            raise unsupported("index_head_dim", config.index_head_dim, "llama.cpp crashes if it equals head_dim")
        if _RATIOS[_SPARSE] not in config.ratios:
            reason = "llama.cpp crashes without a layer of compressed sparse attention, which has ratio 4"
            raise unsupported("layer_types / compress_ratios", config.ratios, reason)
        super().__post_init__()
        for kind, own_key in ((_SPARSE, "compress_rate_csa"), (_HEAVY, "compress_rate_hca")):
            key, rate = own_key, getattr(config, own_key)
            if rate is None:
                key, rate = f"compress_rates.{kind}", (config.compress_rates or _RATIOS).get(kind)
            if rate != _RATIOS[kind] and _RATIOS[kind] in config.ratios:
                raise unsupported(key, rate, f"llama.cpp always compresses {_RATIOS[kind]} tokens in such layers")

    def mtp_metadata(self) -> Metadata:
        return {"attention.compress_ratios": [*self.config.ratios, 0]}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        config = self.config
        ratio = config.ratios[index] if index < config.num_hidden_layers else 0
        yield from super().layer_tensors(layer, index)
        if ratio:
            yield from self._compressor(layer, "attn_compressor", config.head_dim, ratio)
        if ratio == _RATIOS[_SPARSE]:
            yield from self._compressor(layer, "indexer_compressor", config.index_head_dim, ratio)
            yield from self._indexer_queries(layer)

    def _compressor(self, layer: Scope, module: str, size: int, ratio: int) -> Iterator[Output]:
        # Short blocks overlap: a token has one projection for its own block, and one for the next.
        width = 2 * size if ratio == _RATIOS[_SPARSE] else size
        yield layer.copy(f"{module}_kv.weight", Role.ATTENTION, width, self.config.hidden_size)
        yield layer.copy(f"{module}_gate.weight", Role.ATTENTION, width, self.config.hidden_size)
        yield layer.copy(f"{module}_ape.weight", Role.CONSTANT, ratio, width)
        yield layer.copy(f"{module}_norm.weight", Role.NORM, size)
