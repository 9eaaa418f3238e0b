"""K-EXAONE: DeepSeek V3's experts, and RoPE in the sliding layers only."""

from collections.abc import Collection, Sequence
from typing import Annotated

from pydantic import Field

from arch.base.component import Part, UnreadKeys
from arch.base.config import Count, Experts, Heads, Layers, NonNegative, Positive, VocabularySize, Width
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.layers import all_but_every
from arch.parts.moe import MoeConfig, moe_block
from arch.parts.rope import COMMON_KINDS, Rope
from arch.parts.swa import MixedSwaConfig, Swa


class ExaoneMoeConfig(MixedSwaConfig, MoeConfig):
    vocab_size: VocabularySize = 102400
    intermediate_size: Width = 16384
    num_key_value_heads: Heads = 32
    rms_norm_eps: NonNegative = 1e-5
    sliding_window_pattern: Layers | Annotated[str, Field(pattern="^[LG]+$")] = 4  # a period, or local and global
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Width = 1024
    num_experts: Experts = 64
    num_shared_experts: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    n_group: Experts = 1
    topk_group: Experts = 1

    def sliding_by_default(self) -> Sequence[int]:
        if isinstance(pattern := self.sliding_window_pattern, int):
            return all_but_every(pattern, self.num_hidden_layers)
        return [index for index in range(self.num_hidden_layers) if pattern[index % len(pattern)] == "L"]

    def dense_by_default(self) -> Collection[int]:
        return range(self.first_k_dense_replace)


@listed
class ExaoneMoe(Family[ExaoneMoeConfig]):
    runtime = Runtime(
        in_b9222=True,
        b9222_window_period=4,
        in_ollama="absent",
        adapters="with_head",
        needed_keys=("attention.sliding_window", "expert_gating_func"),
        reads_gating=True,
    )
    config_type = ExaoneMoeConfig
    unread_settings = {"attention_bias": False, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    replacements = {"exp_probs_b.bias": "mlp.e_score_correction_bias"}

    def parts(self) -> Sequence[Part]:
        config = self.config
        is_sparse = [index not in config.dense_layers for index in range(config.num_hidden_layers)]
        return (
            Decoder(config, needs_head=True),
            Rope(config, kinds=(*COMMON_KINDS, "llama3")),
            GroupedAttention(config, qk_norm="per_head"),
            Swa(config),
            *moe_block(
                config,
                normalise=config.norm_topk_prob,
                scale=config.routed_scaling_factor,
                groups=(config.n_group, config.topk_group),
                shared_width=config.num_shared_experts * config.moe_intermediate_size,
            ),
            UnreadKeys(config, {"is_moe_layer": (is_sparse, "mlp_layer_types or first_k_dense_replace")}),
        )
