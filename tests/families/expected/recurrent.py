import numpy as np

from tests.families.expected.common import (
    attention,
    decoder_tensors,
    expert_keys,
    experts,
    grouped_keys,
    layers,
    mlp,
    routing_keys,
    weights,
)
from tests.families.expected.plain_mixtures import granite_keys, granite_mixture


def unrotated(keys):
    return {key: value for key, value in keys.items() if not key.startswith("rope.")}


def mamba_keys(inner, rank):
    return {"ssm.conv_kernel": 4, "ssm.inner_size": inner, "ssm.state_size": 16, "ssm.time_step_rank": rank}


def mamba(layer, module):
    return weights(layer, {"ssm_in": "in_proj", "ssm_out": "out_proj"}, f"{module}.") | {
        "ssm_conv1d.weight": layer[f"{module}.conv1d.weight"][:, 0],
        "ssm_conv1d.bias": layer[f"{module}.conv1d.bias"],
        "ssm_a": -np.exp(layer[f"{module}.A_log"]),
        "ssm_d": layer[f"{module}.D"],
    }


def mamba2(layer, module, groups):
    tensors = mamba(layer, module)
    return tensors | {
        "ssm_a": tensors["ssm_a"][:, None],
        "ssm_d": tensors["ssm_d"][:, None],
        "ssm_dt.bias": layer[f"{module}.dt_bias"],
        "ssm_norm.weight": np.stack(np.split(layer[f"{module}.norm.weight"], groups)),
    }


def nemotron_h(config, source):
    def layer_tensors(layer, index):
        names = {f"attn_{each}": f"{each}_proj" for each in "qkv"} | {"attn_output": "o_proj", "ffn_gate_inp": "gate"}
        names |= {"ffn_latent_down": "fc1_latent_proj", "ffn_latent_up": "fc2_latent_proj"}
        names |= {f"ffn_{each}_shexp": f"shared_experts.{each}_proj" for each in ("up", "down")}
        tensors = weights(layer, names, "mixer.") | {"attn_norm.weight": layer["norm.weight"]}
        if index == 1:
            tensors["exp_probs_b.bias"] = layer["mixer.gate.e_score_correction_bias"]
            for each in ("up", "down"):
                matrices = [layer[f"mixer.experts.{number}.{each}_proj.weight"] for number in range(12)]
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
    outer = {"token_embd": "backbone.embeddings", "output_norm": "backbone.norm_f", "output": "lm_head"}
    return "nemotron_h_moe", keys, weights(source, outer) | layers(config, source, layer_tensors, "backbone.layers")


def granite_hybrid(config, source):
    def layer_tensors(layer, index):
        return granite_mixture(layer) | (attention(layer) if index else mamba2(layer, "mamba", groups=1))

    keys = unrotated(granite_keys(config, 3, 1.5, 6.0)) | mamba_keys(256, 4)
    keys |= {"ssm.group_count": 1, "attention.head_count_kv": [0, 2], "rope.scaling.finetuned": False}
    return "granitehybrid", keys, decoder_tensors(config, source, layer_tensors)


def jamba(config, source):
    def layer_tensors(layer, index):
        tensors = weights(layer, {"ffn_norm": "pre_ff_layernorm"})
        if index:
            return tensors | attention(layer) | mlp(layer, "feed_forward")
        names = {f"ssm_{each}_norm": f"{each}_layernorm" for each in ("dt", "b", "c")}
        tensors |= weights(layer, names | {"ssm_x": "x_proj", "ssm_dt": "dt_proj"}, "mamba.")
        tensors["ssm_dt.bias"] = layer["mamba.dt_proj.bias"]
        return tensors | mamba(layer, "mamba") | experts(layer, 12, "feed_forward", router="router")

    keys = unrotated(grouped_keys(config | {"rope_theta": None}, 1e-6, kv_heads=[0, 2]))
    source = source | {"model.norm.weight": source["model.final_layernorm.weight"]}
    return "jamba", keys | mamba_keys(256, 32) | expert_keys(2, 96), decoder_tensors(config, source, layer_tensors)


def lfm2_moe(config, source):
    def layer_tensors(layer, index):
        tensors = attention(layer) | weights(layer, {"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"})
        if index:
            names = {"attn_q_norm": "q_layernorm", "attn_k_norm": "k_layernorm", "attn_output": "out_proj"}
            tensors |= weights(layer, names, "self_attn.") | {"exp_probs_b.bias": layer["feed_forward.expert_bias"]}
            return tensors | experts(layer, 12, "feed_forward", ("w1", "w3", "w2"))
        tensors |= weights(layer, {"ffn_gate": "w1", "ffn_up": "w3", "ffn_down": "w2"}, "feed_forward.")
        tensors |= weights(layer, {"shortconv.in_proj": "in_proj", "shortconv.out_proj": "out_proj"}, "conv.")
        return tensors | {"shortconv.conv.weight": layer["conv.conv.weight"][:, 0]}

    keys = grouped_keys(config, 1e-5, kv_heads=[0, 2]) | expert_keys(4, 32) | routing_keys(2, True, 1.0)
    keys |= {"shortconv.l_cache": 3, "leading_dense_block_count": 1}
    outer = weights(source, {"token_embd": "embed_tokens", "token_embd_norm": "embedding_norm"}, "model.")
    return "lfm2moe", keys, outer | layers(config, source, layer_tensors)


EXPECTED = {"nemotron-h": nemotron_h, "granite-hybrid": granite_hybrid, "jamba": jamba, "lfm2-moe": lfm2_moe}
