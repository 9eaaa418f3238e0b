"""MiniMax-M2, whose queries and keys are normalised across all heads, and M3, with MSA and gpt-oss's activation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from gguf import ExpertGatingFuncType as Gating
from pydantic import ConfigDict, Field

from arch.base.component import Keys, Part
from arch.base.config import (
    Count,
    DecoderConfig,
    Experts,
    Heads,
    Layers,
    Positions,
    Positive,
    Section,
    VocabularySize,
    Width,
    aliased,
    differing_settings,
    unsupported,
)
from arch.base.family import Family
from arch.base.memory import F32, Memory
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Inventory, Scope, merge
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.dsa import IndexedLayer, indexer_keys
from arch.parts.layers import layers_from, leading_count
from arch.parts.mlp import DenseMlp, PaddedSharedExperts, mlp_names
from arch.parts.moe import MIXTRAL_NAMES, RoutedExperts, Routing
from arch.parts.rope import PartialRope
from arch.repack import Repacker, Source

# What transformers behaves by, without reading these keys of the publisher's sparse_attention_config.
_UNREAD_BY_MSA = {"use_sparse_attention": True, "sparse_score_type": "max", "sparse_init_block": 0}


class MiniMaxM2Config(DecoderConfig):
    vocab_size: VocabularySize = 200064
    hidden_size: Width = 3072
    intermediate_size: Width = 1536
    num_hidden_layers: Layers = 62
    num_attention_heads: Heads = 48
    num_key_value_heads: Heads | None = 8
    head_dim: Width = 128
    max_position_embeddings: Positions = 196608
    rope_theta: Positive = 5e6
    rotary_dim: Width | None = None
    num_local_experts: Experts = aliased(256, "num_experts", "num_local_experts")
    num_experts_per_tok: Experts = 8

    @property
    def rotary_fraction(self) -> float:
        return self.partial_rotary_factor or (self.rotary_dim or self.head_dim) / self.head_dim


@listed
class MiniMaxM2(Family[MiniMaxM2Config]):
    runtime = Runtime(
        in_b9222=True,
        in_ollama="proven",
        adapters="with_head",
        reads_gating=True,
        unread_keys=("expert_weights_norm", "expert_weights_scale"),
    )
    config_type = MiniMaxM2Config
    unread_settings = {
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "sliding_window": None,
        "attention_bias": False,
        "layernorm_full_attention_beta": 1,
        "layernorm_mlp_beta": 1,
    }

    replacements = merge(
        MIXTRAL_NAMES,
        {"exp_probs_b.bias": ("block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias")},
    )

    def parts(self) -> Sequence[Part]:
        config = self.config
        count, used = config.num_local_experts, config.num_experts_per_tok
        experts = RoutedExperts(config.hidden_size, config.intermediate_size, count, used)
        return (
            Decoder(config, needs_head=True),
            PartialRope(config),
            GroupedAttention(config, qk_norm="whole"),
            experts,
            Routing(experts, Gating.SIGMOID),
        )


class _PublishedSection(Section):
    """Its keys outrank those of transformers."""

    model_config = ConfigDict(extra="allow")

    sparse_num_index_heads: Heads | None = None
    sparse_index_dim: Width | None = None
    sparse_block_size: Width | None = None
    sparse_topk_blocks: Width | None = None
    sparse_local_block: Count | None = None
    sparse_attention_freq: list[bool] | None = None


class MiniMaxM3Config(DecoderConfig):
    index_n_heads: Heads = 4
    index_head_dim: Width = 128
    index_block_size: Width = 128
    index_topk_blocks: Width = 16
    index_local_blocks: Count = 1
    layer_types: list[Literal["full_attention", IndexedLayer]] | None = None
    sparse_attention_config: _PublishedSection = Field(default_factory=_PublishedSection)

    vocab_size: VocabularySize = 200064
    hidden_size: Width = 6144
    intermediate_size: Width = 3072  # of an expert
    dense_intermediate_size: Width = 12288
    shared_intermediate_size: Width = 3072
    num_hidden_layers: Layers = 60
    num_attention_heads: Heads = 64
    num_key_value_heads: Heads | None = 4
    head_dim: Width = 128
    max_position_embeddings: Positions = 524288
    rope_theta: Positive = 5e6
    rotary_dim: Width = 64
    num_local_experts: Experts = aliased(128, "num_experts", "num_local_experts")
    num_experts_per_tok: Experts = 4
    routed_scaling_factor: Positive = 2.0
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_layer_freq: list[bool] | None = None

    @property
    def has_indexer(self) -> Sequence[bool]:
        if self.layer_types is not None:
            return [kind != "full_attention" for kind in self.per_layer("layer_types", self.layer_types)]
        if (flags := self.sparse_attention_config.sparse_attention_freq) is not None:
            return self.per_layer("sparse_attention_config.sparse_attention_freq", flags)
        return [False] * self.num_hidden_layers

    @property
    def dense_count(self) -> int:
        if (kinds := self.mlp_layer_types) is not None:
            is_dense = [kind == "dense" for kind in self.per_layer("mlp_layer_types", kinds)]
            return leading_count(is_dense, "mlp_layer_types", kinds)
        flags = self.per_layer("moe_layer_freq", self.moe_layer_freq or [True] * self.num_hidden_layers)
        return leading_count([not flag for flag in flags], "moe_layer_freq", list(map(int, flags)))


@dataclass(frozen=True)
class MsaIndexer(Part):
    """MiniMax sparse attention (MSA): each group of query heads picks blocks of tokens by their best key.

    In llama.cpp, see `llama_kv_cache_msa`.
    """

    config: MiniMaxM3Config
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
        for key, value in differing_settings(self.config.sparse_attention_config, _UNREAD_BY_MSA):
            yield Remark(
                f"sparse_attention_config.{key} is {value!r:.60}, but transformers and llama.cpp behave as if it "
                f"were {_UNREAD_BY_MSA[key]!r}"
            )

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if self.config.has_indexer[index]:
            hidden = self.config.hidden_size
            yield layer.copy("indexer.q_proj.weight", Role.ROUTER, self._heads * self._size, hidden)
            yield layer.copy("indexer.k_proj.weight", Role.ROUTER, self._size, hidden)
            yield layer.copy("indexer.q_norm.weight", Role.NORM, self._size)
            yield layer.copy("indexer.k_norm.weight", Role.NORM, self._size)


class MiniMaxM3Memory(Memory):
    def indexed(self, layer: int) -> int:
        """The indexer's cache has room for one head of values too, which nothing uses."""
        keys = super().indexed(layer)
        return keys + self.head_length("value", layer) if keys else 0

    def scores(self, layer: int) -> int:
        """Each group of heads has scores and a mask of its own."""
        return super().scores(layer) + 2 * F32 * self.kv_heads(layer) * bool(self.indexed(layer))


