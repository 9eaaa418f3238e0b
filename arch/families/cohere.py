"""Cohere's Command A+ and North: the experts work beside attention, from the same norm."""

from collections.abc import Collection, Sequence
from typing import Literal

from gguf import ExpertGatingFuncType as Gating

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
    unsupported,
)
from arch.base.family import Family
from arch.base.output import Metadata, Output
from arch.base.runtime import Runtime
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.layers import all_but_every
from arch.parts.moe import MoeConfig, moe_block
from arch.parts.rope import Rope
from arch.parts.swa import MixedSwaConfig, Swa


class CohereMoeConfig(MixedSwaConfig, MoeConfig):
    vocab_size: VocabularySize = 256000
    hidden_size: Width = 8192
    intermediate_size: Width = 22528
    prefix_dense_intermediate_size: Width | None = None
    num_hidden_layers: Layers = 40
    num_attention_heads: Heads = 64
    head_dim: Width = 128
    max_position_embeddings: Positions = 8192
    layer_norm_eps: NonNegative = 1e-5
    rms_norm_eps: Positive | None = None  # type: ignore[assignment]  # without it, the norms subtract the mean
    tie_word_embeddings: bool = True
    logit_scale: Positive = 0.0625
    sliding_window_pattern: Layers = 4
    prefix_dense_sliding_window_pattern: Layers = 1
    first_k_dense_replace: Count = 0
    num_experts: Experts = 8
    num_experts_per_tok: Experts = 2
    num_shared_experts: Count = 0
    shared_expert_combination_strategy: Literal["average", "sum"] = "average"
    expert_selection_fn: Literal["softmax", "sigmoid"] = "softmax"
    norm_topk_prob: bool = True

    def sliding_by_default(self) -> Sequence[int]:
        dense = min(self.first_k_dense_replace, self.num_hidden_layers)
        in_prefix = all_but_every(self.prefix_dense_sliding_window_pattern, dense)
        after_prefix = all_but_every(self.sliding_window_pattern, self.num_hidden_layers - dense)
        return in_prefix + [dense + index for index in after_prefix]

    def dense_by_default(self) -> Collection[int]:
        return range(self.first_k_dense_replace)

    @property
    def dense_width(self) -> int:
        return self.prefix_dense_intermediate_size or self.intermediate_size

    @property
    def expert_width(self) -> int:
        return self.intermediate_size

    @property
    def expert_scale(self) -> float:
        """The runtime always averages the routed and the shared experts, so for their sum both are doubled."""
        return 2.0 if self.num_shared_experts and self.shared_expert_combination_strategy == "sum" else 1.0


class ParallelDecoder(Decoder):
    config: CohereMoeConfig

    def metadata(self) -> Metadata:
        metadata = super().metadata() | {"logit_scale": self.config.logit_scale}
        if self.config.rms_norm_eps is None:
            del metadata["attention.layer_norm_rms_epsilon"]
            metadata["attention.layer_norm_epsilon"] = self.config.layer_norm_eps
        return metadata


@listed
class CohereMoe(Family[CohereMoeConfig]):
    runtime = Runtime(in_b9222=False, adapters="with_head", needed_keys=("attention.sliding_window", "logit_scale"))
    config_type = CohereMoeConfig
    required_settings = {"attention_bias": False}
    unread_settings = {"use_qk_norm": False, "use_parallel_block": True, "use_gated_activation": True, "rotary_pct": 1}

    def parts(self) -> Sequence[Part]:
        config = self.config
        period = config.prefix_dense_sliding_window_pattern
        if period != 1 and set(config.dense_layers) - set(config.sliding_layers):
            raise unsupported("prefix_dense_sliding_window_pattern", period, "llama.cpp has RoPE in every dense layer")
        gating = Gating[config.expert_selection_fn.upper()]
        return (
            ParallelDecoder(config, ffn_norm=None),
            Rope(config),
            GroupedAttention(config),
            Swa(config),
            *moe_block(
                config,
                gating,
                normalise=config.norm_topk_prob or gating is Gating.SOFTMAX,
                scale=config.expert_scale,
                has_bias=False,
                shared_width=config.num_shared_experts * config.expert_width or None,
            ),
        )

    def repack(self, output: Output) -> Output:
        return output.scaled(self.config.expert_scale) if output.module == "ffn_down_shexp" else output
