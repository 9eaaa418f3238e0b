"""GLM-4.5 to 4.7 and Solar Open with GQA, GLM-4.7-Flash with MLA, and GLM-5 with DSA."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from gguf import ExpertGatingFuncType as Gating

from arch.base.component import Part
from arch.base.config import (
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
)
from arch.base.family import Family, MtpLayout
from arch.base.mtp import NEXT_LAYER
from arch.base.output import Remark
from arch.base.runtime import Description, Runtime
from arch.errors import ArchError
from arch.families import listed
from arch.families.deepseek import DeepseekV3, DeepseekV3Config, DeepseekV32Config, WithoutIndexer
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.dsa import SharedDsaConfig, SharedDsaIndexer, unused_indexers
from arch.parts.mla import GlmDsaRope
from arch.parts.moe import EXPERT_COUNT_KEYS, SIGMOID_ROUTING, DeepseekMoeConfig, deepseek_moe
from arch.parts.mrope import Mrope
from arch.parts.rope import PartialRope, Rope


def _glm4moe_for_ollama(family: Family[DecoderConfig], description: Description) -> tuple[Description, list[Remark]]:
    if not family.config.attention_bias:
        raise ArchError(
            "config.json: attention_bias is false, and --target ollama runs this model only with those biases. "
            "Leave out --target, and use llama.cpp."
        )
    return description, []


class Glm4MoeConfig(DeepseekMoeConfig):
    vocab_size: VocabularySize = 151552
    intermediate_size: Width = 10944
    num_hidden_layers: Layers = 46
    num_attention_heads: Heads = 96
    num_key_value_heads: Heads | None = 8
    max_position_embeddings: Positions = 131072
    rms_norm_eps: NonNegative = 1e-5
    partial_rotary_factor: Positive | None = 0.5
    use_qk_norm: bool = False


@listed
class Glm4Moe(Family[Glm4MoeConfig]):
    """GLM-4.5, 4.6, 4.7 and Air: grouped-query attention before DeepSeek V3's experts."""

    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head", for_ollama=_glm4moe_for_ollama)
    config_type: ClassVar[type[Glm4MoeConfig]] = Glm4MoeConfig
    unread_settings = SIGMOID_ROUTING
    rope_type: ClassVar[type[PartialRope]] = PartialRope

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config, ffn_norm="post_attention_norm"),
            self.rope_type(config),
            GroupedAttention(
                config, qkv_bias=config.attention_bias, qk_norm="per_head" if config.use_qk_norm else None
            ),
            *deepseek_moe(config, Gating.SIGMOID),
        )

    def mtp_layout(self) -> MtpLayout:
        return NEXT_LAYER


class Glm4vMoeConfig(Glm4MoeConfig):
    vocab_size: VocabularySize = 151424
    max_position_embeddings: Positions = 65536
    attention_bias: bool = True


@listed
class Glm4vMoe(Glm4Moe):
    """The text model of GLM-4.5V and 4.6V."""

    config_type = Glm4vMoeConfig
    required_settings = {"use_qk_norm": False}
    rope_type = Mrope


class SolarOpenConfig(DeepseekMoeConfig):
    vocab_size: VocabularySize = 196608
    num_hidden_layers: Layers = 48
    num_attention_heads: Heads = 64
    num_key_value_heads: Heads | None = 8
    head_dim: Width = 128
    max_position_embeddings: Positions = 131072
    rms_norm_eps: NonNegative = 1e-5
    rope_theta: Positive = 1e6
    moe_intermediate_size: Width = 1280
    n_routed_experts: Experts = aliased(128, "num_local_experts", "n_routed_experts")
    first_k_dense_replace: Count = 0

    @property
    def dense_count(self) -> int:
        return 0


@listed
class SolarOpen(Family[SolarOpenConfig]):
    """GLM-4.5 with RoPE over whole heads, and experts in every layer."""

    config_type = SolarOpenConfig
    unread_settings = {**SIGMOID_ROUTING, "first_k_dense_replace": 0, "use_qk_norm": False}

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config, ffn_norm="post_attention_norm"),
            Rope(config),
            GroupedAttention(config, qkv_bias=config.attention_bias),
            *deepseek_moe(config, Gating.SIGMOID),
        )


class Glm4MoeLiteConfig(DeepseekV3Config):
    vocab_size: VocabularySize = 154880
    hidden_size: Width = 2048
    intermediate_size: Width = 10240
    moe_intermediate_size: Width = 1536
    num_hidden_layers: Layers = 47
    num_attention_heads: Heads = 20
    max_position_embeddings: Positions = 202752
    rms_norm_eps: NonNegative = 1e-5
    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Width = 192
    v_head_dim: Width | None = 256
    n_routed_experts: Experts = aliased(64, *EXPERT_COUNT_KEYS)
    num_experts_per_tok: Experts = 4
    routed_scaling_factor: Positive = 1.8
    n_group: Count | None = 1
    topk_group: Count | None = 1
    first_k_dense_replace: Count = 1

    prefers_layer_types = True
    ignores_rotary_fraction = False


@listed
class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash: DeepSeek V3, except for its defaults."""

    config_type = Glm4MoeLiteConfig


class GlmMoeDsaConfig(DeepseekV32Config, SharedDsaConfig):
    vocab_size: VocabularySize = 154880
    hidden_size: Width = 6144
    intermediate_size: Width = 12288
    num_hidden_layers: Layers = 78
    num_attention_heads: Heads = 64
    max_position_embeddings: Positions = 202752
    rms_norm_eps: NonNegative = 1e-5
    q_lora_rank: Count | None = 2048
    qk_nope_head_dim: Width = 192
    v_head_dim: Width | None = 256
    n_group: Count | None = 1
    topk_group: Count | None = 1
    index_n_heads: Heads = 32


@listed
class GlmMoeDsa(DeepseekV3):
    """GLM-5: DeepSeek V3 with sparse attention, whose indexers may serve several layers."""

    runtime = Runtime(
        in_b9222=False, older_family=WithoutIndexer, adapters="without_head", varying_tensors=("indexer",)
    )
    config_type = GlmMoeDsaConfig
    config: GlmMoeDsaConfig
    rope_type = GlmDsaRope
    unread_settings = {**SIGMOID_ROUTING, "rope_interleave": True, "indexer_rope_interleave": True}

    def parts(self) -> Sequence[Part]:
        return *super().parts(), SharedDsaIndexer(self.config)

    def remarks(self) -> Iterator[Remark]:
        yield Remark(
            "llama.cpp b9222 and older run no indexer, "
            f"and are exact only up to index_topk ({self.config.index_topk}) tokens",
            is_warning=False,
        )

    def ignored(self) -> Mapping[str, str]:
        return unused_indexers(self.config, self.layer_prefix)
