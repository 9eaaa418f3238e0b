import numpy as np

from tests.families.expected.common import decoder_keys, decoder_tensors, mixtral_experts, mlp, unwrapped, weights
from tests.families.expected.deepseek import indexer, latent_attention, latent_keys, mixture, mixture_keys


def delta_attention(layer, gates, decay):
    modules = {f"attn_{each}": f"{each}_proj" for each in "qkv"} | {"attn_output": "o_proj"}
    modules |= {f"ssm_conv1d_{each}": f"{each}_conv1d" for each in "qkv"}
    modules |= {"ssm_beta": "b_proj", "ssm_norm": "o_norm", **gates}
    return weights(layer, modules, "self_attn.") | {"ssm_a": decay, "ssm_dt.bias": layer["self_attn.dt_bias"]}


def gated_attention(config, layer):
    return latent_attention(config, layer) | {"attn_gate.weight": layer["self_attn.g_proj.weight"]}


def delta_keys(kv_heads, kernel):
    return {
        "attention.head_count_kv": kv_heads,
        "ssm.conv_kernel": kernel,
        "kda.head_dim": 32,
        "kda.gate_lower_bound": -3.0,
    }


def ling(config, source):
    def layer_tensors(published, index):
        layer = {name.replace("attention.", "self_attn."): value for name, value in published.items()}
        tensors = mixture(layer, index > 0) | {"exp_probs_b.bias": layer.get("mlp.gate.expert_bias")}
        if index == 1:
            layer["self_attn.o_proj.weight"] = layer["self_attn.dense.weight"]
            return tensors | gated_attention(config, layer)
        gates = {"ssm_f_a": "f_proj", "ssm_g_a": "g_proj"}
        return tensors | delta_attention(layer, gates, np.exp(layer["self_attn.A_log"])[:, None])

    keys = decoder_keys(config, 1e-6) | latent_keys(config) | mixture_keys(2, True, 2.5) | delta_keys([0, 1, 0], 3)
    keys |= {"expert_group_count": 3, "expert_group_used_count": 2}
    keys |= {"swiglu_clamp_exp": [0, 0, 1], "swiglu_clamp_shexp": [0, 0.75, 0]}
    source = source | {"model.embed_tokens.weight": source["model.word_embeddings.weight"]}
    return "bailingmoe3", keys, decoder_tensors(config, source, layer_tensors)


def depth_score(source, module):
    return source[f"{module}_norm.weight"] * source[f"{module}_proj.weight"][0]


def kimi_k3(config, source):
    def layer_tensors(layer, index):
        if index + 1 in config["linear_attn_config"]["kda_layers"]:
            gates = {"ssm_f_a": "f_a_proj", "ssm_f_b": "f_b_proj", "ssm_g": "g_proj"}
            tensors = delta_attention(layer, gates, -np.exp(layer["self_attn.A_log"][:4]))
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
    keys |= delta_keys([0, 1, 0], 4) | {"attn_res.block_size": 2, "expert_latent_length": 128}
    keys |= {"activation.situ_beta": 1.5, "activation.situ_linear_beta": 2.5}
    del keys["rope.freq_base"]
    score = {"output_res_score.weight": depth_score(source, "model.output_attn_res")}
    return "kimi-k3", keys, decoder_tensors(config, source, layer_tensors) | score


def kimi_k31(config, source):
    _, keys, tensors = kimi_k3(config, source)
    indexer_keys = {"head_count": 18, "key_length": 64, "top_k": 20, "types": [False, True, True]}
    keys |= {f"attention.indexer.{key}": value for key, value in indexer_keys.items()}
    return "kimi-k31", keys | {"attention.head_count_kv": [0, 1, 1], "attention.layer_norm_epsilon": 1e-5}, tensors


EXPECTED = {"ling-3": ling, "kimi-k3": unwrapped(kimi_k3), "kimi-k3.1": unwrapped(kimi_k31)}
