"""Granite MoE: Llama's attention, routed experts, and four fixed multipliers.

Granite 4 adds Mamba-2, and Granite SWA adds sliding windows and attention sinks.
"""

from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal

from arch.base.component import Keys, Part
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
    unsupported,
)
from arch.base.family import Family
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope, merge
from arch.families import listed
from arch.families.llama import LLAMA_KINDS, llama_attention
from arch.parts.attention import AttentionSinks, GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.mlp import DenseMlp, SharedExperts
from arch.parts.moe import RoutedExperts, expert_names
from arch.parts.rope import COMMON_KINDS, NoRope, Rope
from arch.parts.ssm import AttendingLayers, Mamba2, Mamba2Config
from arch.parts.swa import SWA_KEYS, MixedSwaConfig, Swa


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


class GraniteConfig(DecoderConfig):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    ignores_rotary_fraction = True

    @property
    def multipliers(self) -> Metadata:
        return {
            "embedding_scale": self.embedding_multiplier,
            "attention.scale": self.attention_multiplier,
            "residual_scale": self.residual_multiplier,
            "logit_scale": self.logits_scaling,
        }


class GraniteMoeConfig(GraniteConfig):
    num_local_experts: Experts = 8
    num_experts_per_tok: Experts = 2

    def routed_experts(self) -> RoutedExperts:
        return RoutedExperts(self.hidden_size, self.intermediate_size, self.num_local_experts, self.num_experts_per_tok)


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
        return [self.config.routed_experts()]

    def metadata(self) -> Metadata:
        return self.config.multipliers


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
        experts = self.config.routed_experts()
        if not width:
            return [experts]
        return experts, FusedSharedExperts(hidden, width), Keys({"expert_shared_feed_forward_length": width})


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


class BaseGraniteSwaConfig(MixedSwaConfig, GraniteConfig):
    """What the dense and the MoE model with SWA have in common."""

    sliding_window: Positions | None = 128
    layer_rope_theta: list[NonNegative] | None = None

    def sliding_by_default(self) -> Sequence[int]:
        return [index for index in range(self.num_hidden_layers) if index % 4]


class LayerRope(Rope):
    """`layer_rope_theta` has a base for each layer, or 0 for no RoPE. llama.cpp has one base, and `rope_pattern`."""

    def __init__(self, config: BaseGraniteSwaConfig) -> None:
        super().__init__(config, kinds=LLAMA_KINDS)
        thetas = config.layer_rope_theta or [self.theta] * config.num_hidden_layers
        self._thetas = config.per_layer("layer_rope_theta", thetas)
        if len(set(self._thetas) - {0}) != 1:
            reason = "llama.cpp needs a layer with RoPE, and has one base for all such layers"
            raise unsupported("layer_rope_theta", thetas, reason)
        self.theta = max(self._thetas)

    def metadata(self) -> Metadata:
        return super().metadata() | {"attention.rope_pattern": [bool(theta) for theta in self._thetas]}

    def remarks(self) -> Iterator[Remark]:
        yield from super().remarks()
        if self.theta != self._given_theta:
            text = f"layer_rope_theta holds {self.theta:g}, and overrules rope_theta ({self._given_theta:g})"
            yield Remark(text, is_warning=False)


class UnsplitSharedExperts(SharedExperts):
    """`granite_swa` takes gate and up as one matrix, under the name of up."""

    def metadata(self) -> Metadata:
        return {"expert_shared_feed_forward_length": self.width}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        yield layer.copy("ffn_up_shexp.weight", Role.MLP, 2 * self.width, self.hidden)
        yield layer.copy("ffn_down_shexp.weight", Role.MLP_DOWN, self.hidden, self.width)


def _swa_decoder(config: BaseGraniteSwaConfig) -> tuple[Part, ...]:
    """The decoder of `granite_swa`, up to its MLPs."""
    bias = config.attention_bias
    return (
        Decoder(config),
        LayerRope(config),
        GroupedAttention(config, interleave=True, qkv_bias=bias, output_bias=bias),
        AttentionSinks(config.num_attention_heads),
        Swa(config),
        Keys(config.multipliers),
    )


class GraniteMoeSwaConfig(BaseGraniteSwaConfig, GraniteMoeSharedConfig):
    pass


@listed
class GraniteMoeSwa(Family[GraniteMoeSwaConfig]):
    runtime = Runtime(
        in_b9222=False, adapters="with_head", needed_keys=(*SWA_KEYS, "logit_scale"), fuses_shared_gate=True
    )
    config_type = GraniteMoeSwaConfig
    replacements = GraniteMoeShared.replacements

    def parts(self) -> Sequence[Part]:
        config = self.config
        width = config.shared_intermediate_size
        shared = [UnsplitSharedExperts(config.hidden_size, width)] if width else []
        return *_swa_decoder(config), config.routed_experts(), *shared


class GraniteSwaConfig(BaseGraniteSwaConfig):
    vocab_size: VocabularySize = 100352
    hidden_size: Width = 2560
    intermediate_size: Width = 8192
    num_hidden_layers: Layers = 24
    num_attention_heads: Heads = 20
    num_key_value_heads: Heads | None = 4
    max_position_embeddings: Positions = 8192
    rms_norm_eps: NonNegative = 1e-5
    tie_word_embeddings: bool = True
    mlp_bias: bool = False


@listed
class GraniteSwa(Family[GraniteSwaConfig]):
    config_type = GraniteSwaConfig

    def parts(self) -> Sequence[Part]:
        config = self.config
        mlp = DenseMlp(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        return *_swa_decoder(config), mlp
