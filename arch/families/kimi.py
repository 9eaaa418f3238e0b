"""Kimi-Linear: KDA, with MLA and no positions in every few layers.

Kimi K3 adds AttnRes, latent experts and gates, and K3.1 adds DSA. Kimi K2 has DeepSeek V3's class.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, Literal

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
    VocabularySize,
    Width,
    aliased,
    unsupported,
)
from arch.base.family import Family
from arch.base.output import Metadata, Output, Remark
from arch.base.runtime import Runtime
from arch.base.scope import Scope, merge
from arch.families import listed
from arch.parts.attention import AttentionGate
from arch.parts.attn_res import NormedAttnRes
from arch.parts.decoder import Decoder, Norms
from arch.parts.dsa import DsaConfig, DsaIndexer
from arch.parts.kda import BoundedKda, DeltaAttentionSection, Kda, KdaConfig, LowerBound
from arch.parts.layers import layers_except
from arch.parts.mla import Mla, MlaConfig
from arch.parts.mlp import mlp_names
from arch.parts.moe import MIXTRAL_NAMES, DeepseekMoeConfig, LatentProjections, RoutedExperts, deepseek_moe
from arch.parts.rope import NoRope, rope_section
from arch.repack import Repacker

_MOE_NAMES = merge(
    MIXTRAL_NAMES,
    {"exp_probs_b.bias": "block_sparse_moe.gate.e_score_correction_bias"},
    mlp_names("block_sparse_moe.shared_experts", "_shexp"),
    mlp_names("mlp"),
    mlp_names("block_sparse_moe"),  # transformers renames the dense MLP too when it saves
)
# K3's graph multiplies by all other matrices directly.
_K3_ADAPTED = ("token_embd", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


class LinearAttentionSection(DeltaAttentionSection):
    # The publisher's form of layer_types. It counts layers from 1.
    kda_layers: list[Layers] | None = None
    full_attn_layers: list[Layers] | None = None


class KimiLinearConfig(MlaConfig, DeepseekMoeConfig, KdaConfig):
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
        is_dense = self.dense_count == self.num_hidden_layers
        return "no layer has experts" if key == "norm_topk_prob" and is_dense else None

    def linear_by_default(self) -> Sequence[int]:
        linear, full = self.linear_attn_config.kda_layers, self.linear_attn_config.full_attn_layers
        if linear is None or full is None:
            return [index for index in range(self.num_hidden_layers) if index == 0 or index % 4]
        if {*linear, *full} != set(range(1, self.num_hidden_layers + 1)):
            reason = f"with full_attn_layers, it must list layers 1 to num_hidden_layers ({self.num_hidden_layers})"
            raise unsupported("linear_attn_config.kda_layers", linear, reason)
        return [number - 1 for number in linear]


class UnscaledMla(Mla):
    scaled = ()  # attn_output is decoded in every layer, since those with KDA would ignore its scale


@listed
class KimiLinear(Family[KimiLinearConfig]):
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

    replacements = _MOE_NAMES

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config, needs_head=True),
            NoRope(config),
            UnscaledMla(config, layers=layers_except(config.linear_layers)),
            Kda(config),
            *deepseek_moe(config, Gating.SIGMOID),
        )

    def metadata(self) -> Metadata:
        return {"rope.dimension_count": self.config.qk_rope_head_dim}


class KimiK3Kda(BoundedKda):
    full_rank_gates = {"g": "ssm_g"}
    replacements = {**Kda.replacements, "ssm_g": "self_attn.g_proj"}

    def _log_decay(self, layer: Scope, heads: int) -> Repacker:
        """The publisher pads A_log with zeros."""
        stored = layer.stored_shape("ssm_a") or ()
        return layer.source("ssm_a", max([heads, *stored])).slice(0, 0, heads)


class K3LinearSection(LinearAttentionSection):
    kda_layers: list[Layers]
    full_attn_layers: list[Layers]
    gate_lower_bound: LowerBound | None = None
    use_full_rank_gate: bool = False


class KimiK3Config(KimiLinearConfig):
    """transformers has no class for K3 or K3.1, so the defaults are those of the publisher's code."""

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

    def routed_experts(self) -> RoutedExperts:
        return replace(super().routed_experts(), latent=self.routed_expert_hidden_size)


