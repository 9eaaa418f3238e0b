"""GLM-5.3-Flash: KDA, MLA with DSA and without positions, and mHC."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from gguf import ExpertGatingFuncType as Gating
from pydantic import Field

from arch.base.component import Part
from arch.base.config import (
    Count,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    VocabularySize,
    Width,
    aliased,
)
from arch.base.family import Family, MtpLayout
from arch.base.memory import Memory
from arch.base.mtp import NEXT_LAYER
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.families import listed
from arch.parts.decoder import Decoder
from arch.parts.dsa import DsaIndexer, SharedDsaConfig, SharedDsaIndexer, check_blocks, unused_indexers
from arch.parts.hyper_connections import Mhc, MhcConfig
from arch.parts.kda import BoundedKda, DeltaAttentionSection, KdaConfig, LowerBound
from arch.parts.layers import layers_except
from arch.parts.mla import Mla
from arch.parts.mlp import swiglu_clamp
from arch.parts.moe import SIGMOID_ROUTING, DeepseekMoeConfig, deepseek_moe
from arch.parts.rope import NoRope

_DEFAULT_LOWER_BOUND = -5.0
_DEFAULT_DENSE_LAYERS = 3


class BoundedSection(DeltaAttentionSection):
    gate_lower_bound: LowerBound | None = None
    safe_gate: bool | None = True


class Glm5NextConfig(SharedDsaConfig, KdaConfig, DeepseekMoeConfig, MhcConfig):
    index_kpool: Width = 16

    vocab_size: VocabularySize = 154880
    intermediate_size: Width = 12288
    moe_intermediate_size: Width = 2048
    num_hidden_layers: Layers = 45
    num_attention_heads: Heads = 64
    max_position_embeddings: Positions = 1048576
    rms_norm_eps: NonNegative = 1e-5
    head_dim: Count | None = None  # saved as 0
    qk_nope_head_dim: Width = 256
    qk_rope_head_dim: Literal[0] = 0
    v_head_dim: Width | None = 256
    index_n_heads: Heads = 32
    n_routed_experts: Experts = aliased(288, "num_local_experts", "n_routed_experts")
    routed_scaling_factor: Positive = 2.5
    swiglu_limit: float = 10.0
    linear_num_heads: Heads = 64
    linear_lower_bound: LowerBound | None = _DEFAULT_LOWER_BOUND
    linear_attn_config: BoundedSection = Field(default_factory=BoundedSection)

    latent_norms_follow_config = True
    prefers_layer_types = True
    pattern_key = "layer_types"
    full_layer_type = "indexed_attention"

    def linear_by_default(self) -> Sequence[int]:
        return self.linear_between(4)

    @property
    def dense_count(self) -> int:
        """transformers does not read first_k_dense_replace here."""
        if self.mlp_layer_types is None:
            return min(_DEFAULT_DENSE_LAYERS, self.num_hidden_layers)
        return super().dense_count

    @property
    def lower_bound(self) -> float | None:
        section = self.linear_attn_config
        bound = section.gate_lower_bound if "gate_lower_bound" in section.model_fields_set else self.linear_lower_bound
        is_safe = "linear_attn_config" in self.model_fields_set and section.safe_gate
        return _DEFAULT_LOWER_BOUND if bound is None and is_safe else bound


class PooledIndexer(SharedDsaIndexer):
    """GLM-5.3's indexer, which scores blocks of tokens by a gated mean of their keys."""

    config: Glm5NextConfig

    replacements = {
        **DsaIndexer.replacements,
        "indexer_compressor_gate.weight": "self_attn.indexer.index_kpool_compress_gate",
        "indexer_compressor_ape.weight": "self_attn.indexer.index_kpool_compress_ape",
    }

    def _check_sizes(self) -> None:
        check_blocks("index_kpool", self.config.index_kpool, self.config.index_topk)

    def _in_mtp_layer(self, layer: Scope) -> bool:
        return True  # the runtime insists

    def _picked_in_mtp_layer(self) -> int:
        return self.config.index_topk

    def metadata(self) -> Metadata:
        return super().metadata() | {
            "attention.indexer.kpool": self.config.index_kpool,
            "attention.indexer.kpool_select_tail": True,
            "attention.layer_norm_epsilon": 1e-6,  # of the keys' norm, which no config sets
        }

    def _tensors(self, layer: Scope) -> Iterator[Output]:
        config = self.config
        size = config.index_head_dim
        yield from super()._tensors(layer)
        yield layer.copy("indexer_compressor_gate.weight", Role.ROUTER, size, config.hidden_size)
        yield layer.copy("indexer_compressor_ape.weight", Role.CONSTANT, config.index_kpool, size)


class Glm5NextMla(Mla):
    adapted = scaled = ()  # the graph multiplies by attn_output directly


class Glm5NextKda(BoundedKda):
    def remarks(self) -> Iterable[Remark]:
        return ()  # this graph normalises queries and keys with transformers' epsilon


class Glm5NextMemory(Memory):
    indexer_rows = 3  # the token's own key, its gate and the pooled key


@listed
class Glm5Next(Family[Glm5NextConfig]):
    runtime = Runtime(
        memory=Glm5NextMemory,
        in_b9222=False,
        adapters="without_head",
        varying_tensors=("indexer",),
        unquantised_pattern=(
            r"hc_|indexer(\.attn_|\.proj|_compressor_(gate|ape))|ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b)\."
        ),
        q8_0_pattern=r"attn_q_[ab]|nextn\.eh_proj",
    )
    config_type = Glm5NextConfig
    # Without the tail, the first tokens attend to nothing, and llama.cpp computes NaN.
    required_settings = {"index_kpool_always_select_tail": True}
    unread_settings = {**SIGMOID_ROUTING, "mla_use_nope": True, "mhc": True}

    def parts(self) -> Sequence[Part]:
        config = self.config
        attention_layers = layers_except(config.linear_layers)
        return (
            Decoder(config, needs_head=True),
            Mhc(config, has_head=False),
            NoRope(config),
            Glm5NextMla(config, layers=attention_layers),
            PooledIndexer(config, attention_layers),
            Glm5NextKda(config, config.lower_bound),
            *deepseek_moe(config, Gating.SIGMOID),
            swiglu_clamp(config.swiglu_limit),
        )

    def metadata(self) -> Metadata:
        return {"rope.dimension_count": 0}

    def ignored(self) -> Mapping[str, str]:
        return unused_indexers(self.config, self.layer_prefix)

    def mtp_layout(self) -> MtpLayout:
        return NEXT_LAYER
