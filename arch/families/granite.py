"""Granite MoE: Llama's attention, routed experts, and four fixed multipliers."""

from collections.abc import Sequence

from arch.component import Part
from arch.config import DecoderConfig, Experts, Positive
from arch.families.llama import llama_attention
from arch.family import Family
from arch.output import Metadata
from arch.parts.experts import RoutedExperts, expert_names
from arch.runtime import Runtime
from arch.scope import merge


class GraniteMoeConfig(DecoderConfig):
    num_local_experts: Experts = 8
    num_experts_per_tok: Experts = 2
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    ignores_rotary_fraction = True


class GraniteMoe(Family[GraniteMoeConfig]):
    architectures = ["GraniteMoeForCausalLM"]
    model_types = ["granitemoe"]
    gguf_architecture = "granitemoe"
    runtime = Runtime(in_b9222=True, in_ollama="proven", adapters="with_head", needed_keys=("logit_scale",))
    config_type = GraniteMoeConfig

    replacements = merge(
        {
            "ffn_gate_inp": ("block_sparse_moe.router.layer", "block_sparse_moe.router"),
            "ffn_gate_up_exps.weight": "block_sparse_moe.input_linear.weight",
            "ffn_down_exps.weight": "block_sparse_moe.output_linear.weight",
        },
        expert_names("block_sparse_moe"),
    )

    def parts(self) -> Sequence[Part]:
        config = self.config
        count, used = config.num_local_experts, config.num_experts_per_tok
        experts = RoutedExperts(config.hidden_size, config.intermediate_size, count, used)
        return *llama_attention(config, config.attention_bias), experts

    def metadata(self) -> Metadata:
        return {
            "embedding_scale": self.config.embedding_multiplier,
            "attention.scale": self.config.attention_multiplier,
            "residual_scale": self.config.residual_multiplier,
            "logit_scale": self.config.logits_scaling,
        }


FAMILIES = (GraniteMoe,)
