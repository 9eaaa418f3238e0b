"""Hunyuan MoE: queries and keys normalised after RoPE, and a shared expert in every layer."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BeforeValidator

from arch.base.component import Part
from arch.base.config import DecoderConfig, Experts, NonNegative, VocabularySize, aliased
from arch.base.family import Family
from arch.base.output import Metadata
from arch.base.runtime import Runtime
from arch.parts.attention import GroupedAttention
from arch.parts.decoder import Decoder
from arch.parts.experts import RoutedExperts
from arch.parts.mlp import SharedExperts, mlp_names
from arch.parts.rope import Rope


def _same_in_every_layer(value: object) -> object:
    if not isinstance(value, list):
        return value
    if not value or any(each != value[0] for each in value):
        raise ValueError("llama.cpp needs the same in every layer")
    return value[0]


UniformExperts = Annotated[Experts, BeforeValidator(_same_in_every_layer)]


class HunyuanMoeConfig(DecoderConfig):
    vocab_size: VocabularySize = 290943
    rms_norm_eps: NonNegative = 1e-5
    num_experts: UniformExperts = aliased(1, "num_local_experts", "num_experts")
    moe_topk: UniformExperts = aliased(1, "num_experts_per_tok", "moe_topk")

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


class HunyuanMoe(Family[HunyuanMoeConfig]):
    architectures = ["HunYuanMoEV1ForCausalLM"]
    model_types = ["hunyuan_v1_moe"]
    gguf_architecture = "hunyuan-moe"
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


FAMILIES = (HunyuanMoe,)
