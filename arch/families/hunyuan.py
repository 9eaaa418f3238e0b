"""Hunyuan MoE and Hy3, with GQA and a shared expert, and Hy4 and Hy4-VL, with MLA, DSA and iHC."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated

from gguf import ExpertGatingFuncType as Gating
from pydantic import BeforeValidator, Field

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
from arch.base.output import Metadata, Output, Remark
from arch.base.runtime import Runtime
from arch.families import listed
from arch.parts.attention import AttentionGate, AttentionSinks, GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.dsa import IndexedLayer, SharedDsaConfig, SharedDsaIndexer, unused_indexers
from arch.parts.hyper_connections import Ihc, IhcConfig
from arch.parts.layers import layers_except
from arch.parts.mla import Mla, MlaRope
from arch.parts.mlp import NO_CLAMP, SharedExperts, mlp_names
from arch.parts.moe import SIGMOID_ROUTING, DeepseekMoeConfig, MoeConfig, RoutedExperts, deepseek_moe, moe_block
from arch.parts.rope import Rope


def _same_in_every_layer(value: object) -> object:
    if not isinstance(value, list):
        return value
    if not value or any(each != value[0] for each in value):
        raise ValueError("llama.cpp needs the same in every layer")
    return value[0]


_UniformExperts = Annotated[Experts, BeforeValidator(_same_in_every_layer)]


class HunyuanMoeConfig(DecoderConfig):
    vocab_size: VocabularySize = 290943
    rms_norm_eps: NonNegative = 1e-5
    num_experts: _UniformExperts = aliased(1, "num_local_experts", "num_experts")
    moe_topk: _UniformExperts = aliased(1, "num_experts_per_tok", "moe_topk")

    ignores_rotary_fraction = True


class AlphaRope(Rope):
    """Hunyuan's "dynamic" scaling with an `alpha` is static: it only raises the base."""

    own_keys = ("alpha",)

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        if alpha := self._alpha:
            self.kind = "default"
            self.theta *= alpha ** (self.dimensions / max(self.dimensions - 2, 1))

    @property
    def _alpha(self) -> float | None:
        return self.section.alpha if self.kind == "dynamic" else None

    @property
    def factor(self) -> float:
        return 1.0 if self._alpha else super().factor


