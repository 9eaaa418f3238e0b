"""Qwen4 MoE: Qwen3.5 with gated hyper-connections, QSA and an n-gram embedding."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Annotated, Literal

from pydantic import Field

from arch.base.component import Part
from arch.base.config import (
    Count,
    DecoderConfig,
    Experts,
    Heads,
    Layers,
    Positions,
    Positive,
    Section,
    Width,
    unsupported,
)
from arch.base.family import MtpLayout
from arch.base.memory import F32, Memory
from arch.base.mtp import OWN_MODULE, summed_projections
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.families import listed
from arch.families.qwen_hybrid import Qwen35Moe, Qwen35MoeConfig
from arch.parts.decoder import Decoder
from arch.parts.dsa import check_blocks, indexer_keys
from arch.parts.layers import layers_except
from arch.parts.mrope import PartialInterleavedMrope
from arch.parts.ngrams import LONGEST_NGRAM, MOST_HEADS, MOST_ROWS, TABLE, primes_from
from arch.repack import Concat, Repacker, Source

_GATED_MODULES = {
    "hc_attn": "attn_hyper_connection",
    "hc_ffn": "mlp_hyper_connection",
    "output_hc": "model.hyper_connection_mixer",
}
_GATED_PARAMETERS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
_NGRAM_NORMS = ("key", "query", "conv")


@dataclass(frozen=True)
class GatedHyperConnections(Part):
    """Hyper-connections in which a gate of low rank weighs each channel. They take the place of the decoder's norms."""

    hidden: int
    count: int
    rank: int

    adapted = tuple(f"{module}_{name}" for module in _GATED_MODULES for name in ("down", "up", "inject"))
    replacements = {
        f"{module}_{name}": f"{stored_module}.{stored_name}"
        for module, stored_module in _GATED_MODULES.items()
        for name, stored_name in _GATED_PARAMETERS.items()
    }

    def metadata(self) -> Metadata:
        return {"hyper_connection.count": self.count, "hyper_connection.low_rank": self.rank}

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        return self.gate(model, "output_hc")

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        for site in ("attn", "ffn"):
            yield from self.gate(layer, f"hc_{site}")
            yield layer.copy(f"hc_{site}_inject.weight", Role.ROUTER, self.count, self.count * self.hidden)

    def gate(self, scope: Scope, module: str) -> Iterator[Output]:
        width = self.count * self.hidden
        yield scope.copy(f"{module}_norm.weight", Role.NORM, width)
        yield scope.copy(f"{module}_down.weight", Role.MLP, self.rank, width)
        yield scope.copy(f"{module}_up.weight", Role.MLP, width, self.rank)


class QsaConfig(DecoderConfig):
    indexer_n_heads: Heads = 4
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: Width = 256
    indexer_budget: Positions = 2048
    indexer_compress_ratio: Width = 4


@dataclass(frozen=True)
class QsaIndexer(Part):
    """Qwen sparse attention (QSA): an indexer picks blocks of tokens by the mean of their keys (`build_attn_qsa`)."""

    config: QsaConfig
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
    """Hashes of the last few tokens pick rows of one huge table, for one layer to read (`build_ple`)."""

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
        **{f"ple_norm_{name}": f"ple.norm_{name}" for name in _NGRAM_NORMS},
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
        config = self.config
        eos = config.eos_token_id[0] if isinstance(config.eos_token_id, list) else config.eos_token_id
        return {
            "embedding_length_per_layer_input": config.hidden_size // self._heads,
            "ple.layers": [self.layer],
            "ple.ngram_size": config.ngram_size,
            "ple.heads_per_ngram": config.heads_per_ngram,
            "ple.conv_kernel": config.ple_conv_kernel_size,
            "ple.eos_token_id": eos or 0,
        }

    def stored_keys(self, layer: Scope, index: int) -> Mapping[str, Source]:
        if index != self.layer:
            return {}
        # The config's seed gives them too, but transformers computes with those of the checkpoint.
        sizes = {
            "layer_multipliers": self.config.ngram_size,
            "head_offsets": self._heads,
            "head_vocab_sizes": self._heads,
        }
        return {f"ple.{key}": layer.source(f"ple.{key}", size) for key, size in sizes.items()}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index != self.layer:
            return
        hidden, kernel = self.config.hidden_size, self.config.ple_conv_kernel_size
        width = self.streams * hidden
        yield Output(TABLE, Role.EMBEDDING, self._table(layer))
        yield layer.copy("ple_key.weight", Role.ATTENTION, width, hidden)
        yield layer.copy("ple_value.weight", Role.ATTENTION, hidden, hidden)
        yield from (layer.copy(f"ple_norm_{name}.weight", Role.NORM, width) for name in _NGRAM_NORMS)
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


