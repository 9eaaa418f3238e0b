"""K2-Horizon."""

import numpy as np

from tests.families.expected.common import (
    attention,
    decoder_tensors,
    expert_keys,
    experts,
    grouped_keys,
    mlp,
    routing_keys,
)


def rotated_first(values):
    """Of each half of a head of 48, the first 8 rows turn."""
    halves = values.reshape(len(values) // 48, 2, 24, -1)
    parts = [part.reshape(len(halves), -1) for part in np.split(halves, [8], axis=2)]
    return np.concatenate(parts, axis=1).reshape(values.shape)


def k2_horizon(config, source):
    def layer_tensors(layer, index):
        tensors = attention(layer) | {"attn_gate.weight": layer["self_attn.gate_proj.weight"]}
        for module in ("attn_q", "attn_k", "attn_q_norm", "attn_k_norm"):
            tensors[f"{module}.weight"] = rotated_first(tensors[f"{module}.weight"])
        if index == 0:
            return tensors | mlp(layer)
        return {
            **tensors,
            **experts(layer, 12),
            **mlp(layer, "mlp.shared_experts", "_shexp"),
            "exp_probs_b.bias": layer["mlp.gate.bias"],
            "attn_v_gate.weight": layer["self_attn.v_router.weight"],
            "attn_v_gate.bias": layer["self_attn.v_router.bias"],
            "attn_v_exps.weight": np.stack([layer[f"self_attn.v_experts.{number}.weight"] for number in range(11)]),
        }

    keys = {
        **grouped_keys(config, 1e-6, size=48, rotary=16),
        **expert_keys(3, 32),
        **routing_keys(2, True, 2.5),
        "leading_dense_block_count": 1,
        "expert_shared_count": 2,
        "expert_shared_feed_forward_length": 64,
        "attention.group_norm_groups": 2,
        "attention.value_expert_count": 11,
        "attention.value_expert_used_count": 4,
    }
    return "k2-horizon", keys, decoder_tensors(config, source, layer_tensors)


EXPECTED = {"k2-horizon": k2_horizon}