@listed
class HunyuanMoe(Family[HunyuanMoeConfig]):
    """Queries and keys are normalised after RoPE, and every layer has a shared expert."""

    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head", unread_keys=("expert_shared_count",))
    config_type = HunyuanMoeConfig
    required_settings = {"attention_bias": False}
    unread_settings = {"use_qk_norm": True, "use_mixed_mlp_moe": True, "use_cla": False, "use_mla": False}

    replacements = {
        "attn_q_norm": "self_attn.query_layernorm",
        "attn_k_norm": "self_attn.key_layernorm",
        "ffn_gate_inp": "mlp.gate.wg",
        **mlp_names("mlp.shared_mlp", "_shexp"),
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        return (
            Decoder(config),
            AlphaRope(config),
            GroupedAttention(config, qk_norm="per_head"),
            RoutedExperts(config.hidden_size, config.intermediate_size, config.num_experts, config.moe_topk),
            SharedExperts(config.hidden_size, config.intermediate_size),
        )

    def metadata(self) -> Metadata:
        return {"expert_shared_count": 1, "expert_shared_feed_forward_length": self.config.intermediate_size}


class HyV3Config(MoeConfig):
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
    num_shared_experts: Count = 1
    moe_intermediate_size: Width = 1536
    router_scaling_factor: Positive = 2.826
    # The publisher's, which transformers does not read.
    expert_hidden_dim: Width | None = None
    first_k_dense_replace: Count | None = None

    ignores_rotary_fraction = True


@listed
class HyV3(Family[HyV3Config]):
    """Qwen3's attention before sigmoid-routed experts and a shared one."""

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
        width = config.moe_intermediate_size
        if config.expert_hidden_dim not in (None, width):
            reason = f"moe_intermediate_size is {width}; set both to the width of the experts"
            raise unsupported("expert_hidden_dim", config.expert_hidden_dim, reason)
        shared_width = (width * config.num_shared_experts) or config.intermediate_size  # as in transformers
        return (
            Decoder(config),
            Rope(config),
            GroupedAttention(config, qk_norm="per_head"),
            *moe_block(config, scale=config.router_scaling_factor, dense_first=False),
            SharedExperts(config.hidden_size, shared_width, layers_except(config.dense_layers)),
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


class HyV4Indexer(SharedDsaIndexer):
    """The runtime applies no Hadamard transform to its keys, so their size need not be a power of two."""

    def _check_sizes(self) -> None:
        if self.config.index_head_dim <= self.config.qk_rope_head_dim:
            raise unsupported("index_head_dim", self.config.index_head_dim, "it must exceed qk_rope_head_dim")


class HyV4Config(SharedDsaConfig, DeepseekMoeConfig, IhcConfig):
    vocab_size: VocabularySize = 120832
    hidden_size: Width = 2816
    intermediate_size: Width = 6912
    moe_intermediate_size: Width = 768
    num_hidden_layers: Layers = 34
    max_position_embeddings: Positions = 262144
    rms_norm_eps: NonNegative = 1e-5
    qk_nope_head_dim: Width = 192
    v_head_dim: Width | None = 256
    index_n_heads: Heads = 16
    n_routed_experts: Experts = aliased(256, "num_local_experts", "n_routed_experts")
    routed_scaling_factor: Positive = 2.827
    swiglu_limit: Annotated[Positive, Field(gt=NO_CLAMP)] = 10.0
    layer_types: list[IndexedLayer] | None = None

    prefers_layer_types = True

    @property
    def dense_count(self) -> int:
        """transformers does not read first_k_dense_replace here."""
        return 1 if self.mlp_layer_types is None else super().dense_count

    def indexer_kinds(self) -> tuple[str, Sequence[str]]:
        usual = ["full" if index == 0 or index % 4 == 1 else "shared" for index in range(self.num_hidden_layers)]
        return "indexer_types", usual if self.indexer_types is None else self.indexer_types


class HyV4Gate(AttentionGate):
    adapted = ()  # the graph multiplies by it directly


@listed
class HyV4(Family[HyV4Config]):
    """Its MLA has attention sinks and a gate."""

    runtime = Runtime(in_b9222=False, adapters="without_head", reads_gating=True, varying_tensors=("indexer",))
    config_type = HyV4Config
    unread_settings = {
        **SIGMOID_ROUTING,
        **dict.fromkeys(("rope_interleave", "use_mla", "use_dsa", "gated_mla", "learnable_sink", "enable_ihc"), True),
        "gating_type": "elementwise",
    }
    # transformers also gives the MLPs' gates the publisher's name for that of attention, as it saves them.
    replacements = {
        "attn_sinks.weight": "self_attn.learnable_sink_param",
        "attn_gate": "self_attn.linear_gate",
        "ffn_gate": ("mlp.gate_proj", "mlp.linear_gate"),
        "ffn_gate_shexp": ("mlp.shared_experts.gate_proj", "mlp.shared_experts.linear_gate"),
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        rope = MlaRope(config)
        return (
            Decoder(config, needs_head=True),
            Ihc(config),
            rope,
            Mla(config, query_scale=rope.query_scale),
            AttentionSinks(config.num_attention_heads),
            HyV4Gate(config.hidden_size, config.num_attention_heads * config.value_size),
            HyV4Indexer(config),
            *deepseek_moe(config, Gating.SIGMOID),
            Keys({"swiglu_clamp_exp": config.swiglu_limit}),  # of the routed experts alone
        )

    def ignored(self) -> Mapping[str, str]:
        return unused_indexers(self.config, self.layer_prefix)


class HyV4VlConfig(HyV4Config):
    hidden_size: Width = 6144
    intermediate_size: Width = 18432
    moe_intermediate_size: Width = 2048
    num_hidden_layers: Layers = 78
    num_attention_heads: Heads = 64
    q_lora_rank: Count | None = 2048
    index_n_heads: Heads = 32

    latent_norms_follow_config = True


@listed
class HyV4Vl(HyV4):
    """For text, its M-RoPE is the plain RoPE that llama.cpp has here."""

    config_type = HyV4VlConfig
    # In this wrapper, transformers saves the last mixer under yet another name.
    replacements = {
        **HyV4.replacements,
        **{f"output_hc_{name}.weight": f"model.hc_head.hc_pre.hc_head_{name}" for name in ("fn", "base", "scale")},
    }
