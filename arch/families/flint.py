"""Flint: sinks in every layer, and RoPE in the sliding ones only."""

from collections.abc import Collection, Mapping, Sequence

from arch.base.component import Keys, Part, UnreadKeys
from arch.base.config import Count, Experts, Heads, Layers, Positions, VocabularySize, Width
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.families import listed
from arch.parts.attention import AttentionSinks, GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.layers import all_but_every
from arch.parts.mlp import mlp_names
from arch.parts.moe import MoeConfig, moe_block
from arch.parts.rope import Rope
from arch.parts.swa import SWA_KEYS, MixedSwaConfig, Swa


class FlintConfig(MixedSwaConfig, MoeConfig):
    vocab_size: VocabularySize = 150144
    hidden_size: Width = 2048
    intermediate_size: Width = 6144
    num_hidden_layers: Layers = 49
    num_key_value_heads: Heads = 4
    head_dim: Width = 128
    max_position_embeddings: Positions = 262144
    sliding_window: Positions = 513
    shared_expert_intermediate_size: Count = 1024
    num_experts_per_tok: Experts = 6
    norm_topk_prob: bool = True
    decoder_sparse_step: Layers = 1
    mlp_only_layers: list[Count] | None = None

    dense_key = "mlp_only_layers / decoder_sparse_step"

    def sliding_by_default(self) -> Sequence[int]:
        return [index for index in range(2, self.num_hidden_layers - 1) if index % 4 != 1]

    @property
    def dense_layers(self) -> Collection[int]:
        mlp_only = [0, 1] if self.mlp_only_layers is None else self.mlp_only_layers
        return sorted({*mlp_only, *all_but_every(self.decoder_sparse_step, self.num_hidden_layers)})


@listed
class Flint(Family[FlintConfig]):
    runtime = Runtime(in_b9222=False, adapters="with_head", needed_keys=(*SWA_KEYS, "attention.rope_pattern"))
    config_type = FlintConfig
    required_settings = {"attention_bias": False}
    replacements = {"attn_sinks.weight": "self_attn.softmax_offset", **mlp_names("mlp.shared_expert", "_shexp")}

    def parts(self) -> Sequence[Part]:
        config = self.config
        shared = config.shared_expert_intermediate_size
        full = [index for index, slides in enumerate(config.window_pattern) if not slides]
        fixed = {"router_score_function": "sigmoid", "router_expert_bias": False, "softmax_type": "learnable"}
        unread = {key: (value, "its own code") for key, value in fixed.items()}
        return (
            Decoder(config, needs_head=True),
            Rope(config),
            GroupedAttention(config, qk_norm="per_head"),
            Swa(config),
            AttentionSinks(config.num_attention_heads),
            *moe_block(config, normalise=config.norm_topk_prob, has_bias=False, shared_width=shared),
            Keys({"attention.rope_pattern": config.window_pattern}),
            UnreadKeys(config, {**unread, "no_rope_layer_indices": (full, "layer_types")}),
        )

    def ignored(self) -> Mapping[str, str]:
        return {r".*\.mlp\.gate\.expert_bias": "routing biases that this model does not use"}
