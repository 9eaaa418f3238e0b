"""Kimi K3: Kimi-Linear with attention residuals, latent experts and gates. K3.1 adds an indexer.

transformers has no class for them, so the defaults are those of the publisher's code.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, TypeVar

from gguf import ExpertGatingFuncType as Gating
from pydantic import AliasPath, Field

from arch.base.component import Part
from arch.base.config import (
    Count,
    Experts,
    Heads,
    Layers,
    NonNegative,
    Positions,
    Positive,
    Width,
    aliased,
    unsupported,
)
from arch.base.family import Family
from arch.base.output import Metadata, Output, Remark
from arch.base.runtime import Runtime
from arch.families.kimi import MIXTURE_NAMES, KimiLinearConfig, LinearAttentionSection
from arch.parts.attention_extras import AttentionGate
from arch.parts.attention_residuals import AttentionResiduals
from arch.parts.decoder import Decoder, Norms
from arch.parts.experts import LatentProjections
from arch.parts.indexer import Indexer, IndexerConfig
from arch.parts.kda import KimiK3DeltaAttention, LowerBound
from arch.parts.layers import layers_except
from arch.parts.mixture import mixture, routed_experts
from arch.parts.mla import LatentAttention
from arch.parts.rope import NoRope, rope_section

# The graph multiplies by all other matrices directly.
_ADAPTED = ("token_embd", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_NEEDED_KEYS = (
    "ssm.conv_kernel",
    "kda.head_dim",
    "expert_gating_func",
    "expert_shared_count",
    "attn_res.block_size",
    "activation.situ_beta",
    "activation.situ_linear_beta",
)


class K3LinearSection(LinearAttentionSection):
    kda_layers: list[Layers]
    full_attn_layers: list[Layers]
    gate_lower_bound: LowerBound | None = None
    use_full_rank_gate: bool = False


class KimiK3Config(KimiLinearConfig):
    hidden_size: Width = 4096
    intermediate_size: Width = 11008
    num_hidden_layers: Layers = 32
    max_position_embeddings: Positions = aliased(4096, "max_position_embeddings", "model_max_length")
    rms_norm_eps: NonNegative = 1e-6
    n_routed_experts: Experts = aliased(..., "num_experts", "num_local_experts")
    n_shared_experts: Count | None = aliased(0, "num_shared_experts", "n_shared_experts")
    num_experts_per_tok: Experts = aliased(..., "num_experts_per_token", "num_experts_per_tok")
    routed_scaling_factor: Positive = 1.0
    first_k_dense_replace: Count = 0
    moe_router_activation_func: Literal["sigmoid", "softmax"] = "sigmoid"
    routed_expert_hidden_size: Width | None = None
    latent_moe_use_norm: bool = False
    linear_attn_config: K3LinearSection
    mla_use_nope: bool = False
    mla_use_output_gate: bool = False
    attn_res_block_size: Layers | None = None
    activation_situ_beta: NonNegative | None = None
    activation_situ_linear_beta: Positive | None = None

    @property
    def normalises(self) -> bool:
        return super().normalises and self.num_experts_per_tok > 1

    @property
    def groups(self) -> tuple[int, int]:
        groups, used = super().groups
        return groups, min(used, groups)


ConfigT = TypeVar("ConfigT", bound=KimiK3Config, covariant=True)


class _KimiK3(Family[ConfigT]):
    required_settings = {"mla_use_nope": True, "moe_layer_freq": 1}
    unread_settings = {"use_grouped_topk": True, "topk_method": "noaux_tc"}
    replacements = {
        **MIXTURE_NAMES,
        "ffn_routed_down": "block_sparse_moe.routed_expert_down_proj",
        "ffn_routed_up": "block_sparse_moe.routed_expert_up_proj",
        "ffn_routed_norm": "block_sparse_moe.routed_expert_norm",
    }

    def parts(self) -> Sequence[Part]:
        config, section = self.config, self.config.linear_attn_config
        if not section.use_full_rank_gate:
            raise unsupported("linear_attn_config.use_full_rank_gate", False, "llama.cpp has only the full-rank gate")
        hidden, latent = config.hidden_size, config.routed_expert_hidden_size
        experts, attention_layers = routed_experts(config, latent), layers_except(config.linear_layers)
        gate = AttentionGate(hidden, config.num_attention_heads * config.value_size, attention_layers)
        return (
            Decoder(config, activations=("situ",), needs_head=True),
            AttentionResiduals(hidden, config.attn_res_block_size),
            NoRope(config),
            LatentAttention(config, layers=attention_layers),
            *([gate] if config.mla_use_output_gate else []),
            KimiK3DeltaAttention(config, section.gate_lower_bound),
            *mixture(config, Gating[config.moe_router_activation_func.upper()], latent=latent, always_biased=True),
            LatentProjections(experts, "expert_latent_length", "ffn_routed_down", "ffn_routed_up"),
            *([Norms(latent, ("ffn_routed_norm",), experts.layers)] if latent and config.latent_moe_use_norm else []),
        )

    def metadata(self) -> Metadata:
        return {
            "rope.dimension_count": self.config.qk_rope_head_dim,
            "activation.situ_beta": self.config.activation_situ_beta or 1.0,
            "activation.situ_linear_beta": self.config.activation_situ_linear_beta or 0.0,
        }

    def repack(self, output: Output) -> Output:
        return replace(output, takes_adapter=output.module in _ADAPTED, takes_scale=False)


class KimiK3(_KimiK3[KimiK3Config]):
    architectures = ["KimiK3ForConditionalGeneration"]
    model_types = ["kimi_k3"]
    gguf_architecture = "kimi-k3"
    runtime = Runtime(in_b9222=False, in_ollama="absent", adapters="without_head", needed_keys=_NEEDED_KEYS)
    config_type = KimiK3Config


def _in_dsa_config(key: str) -> AliasPath:
    return AliasPath("dsa_config", key)


class KimiK31Config(KimiK3Config, IndexerConfig):
    dsa_layers: list[Layers] = Field(validation_alias=_in_dsa_config("dsa_layers"))
    index_topk: Positions = Field(validation_alias=_in_dsa_config("index_topk"))
    index_head_dim: Width = Field(validation_alias=_in_dsa_config("index_head_dim"))
    index_n_heads: Heads = Field(validation_alias=_in_dsa_config("index_num_heads"))
    # llama.cpp has only these values.
    index_rope_dim: Literal[0] = Field(0, validation_alias=_in_dsa_config("index_rope_dim"))
    index_topk_freq: Literal[1] | None = Field(1, validation_alias=_in_dsa_config("index_topk_freq"))
    index_k_norm_type: Literal["layernorm"] = Field("layernorm", validation_alias=_in_dsa_config("index_k_norm_type"))
    index_norm_eps: NonNegative | None = Field(None, validation_alias=_in_dsa_config("index_norm_eps"))


class KimiK31Indexer(Indexer):
    """DeepSeek V3.2's indexer without RoPE, in every layer of latent attention."""

    config: KimiK31Config

    def _check_sizes(self) -> None:
        config = self.config
        if set(config.dsa_layers) != set(config.linear_attn_config.full_attn_layers):
            raise unsupported("dsa_config.dsa_layers", config.dsa_layers, "llama.cpp needs them to be full_attn_layers")

    def metadata(self) -> Metadata:
        config = self.config
        return super().metadata() | {
            "attention.indexer.types": [index in self.layers for index in range(config.num_hidden_layers)],
            "attention.layer_norm_epsilon": config.index_norm_eps or config.rms_norm_eps,
        }

    def remarks(self) -> Iterator[Remark]:
        key, section = rope_section(self.config)
        if section.kind != "default" and section.mscale_all_dim:
            yield Remark(f"{key}.mscale_all_dim scales this model's attention in vLLM, but not in the file")


class KimiK31(_KimiK3[KimiK31Config]):
    architectures = ["KimiK31ForConditionalGeneration"]
    model_types = ["kimi_k31"]
    gguf_architecture = "kimi-k31"
    runtime = replace(KimiK3.runtime, unquantised_pattern=r"indexer\.(attn_q_b|attn_k|proj)")
    config_type = KimiK31Config

    def parts(self) -> Sequence[Part]:
        return (*super().parts(), KimiK31Indexer(self.config, layers_except(self.config.linear_layers)))


FAMILIES = (KimiK3, KimiK31)
