"""Nemotron-H, and its Puzzle form."""

import numpy as np

from tests.families.expected.common import expert_keys, grouped_keys, layers, routing_keys, weights
from tests.families.expected.mechanisms import mamba2, mamba_keys, unrotated


def nemotron_h(config, source, root="backbone", counts=(0, 12, 0)):
    def layer_tensors(layer, index):
        names = {f"attn_{each}": f"{each}_proj" for each in "qkv"} | {"attn_output": "o_proj", "ffn_gate_inp": "gate"}
        names |= {"ffn_latent_down": "fc1_latent_proj", "ffn_latent_up": "fc2_latent_proj"}
        names |= {f"ffn_{each}_shexp": f"shared_experts.{each}_proj" for each in ("up", "down")}
        tensors = weights(layer, names, "mixer.") | {"attn_norm.weight": layer["norm.weight"]}
        if counts[index]:
            tensors["exp_probs_b.bias"] = layer["mixer.gate.e_score_correction_bias"]
            for each in ("up", "down"):
                matrices = [layer[f"mixer.experts.{number}.{each}_proj.weight"] for number in range(counts[index])]
                tensors[f"ffn_{each}_exps.weight"] = np.stack(matrices)
        return tensors | (mamba2(layer, "mixer", groups=2) if index == 0 else {})

    keys = {
        **unrotated(grouped_keys(config, 1e-5, size=32, kv_heads=[0, 0, 2])),
        **mamba_keys(192, 6),
        **expert_keys(3, 32),
        **routing_keys(2, True, 2.5),
        "ssm.group_count": 2,
        "feed_forward_length": [0, 32, 0],
        "attention.layer_norm_epsilon": 1e-5,
        "moe_latent_size": 64,
        "expert_shared_count": 1,
        "expert_shared_feed_forward_length": 96,
    }
    outer = {"token_embd": f"{root}.embeddings", "output_norm": f"{root}.norm_f", "output": "lm_head"}
    return "nemotron_h_moe", keys, weights(source, outer) | layers(config, source, layer_tensors, f"{root}.layers")


def puzzle(config, source):
    architecture, keys, tensors = nemotron_h(config, source, "model", (0, 16, 0, 12))
    keys |= {"feed_forward_length": [0, 160, 0, 32], "expert_feed_forward_length": [0, 160, 0, 32]}
    keys |= {"expert_count": 16, "expert_used_count": [0, 4, 0, 3], "attention.head_count_kv": [0, 0, 2, 0]}
    return architecture, keys, tensors


EXPECTED = {"nemotron-h": nemotron_h, "nemotron-puzzle": puzzle}
