"""Kimi Linear, K3 and K3.1."""

import numpy as np

from tests.families.expected.common import decoder_keys, decoder_tensors, mixtral_experts, mlp, unwrapped, weights
from tests.families.expected.mechanisms import (
    gated_attention,
    gated_kda,
    indexer,
    kda,
    kda_keys,
    latent_attention,
    latent_keys,
    mixture_keys,
)


def kimi_linear(config, source):
    def layer_tensors(layer, index):
        tensors = latent_attention(config, layer) if index == 1 else kda(layer)
        if index == 0:
            return tensors | mlp(layer, "block_sparse_moe")
        tensors["exp_probs_b.bias"] = layer["block_sparse_moe.gate.e_score_correction_bias"]
        return tensors | mixtral_experts(layer) | mlp(layer, "block_sparse_moe.shared_experts", "_shexp")

    keys = decoder_keys(config, 1e-5) | latent_keys(config) | mixture_keys(2, True, 2.446, width=64)
    keys |= {"attention.head_count_kv": [0, 1, 0], "ssm.conv_kernel": 4, "kda.head_dim": 32}
    del keys["rope.freq_base"]
    return "kimi-linear", keys, decoder_tensors(config, source, layer_tensors)


def depth_score(source, module):
    return source[f"{module}_norm.weight"] * source[f"{module}_proj.weight"][0]


def kimi_k3(config, source):
    def layer_tensors(layer, index):
        if index + 1 in config["linear_attn_config"]["kda_layers"]:
            gates = {"ssm_f_a": "f_a_proj", "ssm_f_b": "f_b_proj", "ssm_g": "g_proj"}
            tensors = gated_kda(layer, gates, -np.exp(layer["self_attn.A_log"][:4]))
        else:
            tensors = gated_attention(config, layer) | indexer(layer)
        tensors["attn_res_score.weight"] = depth_score(layer, "self_attention_res")
        tensors["ffn_res_score.weight"] = depth_score(layer, "mlp_res")
        if index == 0:
            return tensors | mlp(layer)
        latent = {"ffn_routed_down": "down_proj", "ffn_routed_up": "up_proj", "ffn_routed_norm": "norm"}
        tensors |= weights(layer, latent, "block_sparse_moe.routed_expert_")
        tensors["exp_probs_b.bias"] = layer["block_sparse_moe.gate.e_score_correction_bias"]
        return tensors | mixtral_experts(layer) | mlp(layer, "block_sparse_moe.shared_experts", "_shexp")

    keys = decoder_keys(config | {"rope_theta": None}, 1e-5) | latent_keys(config) | mixture_keys(2, True, 1.0)
    keys |= kda_keys([0, 1, 0], 4) | {"attn_res.block_size": 2, "expert_latent_length": 128}
    keys |= {"activation.situ_beta": 1.5, "activation.situ_linear_beta": 2.5}
    del keys["rope.freq_base"]
    score = {"output_res_score.weight": depth_score(source, "model.output_attn_res")}
    return "kimi-k3", keys, decoder_tensors(config, source, layer_tensors) | score


def kimi_k31(config, source):
    _, keys, tensors = kimi_k3(config, source)
    indexer_keys = {"head_count": 18, "key_length": 64, "top_k": 20, "types": [False, True, True]}
    keys |= {f"attention.indexer.{key}": value for key, value in indexer_keys.items()}
    return "kimi-k31", keys | {"attention.head_count_kv": [0, 1, 1], "attention.layer_norm_epsilon": 1e-5}, tensors


EXPECTED = {
    "kimi-k3": unwrapped(kimi_k3),
    "kimi-k3.1": unwrapped(kimi_k31),
    "kimi-linear": kimi_linear,
}
