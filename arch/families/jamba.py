"""Jamba: Mamba with attention in every few layers, and experts in every few."""

from collections.abc import Sequence

from arch.base.component import Part
from arch.base.config import Count, Experts, Heads, Layers, Positions, VocabularySize, Width, aliased
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.layers import layers_except
from arch.parts.mlp import DenseMlp, mlp_names
from arch.parts.moe import RoutedExperts, expert_names
from arch.parts.rope import NoRope
from arch.parts.ssm import AttendingLayers, Mamba1, Mamba1Config


class JambaConfig(Mamba1Config):
    vocab_size: VocabularySize = 65536
    intermediate_size: Width = 14336
    num_key_value_heads: Heads | None = 8
    max_position_embeddings: Positions = 262144
    num_experts: Experts = aliased(16, "num_local_experts", "num_experts")
    num_experts_per_tok: Experts = 2
    expert_layer_period: Layers = 2
    expert_layer_offset: Count = 1
    attn_layer_period: Layers = 8
    attn_layer_offset: Count = 4

    def periodic_layers(self, period: int, offset: int) -> list[int]:
        return [index for index in range(self.num_hidden_layers) if index % period == offset]


@listed
class Jamba(Family[JambaConfig]):
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head", needed_keys=("ssm.inner_size",))
    config_type = JambaConfig
    required_settings = {"mamba_expand": 2, "mamba_proj_bias": False}
    unread_settings = {"sliding_window": None}

    replacements = {
        "output_norm": "model.final_layernorm",
        "ffn_norm": "pre_ff_layernorm",
        "ffn_gate_inp": "feed_forward.router",
        **mlp_names("feed_forward"),
        **expert_names("feed_forward"),
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        hidden, width, count = config.hidden_size, config.intermediate_size, config.num_experts
        attending = config.periodic_layers(config.attn_layer_period, config.attn_layer_offset)
        mamba = set(range(config.num_hidden_layers)).difference(attending)
        sparse = config.periodic_layers(config.expert_layer_period, config.expert_layer_offset) if count > 1 else []
        experts = [RoutedExperts(hidden, width, count, config.num_experts_per_tok, sparse)] if sparse else []
        return (
            Decoder(config),
            NoRope(config),
            Mamba1(config, mamba),
            GroupedAttention(config, square=True, layers=attending),
            AttendingLayers(config, attending, mamba, "attn_layer_offset" if mamba else "attn_layer_period"),
            DenseMlp(hidden, width, layers_except(sparse)),
            *experts,
        )
