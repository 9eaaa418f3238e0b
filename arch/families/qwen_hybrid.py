"""Qwen3-Next and Qwen3.5: GDN, with gated attention in every few layers."""

from collections.abc import Sequence
from typing import ClassVar, TypeVar

from arch.base.component import Part
from arch.base.config import Count, Experts, Heads, Layers, Positions, Positive, VocabularySize, Width
from arch.base.family import Family, MtpLayout
from arch.base.mtp import OWN_MODULE
from arch.base.output import Metadata, Output, Role
from arch.base.runtime import Runtime
from arch.families import listed
from arch.families.qwen import ALL_SPARSE, SHARED_EXPERT_NAMES, QwenMoeConfig, qwen_moe
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.gdn import FusedGdn, GdnConfig, TiledGdn
from arch.parts.layers import layers_except
from arch.parts.mlp import DenseMlp
from arch.parts.mrope import PartialInterleavedMrope
from arch.parts.rope import PartialRope

ConfigT = TypeVar("ConfigT", bound=GdnConfig, covariant=True)


class _Hybrid(Family[ConfigT]):
    """The decoder that these families share, up to its MLPs."""

    rope_type: ClassVar[type[PartialRope]]
    gdn_type: ClassVar[type[FusedGdn | TiledGdn]]

    def decoder(self) -> Part:
        return Decoder(self.config, ffn_norm="post_attention_norm")

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            self.decoder(),
            self.rope_type(config),
            self.gdn_type(config),
            GroupedAttention(config, qk_norm="per_head", gated=True, layers=layers_except(config.linear_layers)),
        )

    def repack(self, output: Output) -> Output:
        # Norms are stored as their distance from one, except that of GDN.
        if output.role is Role.NORM and not output.name.endswith(".ssm_norm.weight"):
            return output.plus_one()
        return output

    def mtp_layout(self) -> MtpLayout | None:
        return OWN_MODULE


class Qwen3NextConfig(QwenMoeConfig, GdnConfig):
    num_hidden_layers: Layers = 48
    num_key_value_heads: Heads | None = 2
    head_dim: Width = 256
    partial_rotary_factor: Positive | None = 0.25
    moe_intermediate_size: Width = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: Experts = 512
    num_experts_per_tok: Experts = 10
    norm_topk_prob: bool = True


@listed
class Qwen3Next(_Hybrid[Qwen3NextConfig]):
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head")
    config_type = Qwen3NextConfig
    replacements = SHARED_EXPERT_NAMES
    required_settings = {**ALL_SPARSE, "norm_topk_prob": True, "attention_bias": False}
    rope_type = PartialRope
    gdn_type: ClassVar[type[FusedGdn | TiledGdn]] = FusedGdn

    def parts(self) -> Sequence[Part]:
        return *super().parts(), *qwen_moe(self.config)


class Qwen35MoeConfig(Qwen3NextConfig):
    vocab_size: VocabularySize = 248320
    num_hidden_layers: Layers = 40
    num_experts: Experts = 256
    num_experts_per_tok: Experts = 8


@listed
class Qwen35Moe(Qwen3Next):
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head")
    config_type = Qwen35MoeConfig
    required_settings = {"attention_bias": False}
    unread_settings = {**ALL_SPARSE, "norm_topk_prob": True, "attn_output_gate": True}
    rope_type = PartialInterleavedMrope
    gdn_type = TiledGdn

    def metadata(self) -> Metadata:
        return {"feed_forward_length": self.config.moe_intermediate_size}  # the config has no dense width


class Qwen35Config(GdnConfig):
    vocab_size: VocabularySize = 248320
    intermediate_size: Width = 12288
    num_attention_heads: Heads = 16
    num_key_value_heads: Heads | None = 4
    head_dim: Width = 256
    max_position_embeddings: Positions = 32768
    partial_rotary_factor: Positive | None = 0.25


@listed
class Qwen35(_Hybrid[Qwen35Config]):
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head")
    config_type = Qwen35Config
    required_settings = {"attention_bias": False}
    unread_settings = {"attn_output_gate": True}
    rope_type = PartialInterleavedMrope
    gdn_type = TiledGdn

    def parts(self) -> Sequence[Part]:
        return *super().parts(), DenseMlp(self.config.hidden_size, self.config.intermediate_size)
