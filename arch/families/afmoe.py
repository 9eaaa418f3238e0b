"""Arcee's Trinity: gated attention, four norms in a layer, and RoPE in the sliding ones only."""

from collections.abc import Collection, Sequence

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
from arch.base.output import Output, Role
from arch.base.runtime import Runtime
from arch.families import listed
from arch.parts.attention import AttentionGate, GroupedAttention
from arch.parts.decoder import SandwichDecoder
from arch.parts.layers import all_but_every
from arch.parts.moe import MoeConfig, moe_block
from arch.parts.rope import Rope
from arch.parts.swa import MixedSwaConfig, Swa


class AfmoeConfig(MixedSwaConfig, MoeConfig):
    vocab_size: VocabularySize = 200192
    hidden_size: Width = 2048
    intermediate_size: Width = 6144
    num_attention_heads: Heads = 16
    head_dim: Width | None = 128
    max_position_embeddings: Positions = 16384
    rms_norm_eps: NonNegative = 1e-5
    sliding_window: Positions | None = 1024
    global_attn_every_n_layers: Layers = 4
    mup_enabled: bool = False
    moe_intermediate_size: Width = 1408
    num_dense_layers: Count = 1
    num_experts: Experts = 64
    num_experts_per_tok: Experts = 6
    num_shared_experts: Count = 2
    route_scale: Positive = 1.0

    def sliding_by_default(self) -> Sequence[int]:
        return all_but_every(self.global_attn_every_n_layers, self.num_hidden_layers)

    @property
    def dense_layers(self) -> Collection[int]:
        return range(self.num_dense_layers)


@listed
class Afmoe(Family[AfmoeConfig]):
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head", needed_keys=("expert_shared_count",))
    config_type = AfmoeConfig
    required_settings = {"attention_bias": False}
    unread_settings = {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "num_expert_groups": 1}
    replacements = {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_mlp_layernorm",
        "post_ffw_norm": "post_mlp_layernorm",
        "ffn_gate_inp": "mlp.router.gate",
        "exp_probs_b.bias": "mlp.expert_bias",
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        shared = config.num_shared_experts * config.moe_intermediate_size
        if config.sliding_layers != all_but_every(4, config.num_hidden_layers):
            key = "layer_types" if config.layer_types else "global_attn_every_n_layers"
            raise unsupported(key, getattr(config, key), "llama.cpp leaves RoPE out of every fourth layer")
        return (
            SandwichDecoder(config, needs_head=not config.mup_enabled),
            Rope(config),
            GroupedAttention(config, qk_norm="per_head"),
            AttentionGate(config.hidden_size, config.num_attention_heads * config.head_size),
            Swa(config),
            *moe_block(config, scale=config.route_scale, shared_width=shared),
        )

    def repack(self, output: Output) -> Output:
        # The runtime always scales the embedding.
        is_unscaled = output.role is Role.EMBEDDING and not self.config.mup_enabled
        return output.scaled(self.config.hidden_size**-0.5) if is_unscaled else output
