"""MiniMax-M2: queries and keys normalised across all heads, and sigmoid routing in every layer."""

from collections.abc import Sequence

from gguf import ExpertGatingFuncType as Gating

from arch.base.component import Part
from arch.base.config import DecoderConfig, Experts, Heads, Layers, Positions, Positive, VocabularySize, Width, aliased
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.base.scope import merge
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.experts import MIXTRAL_NAMES, RoutedExperts
from arch.parts.rope import PartialRope
from arch.parts.routing import Routing


class MiniMaxM2Config(DecoderConfig):
    vocab_size: VocabularySize = 200064
    hidden_size: Width = 3072
    intermediate_size: Width = 1536
    num_hidden_layers: Layers = 62
    num_attention_heads: Heads = 48
    num_key_value_heads: Heads | None = 8
    head_dim: Width = 128
    max_position_embeddings: Positions = 196608
    rope_theta: Positive = 5e6
    rotary_dim: Width | None = None
    num_local_experts: Experts = aliased(256, "num_experts", "num_local_experts")
    num_experts_per_tok: Experts = 8

    @property
    def rotary_fraction(self) -> float:
        return self.partial_rotary_factor or (self.rotary_dim or self.head_dim) / self.head_dim


class MiniMaxM2(Family[MiniMaxM2Config]):
    architectures = ["MiniMaxM2ForCausalLM"]
    model_types = ["minimax_m2"]
    gguf_architecture = "minimax-m2"
    runtime = Runtime(
        in_b9222=True,
        in_ollama="proven",
        adapters="with_head",
        reads_gating=True,
        unread_keys=("expert_weights_norm", "expert_weights_scale"),
    )
    config_type = MiniMaxM2Config
    unread_settings = {
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "sliding_window": None,
        "attention_bias": False,
        "layernorm_full_attention_beta": 1,
        "layernorm_mlp_beta": 1,
    }

    replacements = merge(
        MIXTRAL_NAMES,
        {"exp_probs_b.bias": ("block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias")},
    )

    def parts(self) -> Sequence[Part]:
        config = self.config
        count, used = config.num_local_experts, config.num_experts_per_tok
        experts = RoutedExperts(config.hidden_size, config.intermediate_size, count, used)
        return (
            Decoder(config, needs_head=True),
            PartialRope(config),
            GroupedAttention(config, qk_norm="whole"),
            experts,
            Routing(experts, Gating.SIGMOID, normalise=True, has_bias=True),
        )


FAMILIES = (MiniMaxM2,)