@listed
class MiniMaxM3(Family[MiniMaxM3Config]):
    runtime = Runtime(
        memory=MiniMaxM3Memory, in_b9222=False, adapters="with_head", reads_gating=True, varying_tensors=("indexer",)
    )
    config_type = MiniMaxM3Config
    required_settings = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
    unread_settings = {
        **dict.fromkeys(("use_gemma_norm", "use_qk_norm", "use_routing_bias", "norm_topk_prob"), True),
        **dict.fromkeys(("attention_output_gate", "attention_bias"), False),
        "qk_norm_type": "per_head",
        "scoring_func": "sigmoid",
        "n_shared_experts": 1,
    }
    replacements = merge(
        MIXTRAL_NAMES,
        mlp_names("block_sparse_moe.shared_experts", "_shexp"),
        {"exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"},
    )

    def parts(self) -> Sequence[Part]:
        config = self.config
        rope = PartialRope(config)
        hidden, width, dense = config.hidden_size, config.intermediate_size, config.dense_count
        experts = RoutedExperts(hidden, width, config.num_local_experts, config.num_experts_per_tok, layers_from(dense))
        return (
            Decoder(config, activations=("swigluoai", "silu"), needs_head=True),  # transformers saves it as silu
            rope,
            GroupedAttention(config, qk_norm="per_head"),
            MsaIndexer(config, rope.dimensions),
            DenseMlp(hidden, config.dense_intermediate_size, range(dense)),
            experts,
            Routing(experts, Gating.SIGMOID, scale=config.routed_scaling_factor),
            PaddedSharedExperts(hidden, config.shared_intermediate_size, experts.layers, routed_width=width),
            Keys({"leading_dense_block_count": dense, "feed_forward_length": config.dense_intermediate_size}),
        )

    def remarks(self) -> Iterator[Remark]:
        given, rotated = self.config.rotary_dim, PartialRope(self.config).dimensions
        # transformers saves its default even where heads are narrower.
        if given != rotated and given < self.config.head_dim:
            yield Remark(f"rotary_dim is {given}, but transformers and the file go by partial_rotary_factor: {rotated}")

    def restore(self, inventory: Inventory) -> Mapping[str, Repacker]:
        """In memory, the dense and the shared MLPs have gate and up in one matrix."""
        fused_names = ("mlp.gate_up_proj.weight", "shared_experts.gate_up_proj.weight")
        restored = {}
        for name, shape in inventory.items():
            if name.endswith(fused_names) and len(shape) == 2:
                fused, width = Source(name, shape), shape[0] // 2
                restored[name.replace("gate_up", "gate")] = fused.slice(0, 0, width)
                restored[name.replace("gate_up", "up")] = fused.slice(0, width, 2 * width)
        return restored

    def repack(self, output: Output) -> Output:
        return output.plus_one() if output.role is Role.NORM else output
