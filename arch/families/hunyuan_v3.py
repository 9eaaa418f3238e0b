"""Hy3: Qwen3's attention before sigmoid-routed experts and a shared one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from gguf import ExpertGatingFuncType as Gating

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
from arch.base.output import Output, Remark
from arch.base.runtime import Runtime
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.experts import RoutedExperts
from arch.parts.layers import layers_except, layers_of
from arch.parts.mlp import DenseMlp, SharedExperts, mlp_names
from arch.parts.rope import Rope
from arch.parts.routing import Routing


class HyV3Config(DecoderConfig):
    vocab_size: VocabularySize = 120832
    intermediate_size: Width = 13312
    num_hidden_layers: Layers = 80
    num_attention_heads: Heads = 64
    num_key_value_heads: Heads | None = 8
    head_dim: Width = 128
    max_position_embeddings: Positions = 131072
    rms_norm_eps: NonNegative = 1e-5
    rope_theta: Positive = 11158840.0
    num_experts: Experts = aliased(192, "num_local_experts", "num_experts")
    num_experts_per_tok: Experts = 8
    num_shared_experts: Count = 1
    moe_intermediate_size: Width = 1536
    router_scaling_factor: Positive = 2.826
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    # The publisher's, which transformers does not read.
    expert_hidden_dim: Width | None = None
    first_k_dense_replace: Count | None = None

    ignores_rotary_fraction = True

    @property
    def dense_layers(self) -> list[int]:
        kinds = self.mlp_layer_types
        return [0] if kinds is None else layers_of("dense", self.per_layer("mlp_layer_types", kinds))


class HyV3(Family[HyV3Config]):
    architectures = ["HYV3ForCausalLM"]
    model_types = ["hy_v3"]
    gguf_architecture = "hy_v3"
    runtime = Runtime(in_b9222=False, in_ollama="absent", adapters="with_head")
    config_type = HyV3Config
    required_settings = {"attention_bias": False, "mlp_bias": False}
    unread_settings = dict.fromkeys(
        ("qk_norm", "route_norm", "moe_router_use_sigmoid", "moe_router_enable_expert_bias"), True
    )

    replacements = {
        "ffn_gate_inp": "mlp.router.gate",
        "exp_probs_b.bias": ("mlp.expert_bias", "mlp.e_score_correction_bias"),
        **mlp_names("mlp.shared_mlp", "_shexp"),
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        hidden, width, sparse = config.hidden_size, config.moe_intermediate_size, layers_except(config.dense_layers)
        if config.expert_hidden_dim not in (None, width):
            reason = f"moe_intermediate_size is {width}; set both to the width of the experts"
            raise unsupported("expert_hidden_dim", config.expert_hidden_dim, reason)
        experts = RoutedExperts(hidden, width, config.num_experts, config.num_experts_per_tok, sparse)
        shared_width = width * config.num_shared_experts or config.intermediate_size  # as in transformers
        return (
            Decoder(config),
            Rope(config),
            GroupedAttention(config, qk_norm="per_head"),
            DenseMlp(hidden, config.intermediate_size, config.dense_layers),
            experts,
            Routing(experts, Gating.SIGMOID, normalise=True, scale=config.router_scaling_factor, has_bias=True),
            SharedExperts(hidden, shared_width, sparse),
            Keys({"expert_shared_feed_forward_length": shared_width}),
        )

    def remarks(self) -> Iterator[Remark]:
        count, dense = self.config.first_k_dense_replace, self.config.dense_layers
        if count is not None and dense != list(range(min(count, self.config.num_hidden_layers))):
            text = f"first_k_dense_replace is {count}, but transformers and the file go by mlp_layer_types"
            yield Remark(f"{text}: the dense layers are {dense}", is_warning=bool(self.config.auto_map))

    def repack(self, output: Output) -> Output:
        """This architecture's routing bias has no suffix."""
        return replace(output, name=output.name.replace("exp_probs_b.bias", "exp_probs_b"))


FAMILIES = (HyV3,)
