"""Muse Spark: latent experts, gated residuals, and RoPE in the sliding layers only."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
    unsupported,
)
from arch.base.family import Family
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.families import listed
from arch.parts.attention import AttentionGate, GroupedAttention
from arch.parts.decoder import Decoder, Norms
from arch.parts.moe import LatentProjections, RoutedExperts, Routing
from arch.parts.rope import Rope
from arch.parts.swa import MixedSwaConfig, Swa
from arch.repack import Constant, Map, Repacker

_MIN_ALPHA_SQUARED = 1e-3


class MuseSparkConfig(MixedSwaConfig):
    layer_rope_theta: list[NonNegative] | None = None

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

    def sliding_by_default(self) -> Sequence[int]:
        """All but the last layer and every fourth before it. The default of RoPE is the same, whatever slides."""
        last = self.num_hidden_layers - 1
        return [index for index in range(last) if (last - index) % 4]

    @property
    def rotating_layers(self) -> Sequence[int]:
        if self.layer_rope_theta is None:
            return self.sliding_by_default()
        return [index for index, theta in enumerate(self.per_layer("layer_rope_theta", self.layer_rope_theta)) if theta]


class SlidingLayerRope(Rope):
    """RoPE in the layers that have an entry in `layer_rope_theta`. llama.cpp gives it to the sliding layers."""

    config: MuseSparkConfig

    def __init__(self, config: MuseSparkConfig) -> None:
        super().__init__(config, kinds=("dynamic",))  # llama.cpp scales no sliding layer
        if config.rotating_layers != config.sliding_layers:
            reason = "llama.cpp has RoPE in the layers that slide by layer_types, and in no others"
            raise unsupported("layer_rope_theta", config.layer_rope_theta, reason)

    def metadata(self) -> Metadata:
        return super().metadata() | {"rope.freq_base_swa": self.theta}

    def remarks(self) -> Iterator[Remark]:
        yield from super().remarks()
        if others := set(self.config.layer_rope_theta or ()) - {0, self.theta}:
            yield Remark(
                f"layer_rope_theta holds {min(others):g}, but transformers and the file rotate every layer by "
                f"{self.key}.rope_theta ({self.theta:g}). Make them agree."
            )


@dataclass(frozen=True)
class WeightlessQkNorms(Part):
    """Norms on each head's queries and keys, for a runtime that wants weights where the checkpoint has none."""

    head_size: int
    query_scale: float

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield layer.output("attn_q_norm.weight", Role.CONSTANT, Constant((self.query_scale,) * self.head_size))
        yield layer.output("attn_k_norm.weight", Role.CONSTANT, Constant((1.0,) * self.head_size))


def _sigmoid(of: Repacker) -> Repacker:
    return Map(of.scale(-1).exp().add(1), "reciprocal")


@dataclass(frozen=True)
class GatedResiduals(Part):
    """The residual connections weigh the stream and the sublayer's output, element by element.

    One gate gives both weights, whose squares sum to 1: beta for the output, and alpha for the stream.
    """

    hidden: int
    temperature: float

    replacements = {
        "attn_resid_beta.weight": "post_attention_residual_gate.gate",
        "ffn_resid_beta.weight": "post_feedforward_residual_gate.gate",
    }

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        for sublayer in ("attn", "ffn"):
            gate = layer.source(f"{sublayer}_resid_beta.weight", self.hidden).scale(1 / self.temperature)
            beta = _sigmoid(gate)
            # This is 1 - beta^2, without the loss of digits where beta is near 1.
            square = _sigmoid(gate.scale(-1)).times(beta.add(1))
            alpha = Map(Map(square, "maximum", _MIN_ALPHA_SQUARED), "sqrt")
            yield layer.output(f"{sublayer}_resid_alpha.weight", Role.CONSTANT, alpha)
            yield layer.output(f"{sublayer}_resid_beta.weight", Role.CONSTANT, beta)


class _AdaptedProjections(LatentProjections):
    adapted = ("ffn_latent_down", "ffn_latent_up")


@listed
class MuseSpark(Family[MuseSparkConfig]):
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
            SlidingLayerRope(config),
            Swa(config),
            GroupedAttention(config, interleave=True),
            WeightlessQkNorms(config.head_dim, config.qk_scale_factor),
            AttentionGate(hidden, config.num_attention_heads * config.head_dim),
            experts,
            Routing(experts, Gating.SIGMOID, scale=config.routed_scaling_factor),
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
