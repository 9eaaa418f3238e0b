"""Granite MoE: Llama's attention, routed experts, and four fixed multipliers. Granite 4 adds Mamba-2."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from arch.base.component import Keys, Part
from arch.base.config import Count, DecoderConfig, Experts, Positive, Width, aliased
from arch.base.family import Family
from arch.base.output import Metadata, Output, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope, merge
from arch.families import listed
from arch.families.llama import llama_attention
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.mlp import DenseMlp, SharedExperts
from arch.parts.moe import RoutedExperts, expert_names
from arch.parts.rope import COMMON_KINDS, NoRope, Rope
from arch.parts.ssm import AttendingLayers, Mamba2, Mamba2Config


class FusedMlp(DenseMlp):
    """The replacement table names one matrix for both gate and up. The gate is its first half."""

    def _projection(self, layer: Scope, module: str, role: Role, rows: int, columns: int) -> list[Output]:
        if role is Role.MLP_DOWN:
            return super()._projection(layer, module, role, rows, columns)
        name = f"{module}.weight"
        start = 0 if module.startswith("ffn_gate") else rows
        fused = layer.source(name, 2 * rows, columns)
        return [layer.output(name, role, fused.slice(0, start, start + rows))]


class FusedSharedExperts(FusedMlp, SharedExperts):
    pass


class GraniteMoeConfig(DecoderConfig):
    num_local_experts: Experts = 8
    num_experts_per_tok: Experts = 2
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    ignores_rotary_fraction = True


@listed
class GraniteMoe(Family[GraniteMoeConfig]):
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head", needed_keys=("logit_scale",))
    config_type: ClassVar[type[GraniteMoeConfig]] = GraniteMoeConfig

    replacements = merge(
        {
            "ffn_gate_inp": ("block_sparse_moe.router.layer", "block_sparse_moe.router"),
            "ffn_gate_up_exps.weight": "block_sparse_moe.input_linear.weight",
            "ffn_down_exps.weight": "block_sparse_moe.output_linear.weight",
            # llm-compressor's linear layer for each expert.
            "ffn_gate_up_exp": ("block_sparse_moe.input_linear.{}", "block_sparse_moe.input_linear.experts.{}"),
        },
        expert_names("block_sparse_moe"),
        {"ffn_down_exp": ("block_sparse_moe.output_linear.{}", "block_sparse_moe.output_linear.experts.{}")},
    )

    def parts(self) -> Sequence[Part]:
        return *llama_attention(self.config, self.config.attention_bias), *self._feed_forward()

    def _feed_forward(self) -> Sequence[Part]:
        config = self.config
        count, used = config.num_local_experts, config.num_experts_per_tok
        return [RoutedExperts(config.hidden_size, config.intermediate_size, count, used)]

    def metadata(self) -> Metadata:
        return {
            "embedding_scale": self.config.embedding_multiplier,
            "attention.scale": self.config.attention_multiplier,
            "residual_scale": self.config.residual_multiplier,
            "logit_scale": self.config.logits_scaling,
        }


class GraniteMoeSharedConfig(GraniteMoeConfig):
    shared_intermediate_size: Count = 0


@listed
class GraniteMoeShared(GraniteMoe):
    config_type = GraniteMoeSharedConfig
    config: GraniteMoeSharedConfig

    replacements = merge(
        GraniteMoe.replacements,
        dict.fromkeys(("ffn_gate", "ffn_up", "ffn_gate_shexp", "ffn_up_shexp"), "shared_mlp.input_linear"),
        dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear"),
    )

    def _feed_forward(self) -> Sequence[Part]:
        hidden, width = self.config.hidden_size, self.config.shared_intermediate_size
        if not self.config.num_local_experts:
            return FusedMlp(hidden, width), Keys({"feed_forward_length": width})
        shared = FusedSharedExperts(hidden, width), Keys({"expert_shared_feed_forward_length": width})
        return *super()._feed_forward(), *(shared if width else ())


class GraniteMoeHybridConfig(Mamba2Config, GraniteMoeSharedConfig):
    # The dense models have the shared MLP alone.
    num_local_experts: Experts | Literal[0] = 8
    num_experts_per_tok: Experts | Literal[0] = 2
    shared_intermediate_size: Width = 1024
    position_embedding_type: str | None = None
    layer_types: list[Literal["mamba", "linear_attention", "attention", "full_attention"]] | None = aliased(
        None, "layers_block_type", "layer_types"
    )

    @property
    def attending_layers(self) -> list[int]:
        kinds = [] if self.layer_types is None else self.per_layer("layer_types", self.layer_types)
        return [index for index, kind in enumerate(kinds) if kind in ("attention", "full_attention")]

    @property
    def has_rope(self) -> bool:
        return self.position_embedding_type == "rope"


@listed
class GraniteMoeHybrid(GraniteMoeShared):
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head", needed_keys=("ssm.inner_size",))
    config_type = GraniteMoeHybridConfig
    config: GraniteMoeHybridConfig
    required_settings = {"mamba_expand": 2, "mamba_proj_bias": False}

    def parts(self) -> Sequence[Part]:
        config = self.config
        attending = config.attending_layers
        bias = config.attention_bias
        mamba = set(range(config.num_hidden_layers)).difference(attending)
        return (
            Decoder(config),
            Rope(config, kinds=(*COMMON_KINDS, "llama3")) if config.has_rope else NoRope(config),
            Keys({"rope.scaling.finetuned": config.has_rope}),  # this architecture's switch for RoPE
            Mamba2(config, mamba),
            GroupedAttention(config, interleave=config.has_rope, qkv_bias=bias, output_bias=bias, layers=attending),
            AttendingLayers(config, attending, mamba, "layer_types"),
            *self._feed_forward(),
        )

    def variant(self) -> GraniteMoeShared:
        """Some of Granite 4 have this class and no Mamba layer, which llama.cpp's hybrid cannot run."""
        is_plain = self.config.has_rope and len(self.config.attending_layers) == self.config.num_hidden_layers
        return GraniteMoeShared(self.config) if is_plain else self
