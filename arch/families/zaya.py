"""ZAYA1: convolved attention, and one expert for each token, chosen by a small MLP."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import model_validator

from arch.base.component import Part
from arch.base.config import Experts, Heads, Layers, NonNegative, Positions, VocabularySize, Width, unsupported
from arch.base.family import Family
from arch.base.runtime import Runtime
from arch.parts.convolved_attention import ConvolvedAttention, ConvolvedAttentionConfig
from arch.parts.decoder import Decoder
from arch.parts.deep_router import DeeplyRoutedExperts
from arch.parts.residuals import AffineResiduals
from arch.parts.single_rope import SingleRope, SingleRopeConfig
from arch.parts.window import LostWindow


class ZayaConfig(SingleRopeConfig, ConvolvedAttentionConfig):
    vocab_size: VocabularySize = 262272
    hidden_size: Width = 2048
    num_hidden_layers: Layers = 40
    num_attention_heads: Heads = 8
    num_key_value_heads: Heads = 2
    head_dim: Width = 128
    max_position_embeddings: Positions = 131072
    rms_norm_eps: NonNegative = 1e-5
    tie_word_embeddings: bool = True
    lm_head_bias: bool = False
    moe_intermediate_size: Width = 2048
    num_experts: Experts = 16
    num_experts_per_tok: Experts = 1
    router_hidden_size: Width = 256

    @model_validator(mode="before")
    @classmethod
    def _refuse_legacy(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        if "zaya_mlp_expansion" in values and "router_hidden_size" not in values:
            reason = "it belongs to ZAYA's legacy layout; use a checkpoint that transformers loads"
            raise unsupported("zaya_mlp_expansion", values["zaya_mlp_expansion"], reason)
        return values


class Zaya(Family[ZayaConfig]):
    architectures = ["ZayaForCausalLM"]
    model_types = ["zaya"]
    gguf_architecture = "zaya1"
    runtime = Runtime(
        in_b9222=False,
        in_ollama="absent",
        adapters="with_head",
        needed_keys=("ssm.conv_kernel", "router_hidden_size", "expert_feed_forward_length"),
        unread_keys=("feed_forward_length",),
        varying_tensors=("ffn_router_eda",),
    )
    config_type = ZayaConfig
    required_settings = {"attention_bias": False, "lm_head_bias": False, "num_experts_per_tok": 1}
    unread_settings = dict.fromkeys(("zaya_use_eda", "zaya_use_mod", "scale_residual_merge"), True)

    def parts(self) -> Sequence[Part]:
        config = self.config
        hidden = config.hidden_size
        width = config.moe_intermediate_size
        return (
            Decoder(config.model_copy(update={"intermediate_size": width})),
            AffineResiduals(hidden),
            SingleRope(config),
            LostWindow(config),
            ConvolvedAttention(config),
            DeeplyRoutedExperts(hidden, width, config.num_experts, used=1, router_width=config.router_hidden_size),
        )

    def ignored(self) -> Mapping[str, str]:
        return {r"diffusion_(output_layer|markov_head)\..*": "the draft head for diffusion"}


FAMILIES = (Zaya,)
