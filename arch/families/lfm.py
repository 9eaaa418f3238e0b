"""LFM2 MoE: short convolutions in most layers, and sigmoid-routed experts."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from arch.base.component import Part
from arch.base.config import (
    Count,
    Experts,
    Heads,
    NonNegative,
    Positions,
    Positive,
    VocabularySize,
    Width,
    aliased,
)
from arch.base.family import Family
from arch.base.output import Metadata, Output, Role
from arch.base.runtime import Runtime
from arch.base.scope import Scope
from arch.families import listed
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.layers import layers_from, layers_of
from arch.parts.moe import NUMBERED_NAMES, BaseMoeConfig, RoutedExperts, moe_block, numbered_expert_names
from arch.parts.rope import Rope
from arch.parts.ssm import AttendingLayers, KernelSize
from arch.repack import zeros


@dataclass(frozen=True)
class ShortConvolution(Part):
    """A gated convolution over the last few tokens, in place of attention (`build_lfm_shortconv`)."""

    hidden: int
    size: int
    layers: Container[int]

    adapted = ("shortconv.in_proj", "shortconv.out_proj")
    replacements = {f"shortconv.{module}": f"conv.{module}" for module in ("in_proj", "conv", "out_proj")}

    def metadata(self) -> Metadata:
        return {"shortconv.l_cache": self.size}

    def layer_tensors(self, layer: Scope, index: int) -> Iterator[Output]:
        if index in self.layers:
            yield layer.copy("shortconv.in_proj.weight", Role.ATTENTION, 3 * self.hidden, self.hidden)
            yield layer.convolution("shortconv.conv.weight", self.hidden, self.size)
            yield layer.copy("shortconv.out_proj.weight", Role.ATTENTION_OUTPUT, self.hidden, self.hidden)


class Lfm2MoeConfig(BaseMoeConfig):
    vocab_size: VocabularySize = 65536
    hidden_size: Width = 2048
    intermediate_size: Width = 7168
    num_key_value_heads: Heads | None = 8
    max_position_embeddings: Positions = 128000
    rms_norm_eps: NonNegative = aliased(1e-5, "norm_eps")
    tie_word_embeddings: bool = aliased(True, "tie_embedding", "tie_word_embeddings")
    rope_theta: Positive = 1e6
    layer_types: list[Literal["conv", "full_attention", "attention"]]
    kernel_size: KernelSize = aliased(3, "conv_L_cache")
    num_dense_layers: Count = 2
    moe_intermediate_size: Width = 1792
    num_experts: Experts = 32
    num_experts_per_tok: Experts = 4
    use_expert_bias: bool = True
    routed_scaling_factor: Positive = 1.0

    ignores_rotary_fraction = True

    @property
    def dense_layers(self) -> range:
        return range(min(self.num_dense_layers, self.num_hidden_layers))

    def routed_experts(self) -> RoutedExperts:
        count, used = self.num_experts, self.num_experts_per_tok
        sparse = layers_from(len(self.dense_layers))
        return RoutedExperts(self.hidden_size, self.moe_intermediate_size, count, used, sparse)


@listed
class Lfm2Moe(Family[Lfm2MoeConfig]):
    runtime = Runtime(
        in_b9222=True,
        in_ollama="proven",
        adapters="with_head",
        reads_gating=True,
        needed_keys=("shortconv.l_cache",),
        unread_keys=("expert_weights_norm", "expert_weights_scale"),
        final_norm="token_embd_norm",
    )
    config_type = Lfm2MoeConfig
    required_settings = {"conv_bias": False, "norm_topk_prob": True}

    replacements = {
        "output_norm": "model.embedding_norm",
        "attn_norm": "operator_norm",
        "ffn_norm": "ffn_norm",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "attn_output": "self_attn.out_proj",
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b.bias": "feed_forward.expert_bias",
        **{f"ffn_{projection}": f"feed_forward.{name}" for projection, name in NUMBERED_NAMES.items()},
        **numbered_expert_names("feed_forward"),
    }

    def parts(self) -> Sequence[Part]:
        config = self.config
        convolving = layers_of("conv", config.per_layer("layer_types", config.layer_types))
        attending = set(range(config.num_hidden_layers)).difference(convolving)
        return (
            Decoder(config),
            Rope(config),
            ShortConvolution(config.hidden_size, config.kernel_size, convolving),
            GroupedAttention(config, qk_norm="per_head", square=True, layers=attending),
            AttendingLayers(config, attending, convolving, "layer_types"),
            *moe_block(config),
        )

    def repack(self, output: Output) -> Output:
        if output.role is Role.EXPERT_DOWN:  # llama.cpp does not read expert_weights_scale here
            return output.scaled(self.config.routed_scaling_factor)
        if output.module == "exp_probs_b.bias" and not self.config.use_expert_bias:
            return replace(output, repacker=zeros(self.config.num_experts))
        return replace(output, name=f"{self.runtime.final_norm}.weight") if output.module == "output_norm" else output
