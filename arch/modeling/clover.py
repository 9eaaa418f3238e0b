"""Clover's causal pass, which is transformers' Qwen3.5 MoE with plain RoPE and perhaps no shared expert."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from arch.families.clover import CloverConfig, CloverRope
from arch.modeling.common import GgufKeys

_SAME_KEYS = {
    *("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings", "rms_norm_eps"),
    *("num_attention_heads", "head_dim", "tie_word_embeddings"),
    *("linear_key_head_dim", "linear_value_head_dim", "linear_num_key_heads", "linear_num_value_heads"),
    *("linear_conv_kernel_dim", "num_experts", "num_experts_per_tok"),
    *("moe_intermediate_size", "shared_expert_intermediate_size"),
}


class Absent(nn.Module):
    def forward(self, hidden: Tensor) -> Tensor:
        return torch.zeros_like(hidden)


def build(config: CloverConfig, keys: GgufKeys) -> Any:
    rope, layers = CloverRope(config), range(config.num_hidden_layers)
    qwen = AutoConfig.for_model(
        "qwen3_5_moe_text",
        **config.model_dump(include=_SAME_KEYS),
        num_key_value_heads=config.kv_heads,
        layer_types=["linear_attention" if index in config.linear_layers else "full_attention" for index in layers],
        # M-RoPE is plain RoPE for text, whatever its sections are.
        rope_parameters=rope.section.model_dump(exclude_unset=True, exclude_none=True) | rope.basics,
    )
    model = AutoModelForCausalLM.from_config(
        qwen, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    if not config.num_shared_experts:
        for layer in model.model.layers:
            layer.mlp.shared_expert = layer.mlp.shared_expert_gate = Absent()
    return model