@listed
class KimiK3(Family[KimiK3Config]):
    runtime = Runtime(
        in_b9222=False,
        in_ollama="absent",
        adapters="without_head",
        needed_keys=(
            "ssm.conv_kernel",
            "kda.head_dim",
            "expert_gating_func",
            "expert_shared_count",
            "attn_res.block_size",
            "activation.situ_beta",
            "activation.situ_linear_beta",
        ),
    )
    config_type: ClassVar[type[KimiK3Config]] = KimiK3Config
    own_model = "arch.modeling.kimi_k3:build"
    required_settings = {"mla_use_nope": True, "moe_layer_freq": 1}
    unread_settings = {"use_grouped_topk": True, "topk_method": "noaux_tc"}
    replacements = {
        **_MOE_NAMES,
        "ffn_routed_down": "block_sparse_moe.routed_expert_down_proj",
        "ffn_routed_up": "block_sparse_moe.routed_expert_up_proj",
        "ffn_routed_norm": "block_sparse_moe.routed_expert_norm",
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        section = config.linear_attn_config
        if not section.use_full_rank_gate:
            raise unsupported("linear_attn_config.use_full_rank_gate", False, "llama.cpp has only the full-rank gate")
        hidden = config.hidden_size
        attention_layers = layers_except(config.linear_layers)
        gate = AttentionGate(hidden, config.num_attention_heads * config.value_size, attention_layers)
        return (
            Decoder(config, activations=("situ",), needs_head=True),
            NormedAttnRes(hidden, config.attn_res_block_size),
            NoRope(config),
            Mla(config, layers=attention_layers),
            *([gate] if config.mla_use_output_gate else []),
            KimiK3Kda(config, section.gate_lower_bound),
            *self._latent_moe(),
        )

    def _latent_moe(self) -> Iterator[Part]:
        config = self.config
        experts = config.routed_experts()
        yield from deepseek_moe(config, Gating[config.moe_router_activation_func.upper()], always_biased=True)
        yield LatentProjections(experts, "expert_latent_length", "ffn_routed_down", "ffn_routed_up")
        if experts.latent and config.latent_moe_use_norm:
            yield Norms(experts.latent, ("ffn_routed_norm",), experts.layers)

    def metadata(self) -> Metadata:
        return {
            "rope.dimension_count": self.config.qk_rope_head_dim,
            "activation.situ_beta": self.config.activation_situ_beta or 1.0,
            "activation.situ_linear_beta": self.config.activation_situ_linear_beta or 0.0,
        }

    def repack(self, output: Output) -> Output:
        return replace(output, takes_adapter=output.module in _K3_ADAPTED, takes_scale=False)


def _in_dsa_config(key: str) -> AliasPath:
    return AliasPath("dsa_config", key)


class KimiK31Config(KimiK3Config, DsaConfig):
    dsa_layers: list[Layers] = Field(validation_alias=_in_dsa_config("dsa_layers"))
    index_topk: Positions = Field(validation_alias=_in_dsa_config("index_topk"))
    index_head_dim: Width = Field(validation_alias=_in_dsa_config("index_head_dim"))
    index_n_heads: Heads = Field(validation_alias=_in_dsa_config("index_num_heads"))
    # llama.cpp has only these values.
    index_rope_dim: Literal[0] = Field(0, validation_alias=_in_dsa_config("index_rope_dim"))
    index_topk_freq: Literal[1] | None = Field(1, validation_alias=_in_dsa_config("index_topk_freq"))
    index_k_norm_type: Literal["layernorm"] = Field("layernorm", validation_alias=_in_dsa_config("index_k_norm_type"))
    index_norm_eps: NonNegative | None = Field(None, validation_alias=_in_dsa_config("index_norm_eps"))


class KimiK31Indexer(DsaIndexer):
    """DeepSeek V3.2's indexer without RoPE, in every layer with MLA."""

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


@listed
class KimiK31(KimiK3):
    runtime = replace(KimiK3.runtime, unquantised_pattern=r"indexer\.(attn_q_b|attn_k|proj)")
    config_type = KimiK31Config
    config: KimiK31Config

    def parts(self) -> Sequence[Part]:
        return (*super().parts(), KimiK31Indexer(self.config, layers_except(self.config.linear_layers)))
