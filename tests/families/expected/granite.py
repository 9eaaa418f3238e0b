"""Granite MoE, with and without a shared expert or Mamba layers, and Granite SWA."""

import numpy as np

from tests.families.expected.common import attention, decoder_tensors, expert_keys, experts, grouped_keys, mlp, weights
from tests.families.expected.mechanisms import mamba2, mamba_keys, paired_attention, unrotated


def granite(config, source):
    def layer_tensors(layer, _):
        gate, up = np.split(layer["block_sparse_moe.input_linear.weight"], 2, axis=1)
        return paired_attention(layer) | {
            "ffn_gate_inp.weight": layer["block_sparse_moe.router.layer.weight"],
            "ffn_gate_exps.weight": gate,
            "ffn_up_exps.weight": up,
            "ffn_down_exps.weight": layer["block_sparse_moe.output_linear.weight"],
        }

    keys = {
        **expert_keys(3, 64),
        "embedding_scale": 1.5,
        "attention.scale": 0.2,
        "residual_scale": 0.7,
        "logit_scale": 6.0,
    }
    return "granitemoe", grouped_keys(config, 1e-6) | keys, decoder_tensors(config, source, layer_tensors)


def granite_mixture(layer):
    tensors = {"ffn_gate_inp.weight": layer["block_sparse_moe.router.layer.weight"]}
    for suffix, module in (("exps", "block_sparse_moe"), ("shexp", "shared_mlp")):
        gate, up = np.split(layer[f"{module}.input_linear.weight"], 2, axis=-2)
        tensors |= {f"ffn_gate_{suffix}.weight": gate, f"ffn_up_{suffix}.weight": up}
        tensors[f"ffn_down_{suffix}.weight"] = layer[f"{module}.output_linear.weight"]
    return tensors


def granite_keys(config, used, embedding_scale, logit_scale):
    return {
        **grouped_keys(config, 1e-6),
        **expert_keys(used, 32),
        "expert_shared_feed_forward_length": config["shared_intermediate_size"],
        "embedding_scale": embedding_scale,
        "attention.scale": 0.2,
        "residual_scale": 0.7,
        "logit_scale": logit_scale,
    }


def granite_shared(config, source):
    tensors = decoder_tensors(config, source, lambda layer, _: paired_attention(layer) | granite_mixture(layer))
    return "granitemoe", granite_keys(config, 2, 1.0, 1.0), tensors


def granite_hybrid(config, source):
    def layer_tensors(layer, index):
        return granite_mixture(layer) | (attention(layer) if index else mamba2(layer, "mamba", groups=1))

    keys = unrotated(granite_keys(config, 3, 1.5, 6.0)) | mamba_keys(256, 4)
    keys |= {"ssm.group_count": 1, "attention.head_count_kv": [0, 2], "rope.scaling.finetuned": False}
    return "granitehybrid", keys, decoder_tensors(config, source, layer_tensors)


def swa_keys(config, epsilon, rope_pattern):
    return grouped_keys(config, epsilon) | {
        "embedding_scale": 1.5,
        "attention.scale": 0.2,
        "residual_scale": 0.7,
        "logit_scale": 6.0,
        "attention.sliding_window": 10,
        "attention.sliding_window_pattern": [True, False, True],
        "attention.rope_pattern": rope_pattern,
    }


def attention_with_sinks(layer):
    return paired_attention(layer) | {"attn_sinks.weight": layer["self_attn.sinks"]}


def granite_moe_swa(config, source):
    def layer_tensors(layer, _):
        shared = weights(layer, {"ffn_up_shexp": "input_linear", "ffn_down_shexp": "output_linear"}, "shared_mlp.")
        return attention_with_sinks(layer) | experts(layer, 12, "block_sparse_moe", router="router") | shared

    keys = swa_keys(config, 1e-6, [True, False, True]) | expert_keys(3, 32) | {"expert_shared_feed_forward_length": 96}
    return "granite_swa", keys, decoder_tensors(config, source, layer_tensors)


def granite_swa(config, source):
    tensors = decoder_tensors(config, source, lambda layer, _: attention_with_sinks(layer) | mlp(layer))
    return "granite_swa", swa_keys(config, 1e-5, [True] * 3), tensors


EXPECTED = {
    "granite-hybrid": granite_hybrid,
    "granite-moe": granite,
    "granite-moe-swa": granite_moe_swa,
    "granite-shared": granite_shared,
    "granite-swa": granite_swa,
}