class _MtpSection(Section):
    layer_types: list[str] | None = None
    rope_theta: Positive | None = None
    mtp_use_hidden_state_from_layer: int | None = None


class _MtpKeys(Section):
    """The keys of the config that are read only when the module is written."""

    mtp: _MtpSection = Field(default_factory=_MtpSection)
    mtp_layer_types: list[str] | None = None
    mtp_use_dedicated_embeddings: bool = False


@dataclass(frozen=True)
class GatedMtp(Part):
    """What surrounds the MTP layer. Its own gate joins the streams, in place of a final norm."""

    config: DecoderConfig
    streams: GatedHyperConnections
    theta: float  # of the model's RoPE

    replacements = {
        "e_proj": "fc_embedding",
        "h_proj": "fc_hidden",
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "hc_head_norm": "hyper_connection_mixer.hc_norm",
        "hc_head_down": "hyper_connection_mixer.input_mix_weight_down",
        "hc_head_up": "hyper_connection_mixer.input_mix_weight_up",
    }

    def __post_init__(self) -> None:
        kinds = self._keys.mtp_layer_types or self._keys.mtp.layer_types
        if kinds and kinds[0] not in ("full_attention", "indexed_attention"):
            raise unsupported("mtp_layer_types / mtp.layer_types", kinds, "llama.cpp's module has full attention")

    @property
    def _keys(self) -> _MtpKeys:
        return _MtpKeys.parse(self.config.model_extra or {})

    def remarks(self) -> Iterator[Remark]:
        section = self._keys.mtp
        unread = {
            "mtp.rope_theta": section.rope_theta not in (None, self.theta),
            "mtp.mtp_use_hidden_state_from_layer": section.mtp_use_hidden_state_from_layer is not None,
            "mtp_use_dedicated_embeddings": self._keys.mtp_use_dedicated_embeddings,
        }
        effect = "is ignored by transformers and by the file, so fewer drafted tokens may be accepted"
        yield from (Remark(f"{key} {effect}") for key, is_set in unread.items() if is_set)

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield from summed_projections(layer, self.streams.hidden, self.streams.count * self.streams.hidden)
        yield from self.streams.gate(layer, "hc_head")


class Qwen4MoeConfig(Qwen35MoeConfig, QsaConfig, NgramConfig):
    num_experts: Experts = 512
    num_experts_per_tok: Experts = 10
    partial_rotary_factor: Positive | None = None
    output_gate_type: str | None = None  # which means hidden_act
    hc_count: Annotated[Heads, Field(gt=1)] = 4
    hc_lowrank: Width = 320


class Qwen4Memory(Memory):
    indexer_rows = 2  # the token's own key and the pooled one

    def state(self, layer: int) -> int:
        """The n-gram embedding's convolution is dilated, and runs on every residual stream."""
        if not (self.lists("ple.layers", layer) and self.is_recurrent(layer)):
            return super().state(layer)
        history = max(0, self.number("ple.conv_kernel") - 1) * self.number("ple.ngram_size")
        return super().state(layer) + F32 * history * self.number("hyper_connection.count") * self.width


@listed
class Qwen4Moe(Qwen35Moe):
    runtime = Runtime(
        memory=Qwen4Memory, in_b9222=False, adapters="with_head", lacks_norms=True, varying_tensors=("ple_",)
    )
    config_type = Qwen4MoeConfig
    config: Qwen4MoeConfig
    required_settings = {"attention_bias": False, "norm_topk_prob": True, "output_gate_type": "sigmoid"}

    def decoder(self) -> Part:
        return Decoder(self.config, has_norms=False)

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            *super().parts(),
            self._hyper_connections(),
            QsaIndexer(config, PartialInterleavedMrope(config).dimensions, layers_except(config.linear_layers)),
            *self._ngram_embeddings(),
        )

    def _hyper_connections(self) -> GatedHyperConnections:
        return GatedHyperConnections(self.config.hidden_size, self.config.hc_count, self.config.hc_lowrank)

    def _ngram_embeddings(self) -> list[Part]:
        config = self.config
        layers = {number - 1 for number in config.ple_layer_ids or ()}
        if len(layers) > 1 or not layers.issubset(config.linear_layers):
            reason = "llama.cpp runs one n-gram embedding, in a layer with linear attention"
            raise unsupported("ple_layer_ids", config.ple_layer_ids, reason)
        return [NgramEmbedding(config, layer, config.hc_count) for layer in layers]

    def mtp_layout(self) -> MtpLayout:
        around = GatedMtp(self.config, self._hyper_connections(), PartialInterleavedMrope(self.config).theta)
        return replace(OWN_MODULE, replacements=around.replacements, around=around, takes_streams=True)
