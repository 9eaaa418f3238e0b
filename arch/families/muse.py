"""Muse Spark: latent experts, gated residuals, and RoPE in the sliding layers only."""

from collections.abc import Sequence
from typing import Literal

from gguf import ExpertGatingFuncType as Gating
from pydantic import Field

from arch.base.component import Keys, Part
from arch.base.config import (
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    RopeSection,
    VocabularySize,
    Width,
)
from arch.base.family import Family
from arch.base.output import Output, Role
from arch.base.runtime import Runtime
from arch.parts.attention import GroupedAttention
from arch.parts.attention_extras import AttentionGate, WeightlessQkNorms
from arch.parts.decoder import Decoder, Norms
from arch.parts.experts import LatentProjections, RoutedExperts
from arch.parts.listed_rope import ListedRope, ListedRopeConfig
from arch.parts.residuals import GatedResiduals
from arch.parts.routing import Routing
from arch.parts.window import SlidingWindow


class MuseSparkConfig(ListedRopeConfig):
    vocab_size: VocabularySize = 202048
    hidden_size: Width = 8192
    intermediate_size: Width = 16384
    num_hidden_layers: Layers = 62
    num_attention_heads: Heads = 128
    num_key_value_heads: Heads = 16
    head_dim: Width = 64
    max_position_embeddings: Positions = 1048576
    rms_norm_eps: NonNegative = 1e-5
    post_norm_eps: NonNegative = 1e-8
    rope_parameters: RopeSection = Field(default_factory=lambda: RopeSection(rope_theta=500000.0))
    sliding_window: Positions | None = 2048
    qk_scale_factor: Positive = 5.4730064863875
    output_multiplier: Positive = 0.1767766952966369
    final_logit_softcapping: Positive = 20.0
    residual_gate_temperature: Positive = 0.3
    mlp_layer_types: list[Literal["sparse"]] | None = None  # llama.cpp has no dense layers here
    moe_hidden_size: Width = 4096
    moe_intermediate_size: Width = 4096
    num_local_experts: Experts = 256
    num_experts_per_tok: Experts = 8
    routed_scaling_factor: Positive = 1.0


class _AdaptedProjections(LatentProjections):
    adapted = ("ffn_latent_down", "ffn_latent_up")


class MuseSpark(Family[MuseSparkConfig]):
    architectures = ["MuseSparkForConditionalGeneration"]
    model_types = ["muse_spark", "muse_spark_text"]
    gguf_architecture = "muse-spark"
    runtime = Runtime(
        in_b9222=False,
        in_ollama="absent",
        adapters="with_head",
        q8_0_pattern=r"ffn_latent|attn_gate\.weight",
        needed_keys=("post_norm_epsilon", "logit_scale", "moe_latent_size", "rope.freq_base_swa"),
        reads_gating=True,
    )
    config_type = MuseSparkConfig
    normalises_embedding = True
    required_settings = {"attention_bias": False}
    unread_settings = {"num_shared_experts": 0}
    replacements = {
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
        "ffn_latent_down": "mlp.pre_expert_proj",
        "ffn_latent_up": "mlp.post_expert_proj",
        "ffn_pre_exp_norm": "mlp.pre_expert_norm",
        "ffn_post_exp_norm": "mlp.experts.post_expert_norm",
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        hidden = config.hidden_size
        latent = config.moe_hidden_size
        count, used = config.num_local_experts, config.num_experts_per_tok
        experts = RoutedExperts(hidden, config.moe_intermediate_size, count, used, latent=latent)
        return (
            Decoder(config, needs_head=True),
            Norms(hidden, ("post_ffw_norm",)),
            GatedResiduals(hidden, config.residual_gate_temperature),
            ListedRope(config),
            SlidingWindow(config),
            GroupedAttention(config, interleave=True),
            WeightlessQkNorms(config.head_dim, config.qk_scale_factor),
            AttentionGate(hidden, config.num_attention_heads * config.head_dim),
            experts,
            Routing(experts, Gating.SIGMOID, normalise=True, scale=config.routed_scaling_factor, has_bias=True),
            _AdaptedProjections(experts, "moe_latent_size", "ffn_latent_down", "ffn_latent_up"),
            Norms(latent, ("ffn_pre_exp_norm", "ffn_post_exp_norm")),
            Keys({"post_norm_epsilon": config.post_norm_eps, "logit_scale": config.output_multiplier}),
            Keys({"final_logit_softcapping": config.final_logit_softcapping}),
        )

    def repack(self, output: Output) -> Output:
        if output.role is Role.ROUTER:
            return output.scaled(self.config.output_multiplier)
        is_stored_around_zero = output.role is Role.NORM and output.module != "output_norm"
        return output.plus_one() if is_stored_around_zero else output


FAMILIES = (MuseSpark,)
