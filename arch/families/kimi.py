"""Kimi-Linear: delta attention, with latent attention and no positions in every few layers."""

from collections.abc import Sequence

from gguf import ExpertGatingFuncType as Gating
from pydantic import Field

from arch.base.component import Part
from arch.base.config import (
    Count,
    Experts,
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
from arch.base.output import Metadata
from arch.base.runtime import Runtime
from arch.base.scope import merge
from arch.families.deepseek import DeepseekConfig
from arch.parts.decoder import Decoder
from arch.parts.experts import MIXTRAL_NAMES
from arch.parts.kda import DeltaAttentionConfig, DeltaAttentionSection, KimiDeltaAttention
from arch.parts.layers import layers_except
from arch.parts.mixture import mixture
from arch.parts.mla import LatentAttention
from arch.parts.mlp import mlp_names
from arch.parts.rope import NoRope


class LinearAttentionSection(DeltaAttentionSection):
    # The publisher's form of layer_types. It counts layers from 1.
    kda_layers: list[Layers] | None = None
    full_attn_layers: list[Layers] | None = None


class KimiLinearConfig(DeepseekConfig, DeltaAttentionConfig):
    vocab_size: VocabularySize = 163840
    hidden_size: Width = 2304
    intermediate_size: Width = 9216
    moe_intermediate_size: Width = 1024
    num_hidden_layers: Layers = 27
    max_position_embeddings: Positions = aliased(1048576, "model_max_length", "max_position_embeddings")
    rms_norm_eps: NonNegative = 1e-5
    q_lora_rank: Count | None = None
    n_routed_experts: Experts = aliased(256, "num_experts", "num_local_experts")
    n_shared_experts: Count | None = aliased(1, "num_shared_experts", "n_shared_experts")
    num_experts_per_tok: Experts = aliased(8, "num_experts_per_token", "num_experts_per_tok")
    routed_scaling_factor: Positive = 2.446
    norm_topk_prob: bool | None = aliased(True, "moe_renormalize", "norm_topk_prob")
    n_group: Count | None = aliased(1, "num_expert_group", "n_group")
    linear_attn_config: LinearAttentionSection = Field(default_factory=LinearAttentionSection)

    prefers_layer_types = True
    pattern_key = "linear_attn_config"

    def why_no_effect(self, key: str) -> str | None:
        is_dense = self.dense_layers == self.num_hidden_layers
        return "no layer has experts" if key == "norm_topk_prob" and is_dense else None

    def linear_by_default(self) -> Sequence[int]:
        linear, full = self.linear_attn_config.kda_layers, self.linear_attn_config.full_attn_layers
        if linear is None or full is None:
            return [index for index in range(self.num_hidden_layers) if index == 0 or index % 4]
        if {*linear, *full} != set(range(1, self.num_hidden_layers + 1)):
            reason = f"with full_attn_layers, it must list layers 1 to num_hidden_layers ({self.num_hidden_layers})"
            raise unsupported("linear_attn_config.kda_layers", linear, reason)
        return [number - 1 for number in linear]


MIXTURE_NAMES = merge(
    MIXTRAL_NAMES,
    {"exp_probs_b.bias": "block_sparse_moe.gate.e_score_correction_bias"},
    mlp_names("block_sparse_moe.shared_experts", "_shexp"),
    mlp_names("mlp"),
    mlp_names("block_sparse_moe"),  # transformers renames the dense MLP too when it saves
)


class UnscaledLatentAttention(LatentAttention):
    scaled = ()  # attn_output is decoded in every layer, since those with delta attention would ignore its scale


class KimiLinear(Family[KimiLinearConfig]):
    architectures = ["KimiLinearForCausalLM"]
    model_types = ["kimi_linear"]
    gguf_architecture = "kimi-linear"
    runtime = Runtime(
        in_b9222=True,
        in_ollama="absent",
        adapters="without_head",
        reads_gating=True,
        unread_keys=("expert_weights_norm", "attention.q_lora_rank"),
    )
    config_type = KimiLinearConfig
    required_settings = {"norm_topk_prob": True, "q_lora_rank": None}
    unread_settings = {
        "mla_use_nope": True,
        "moe_router_activation_func": "sigmoid",
        "use_grouped_topk": True,
        "moe_layer_freq": 1,
    }

    replacements = MIXTURE_NAMES

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config, needs_head=True),
            NoRope(config),
            UnscaledLatentAttention(config, layers=layers_except(config.linear_layers)),
            KimiDeltaAttention(config),
            *mixture(config, Gating.SIGMOID),
        )

    def metadata(self) -> Metadata:
        return {"rope.dimension_count": self.config.qk_rope_head_dim}


FAMILIES = (KimiLinear,)
